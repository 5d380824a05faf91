"""One graph on its way up the tiers."""

from __future__ import annotations

import logging
import pickle
import time
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch

from magneto import _journal
from magneto._backends.attempt import Accepts, Compiled, NeedsConcreteValues, predicate
from magneto._backends.backend import Backend
from magneto._backends.inputs import GraphInput, with_examples
from magneto._backends.isolation import compile_lock
from magneto._backends.variants import MAX_VARIANTS, compile_variant, may_vary
from magneto._config import config
from magneto._errors import warn_once
from magneto._tiers import layouts, names, shelf
from magneto._tiers.built import Built, Failure, Form
from magneto._tiers.contest import Contest
from magneto._tiers.job import Job, worker_launch
from magneto._tiers.listing import Listing
from magneto._torch import ambient, tensors
from magneto._workers.pool import Outcome, Ticket, pool

_UNCOMPILED = "The graph runs uncompiled."
_QUICK_TO_LOAD = (Form.LEAN, Form.UNCOMPILED)

# It takes what failed, the error, the consequence, and a source of inputs that can be run on.
Report = Callable[[str, Exception, str, Callable[[], Sequence[GraphInput]]], None]

log = logging.getLogger("magneto.tiers")
unfinished: weakref.WeakKeyDictionary[Tiers, None] = weakref.WeakKeyDictionary()


def may_go_by_time(backend: Backend, state: ambient.Ambient) -> bool:
    """If not, runs must repeat: calls wait for their kernels, and no clock decides anything."""
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        return False
    return backend.background and not state.deterministic and config.background


def _may_compile_now(state: ambient.Ambient) -> bool:
    """Whether the modes that a compile does not set for itself are those of `state`."""
    now = ambient.Ambient(*ambient.current())
    if now.saved_tensor_hooks or now.forward_ad_level >= 0 or now.intercepted:
        return False
    names = "default_dtype", "deterministic", "threads"
    return all(getattr(now, name) == getattr(state, name) for name in names)


@dataclass
class _Variant:
    accepts: Accepts | None
    run: Compiled
    has_kernels: bool


class Tiers:
    """`run` is the best that there is so far. The constructor raises NotPortable.

    A graph whose sizes or numbers vary may need several variants. One is sought at a time.
    """

    def __init__(
        self,
        listing: Listing,
        inputs: Sequence[GraphInput],
        state: ambient.Ambient,
        backend: Backend,
        replaying: Callable[[Compiled], Compiled] | None,
        report: Report,
    ) -> None:
        self._report = report
        self._listing, self._state, self._backend = listing, state, backend
        self._replaying = replaying or (lambda run: run)
        self._inputs = [replace(each, example=None) for each in inputs]
        self._varies = may_vary(inputs)
        self._blocks = not may_go_by_time(backend, state)
        self._job: Job | None = self._job_for(inputs)  # the one under way
        self._on_gpu = self._job.cuda_device is not None
        self._awaited: Ticket | Built | None = None
        self._compile, self._asked_at = _journal.current(), 0.0
        self._variants: list[_Variant] = []
        self._attempts_left = MAX_VARIANTS if self._varies else 1
        self._recorded: Compiled | None = None
        self._owes_a_result = False  # before it may spend seconds on importing Inductor
        self.run: Compiled = self._dispatch
        self.meanwhile: Compiled | None = None  # serves in place of the recorded graph
        self.on_change: Callable[[bool], None] = lambda is_untried: None  # `run` may be another
        self.on_refusal: Callable[[], None] | None = None  # the graph should be recorded anew

    @property
    def tier(self) -> int:
        return 2 if any(variant.has_kernels for variant in self._variants) else 1

    def start(self, inputs: Sequence[GraphInput]) -> None:
        with compile_lock(), tensors.no_overrides():
            self._seek(inputs)
        self._owes_a_result = type(self._awaited) is Built

    def put_off(self) -> None:
        """In place of `start`. Kernels are sought only if the graph is called."""
        self._job = None

    def stop(self) -> None:
        self._attempts_left, self._job, self._awaited = 0, None, None
        unfinished.pop(self, None)

    def collect(self) -> None:
        """Takes up what has been built, if it is ready. It is called under any modes."""
        with compile_lock():
            self._collect(may_compile=_may_compile_now(self._state))
            if not self._job:
                unfinished.pop(self, None)

    def _collect(self, may_compile: bool = True) -> None:
        if self._job and not self._is_being_built():
            self._guarded(self._take_up, may_compile)

    def _is_being_built(self) -> bool:
        return type(awaited := self._awaited) is Ticket and not awaited.outcome

    def _finish_if_blocking(self) -> None:
        while self._blocks and self._job:
            if type(ticket := self._awaited) is Ticket:
                pool.wait_for(ticket)
            self._collect()

    def _dispatch(self, *args: Any) -> Sequence[Any]:
        if variant := self._variant_for(args):
            return variant.run(*args)
        if self._owes_a_result:
            self._owes_a_result = False
        elif (self._blocks or not self._is_being_built()) and (self._attempts_left or self._job):
            self._advance(args)
            if self._blocks and (variant := self._variant_for(args)):
                return variant.run(*args)
        return self._lower_tier()(*args)

    def _variant_for(self, args: Sequence[Any]) -> _Variant | None:
        for variant in self._variants:
            if variant.accepts is None or variant.accepts(args):
                return variant
        return None

    def _lower_tier(self) -> Compiled:
        if (run := self.meanwhile or self._recorded) is None:
            run = self._recorded = self._replaying(self._listing.forward)
        return run

    def _advance(self, args: Sequence[Any]) -> None:
        lock = compile_lock()
        if self._is_being_captured() or not lock.acquire(blocking=self._blocks):
            return
        try:
            with tensors.no_overrides():
                self._finish_if_blocking()  # an earlier call was interrupted
                self._collect()
                if self._attempts_left and not self._job and not self._variant_for(args):
                    self._seek_another(with_examples(self._inputs, args))
        finally:
            lock.release()

    def _is_being_captured(self) -> bool:
        return self._on_gpu and torch.cuda.is_current_stream_capturing()

    def _job_for(self, inputs: Sequence[GraphInput]) -> Job:
        options = self._backend.inductor_settings or {}
        return Job.of(self._listing, inputs, self._state, options, must_repeat=self._blocks)

    def _seek_another(self, inputs: Sequence[GraphInput]) -> None:
        try:
            self._job = self._job_for(inputs)
        except names.NotPortable:  # the user has changed a setting since the first variant
            self._attempts_left -= 1
            self._guarded(self._compile_here, inputs)
        else:
            self._seek(inputs)

    def _seek(self, inputs: Sequence[GraphInput]) -> None:
        self._attempts_left -= 1
        self._asked_at = time.time()
        self._guarded(self._request, inputs)
        self._finish_if_blocking()
        if type(self._awaited) is Built and self._awaited.form in _QUICK_TO_LOAD:
            if not self._is_being_captured():
                self._collect()

    def _request(self, inputs: Sequence[GraphInput] | None) -> None:
        """Finds the variant for these inputs in the cache, or else asks a worker for it."""
        job = self._job
        assert job is not None
        unfinished[self] = None
        # In this order, because a pending job is saved before it stops being pending.
        self._awaited = pool.find(job.name)
        if inputs is not None and not self._awaited:
            self._awaited = shelf.find(job.key, self._varies, [each.example for each in inputs])
        if not self._awaited:
            if inputs and self._on_gpu and not self._is_being_captured():
                with ambient.for_compiling(self._state):
                    job.values = layouts.sample_values(inputs)
            keep = partial(shelf.keep, job.key, self._varies)
            launch = worker_launch(in_background=not self._blocks)
            self._awaited = pool.submit(job.name, Ticket(launch, names.dumps(job), keep))

    def _take_up(self, may_compile: bool) -> None:
        job, awaited = self._job, self._awaited
        assert job is not None
        if isinstance(awaited, Built):
            built = awaited
        elif awaited is None or awaited.outcome is Outcome.DROPPED:
            return self._request(None)
        elif awaited.outcome is Outcome.NO_WORKER:
            built = Built(Form.LOCAL, [])
        elif awaited.outcome is Outcome.DIED:
            warn_once("worker died", f"Magneto's compile worker keeps being killed. {_UNCOMPILED}")
            return self._give_up()
        elif isinstance(built := pickle.loads(awaited.reply), Failure):
            raise built.error()

        if built.form is Form.LOCAL and not may_compile:
            return unfinished.pop(self, None)  # its next call has the right modes
        log.info("Kernels are ready: %s. %s", built.form.value, built.remark)
        loading_from = time.time()
        with ambient.for_compiling(self._state):
            if built.form is Form.LOCAL:
                self._compile_here(layouts.stand_ins(job.inputs, None))
            elif built.form is Form.UNCOMPILED:
                self._add(predicate(built.conditions), None)
            else:
                try:
                    kernels = built.load()
                except Exception as error:
                    if built is not awaited:  # they are fresh from a worker
                        raise
                    log.info("Stored kernels fail to load, and are built again: %r", error)
                    shelf.forget(job.key, self._varies)
                    return self._request(None)
                self._add_kernels(job, kernels, built.conditions)
        self._job = self._awaited = None
        unfinished.pop(self, None)
        if built.form is not Form.UNCOMPILED:
            self._note_arrival(awaited, time.time() - loading_from)

    def _note_arrival(self, awaited: Ticket | Built, loading: float) -> None:
        """The time for which they lay ready, with no call to take them up, does not count."""
        answered_at = awaited.answered_at if isinstance(awaited, Ticket) else None
        building = max(answered_at - self._asked_at, 0.0) if answered_at else 0.0
        is_cached = isinstance(awaited, Built)
        _journal.note_kernels(self._compile, self._asked_at, building + loading, is_cached)

    def _compile_here(self, inputs: Sequence[GraphInput]) -> None:
        compiler, rebuild = (
            partial(self._backend.compiler, **self._backend.kwargs),
            self._listing.to_fx,
        )
        with ambient.for_compiling(self._state):
            variant = compile_variant(compiler, rebuild(), rebuild, inputs, may_run=False)
        run = variant.compiled
        self._add(
            predicate(variant.conditions), run if self._backend.replays else self._replaying(run)
        )

    def _add_kernels(self, job: Job, loaded: Compiled, conditions: list[str]) -> None:
        kernels, name = self._replaying(loaded), f"{job.key} {conditions}"
        # A clock around the forward pass says nothing of the backward one.
        # On a GPU, a whole step on eager kernels cannot be replayed for new learning rates.
        is_clear = job.may_train or (job.is_whole_step and self._on_gpu)
        if self._blocks or is_clear or shelf.is_proven(name):
            self._recorded = None  # and with it the memory of its CUDA graphs
        else:
            sizes = [at for at, each in enumerate(job.inputs) if type(each.example) is int]
            decide = partial(self._decide, len(self._variants), name, kernels)
            kernels = Contest(kernels, self._lower_tier, sizes, job.cuda_device, decide).run
        self._add(predicate(conditions), kernels)

    def _decide(self, index: int, name: str, kernels: Compiled, kernels_win: bool) -> None:
        self._variants[index].run = kernels if kernels_win else self._lower_tier()
        self._variants[index].has_kernels = kernels_win
        if kernels_win:
            self._recorded = None
            shelf.note_proven(name)
        self._publish(is_untried=False)

    def _add(self, accepts: Accepts | None, kernels: Compiled | None) -> None:
        """Without kernels, the recorded graph serves the calls that it accepts."""
        if accepts is None:
            self._attempts_left = 0
        self._variants.append(_Variant(accepts, kernels or self._lower_tier(), bool(kernels)))
        self._publish(is_untried=True)

    def _publish(self, is_untried: bool) -> None:
        first = self._variants[0]
        self.run = first.run if first.accepts is None else self._dispatch
        self.on_change(is_untried)

    def _guarded(self, step: Callable[[Any], None], argument: Any) -> None:
        """Under MAGNETO_STRICT, a failure raises."""
        try:
            step(argument)
        except Exception as error:
            is_first, job = not self._variants, self._job

            def inputs() -> Sequence[GraphInput]:
                return layouts.stand_ins(job.inputs, job.values) if job else argument

            self._give_up()
            if is_first and self.on_refusal and isinstance(error, NeedsConcreteValues):
                self.on_refusal()
            elif is_first:
                self._report(f"The backend {self._backend.name} failed", error, _UNCOMPILED, inputs)
            else:
                what = "The backend failed to compile a graph for new sizes or numbers"
                self._report(what, error, "Such calls run the graph uncompiled.", inputs)

    def _give_up(self) -> None:
        self._add(None, None)
        self.stop()
