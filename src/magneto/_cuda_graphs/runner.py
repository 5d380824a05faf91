"""Serves each call of a graph by a capture, by making one, or by running the graph as it is."""

from __future__ import annotations

import collections
import functools
import logging
import math
import weakref
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch

from magneto._backends.adapters import take_apart
from magneto._backends.inputs import GraphInput
from magneto._cuda_graphs import memory, policy
from magneto._cuda_graphs.capture import Capture, Run
from magneto._cuda_graphs.experience import Experience, Prospect
from magneto._cuda_graphs.facts import graph_facts
from magneto._cuda_graphs.floats import under_adapters
from magneto._cuda_graphs.inputs import InputRoles
from magneto._cuda_graphs.trial import WARM_UP, Trial, Verdict
from magneto._errors import report_fault
from magneto._torch import cuda, cuda_capture, tensors
from magneto._torch.ambient import Ambient
from magneto._trace.graph import Graph
from magneto._trace.segment import GraphTraits

_log = logging.getLogger("magneto.cuda_graphs")

Form = tuple[Any, ...]  # the stream, the settings, and what a capture fixes about the inputs
Key = tuple[Form, tuple[int, ...]]  # with the addresses of the inputs that are read in place

# For the whole process: "captures", "replays", "failures", "refusals" and "preparations".
counts: collections.Counter[str] = collections.Counter()


def preparations() -> int:
    """Rises during any call that prepares or tests a capture, so is slower than later ones."""
    return counts["preparations"]


def replaying(
    graph: Graph,
    traits: GraphTraits,
    modes: Ambient,
    inputs: Sequence[GraphInput],
    *,
    may_time: bool,
) -> Callable[[Run], Run] | None:
    """Gives a function that puts code for the graph under CUDA graphs; None if that cannot pay.

    The code is the graph's plain `forward` or compiled kernels, with no CUDA graphs of its own.
    The caller guards what `Backend.compile` says it does. `inputs` must still have their
    examples, which are not kept. With `may_time` false, no choice depends on a clock.
    """
    if memory.chosen_budget() == 0 or not cuda_capture.is_supported():
        return None
    facts = graph_facts(graph, traits, modes, may_time=may_time)
    if facts.obstacle:
        _log.info("A graph is never replayed: %s.", facts.obstacle)
        return None
    if facts.operations < policy.MIN_OPERATIONS:
        return None

    def experience_for(inputs: Sequence[GraphInput]) -> Experience:
        return Experience(facts, InputRoles(inputs, may_copy=not facts.has_own_kernels))

    with tensors.no_overrides():
        experience = experience_for(inputs)
    described = [replace(each, example=None) for each in inputs]

    def replay(run: Run) -> Run:
        kernels, adapters = take_apart(run)
        if not adapters or not any(each.is_float for each in described):
            return Replayer(run, experience).call
        return under_adapters(
            kernels, adapters, described, lambda run, own: Replayer(run, experience_for(own)).call
        )

    return replay


class Replayer:
    def __init__(self, run: Run, experience: Experience) -> None:
        self._run = run
        self._experience = experience
        self._facts = facts = experience.facts
        self._roles = experience.roles
        self._gpu = memory.gpu(facts.device)
        self._settings = cuda.settings_reader(facts.attends)
        self._captures: dict[Key, Capture] = {}
        self._latest: Callable[[], Capture | None] = lambda: None
        self._prospects: policy.Notes[Prospect] = policy.Notes()
        self._short_lived: list[int] = []  # static inputs that were freed soon after a capture
        self._excessive_demand = math.inf
        self._failures = 0
        self._given_up = False

    def call(self, *values: Any) -> Sequence[Any]:
        if self._given_up:
            return self._run(*values)
        stream = cuda.current_stream(self._facts.device)
        # Graphs share the generator's state on the device, so those that draw keep to one stream.
        if stream != cuda.DEFAULT_STREAM and (self._facts.is_random or cuda.is_capturing()):
            return self._run(*values)
        gpu, found = self._gpu, None
        form = stream, self._settings(), self._roles.form(values)
        with gpu.lock:
            if not gpu.in_use:
                try:
                    gpu.in_use = True
                    found = self._find(form, values)
                    if type(found) is Capture:
                        if found.trial and found.replays >= WARM_UP:
                            return self._try(form, found, found.trial, values)
                        counts["replays"] += 1
                        return found.replay(values)
                except torch.OutOfMemoryError:
                    self._give_up("the GPU is out of memory")
                    if self._roles.written or self._facts.is_random:
                        raise
                    found = None
                finally:
                    gpu.in_use = False
        if type(found) is Prospect:
            return self._rehearse(found, values)
        return self._run(*values)

    def _find(self, form: Form, values: Sequence[Any]) -> Capture | Prospect | None:
        latest = self._latest()
        if latest is not None and latest.form == form and latest.reads_in_place(values):
            return latest
        key = form, self._roles.addresses(values)
        if capture := self._captures.get(key):
            self._latest = weakref.ref(capture)
            return capture
        return self._consider(key, values)

    def _prospect(self, form: Form) -> Prospect:
        return self._prospects.on(form, lambda: Prospect(self._facts))

    def _consider(self, key: Key, values: Sequence[Any]) -> Capture | Prospect | None:
        """A prospect is given when this call should be measured, as the next may be captured."""
        prospect = self._prospect(key[0])
        memory.return_freed_pools()
        if prospect.refused and prospect.is_still_refused():
            return None
        recurrence = self._experience.recurrence
        early = recurrence.sight(*key)
        moving = [self._roles.in_place[index] for index in recurrence.restless(*key)]
        while self._short_lived:
            moving.append(self._short_lived.pop())
        if self._copy_from_now(moving) or early > 1:
            return None
        earlier_demand = self._experience.demands.get(hash(key[0]))
        if prospect.demand is None:
            prospect.demand = earlier_demand
        if not prospect.is_rehearsed():
            return prospect
        if early > 0:
            return None
        kernels_dominate = earlier_demand is None and prospect.kernels_dominate()
        if kernels_dominate:
            self._refuse(prospect, Verdict.KERNELS_DOMINATE.value)
            prospect.doubt_refusal()
        elif kernels_dominate is None:
            counts["preparations"] += 1
        elif not cuda_capture.would_disturb_others(self._facts.is_random):
            return self._capture(key, prospect, values)
        return None

    def _rehearse(self, prospect: Prospect, values: Sequence[Any]) -> Sequence[Any]:
        counts["preparations"] += 1
        outputs = prospect.rehearse(self._run, values)
        written = [values[at] for at in self._roles.written]
        if any(getattr(each, "grad_fn", None) is not None for each in (*outputs, *written)):
            self._give_up("it records autograd history")
        elif prospect.has_large_results():
            self._refuse(prospect, "its intermediate tensors are large")
        return outputs

    def _capture(self, key: Key, prospect: Prospect, values: Sequence[Any]) -> Capture | None:
        counts["preparations"] += 1
        try:
            capture = self._capture_if_it_pays(key[0][0], prospect, values)
        except cuda_capture.CaptureFailed as error:
            capture = None
            counts["failures"] += 1
            self._failures += 1
            self._refuse(prospect, f"its capture failed ({error})")
            if self._failures >= policy.MAX_FAILURES:
                self._give_up("its captures fail")
        except torch.OutOfMemoryError:
            capture = None
            self._refuse(prospect, "there is no memory for a capture")
        except Exception as error:
            self._give_up("capturing it went wrong")
            report_fault("Capturing a CUDA graph failed", error, "The graph runs without one.")
            return None
        if capture is None:
            memory.return_freed_pools()
            return None
        counts["captures"] += 1
        _log.info("Captured %d launches.", capture.launches)
        capture.form, capture.trial = key[0], prospect.trial
        self._experience.demands.on(key[0], lambda: prospect.demand or 0)
        owner = weakref.ref(self)
        for at in set(self._roles.static).intersection(self._roles.in_place):
            capture.watch(values[at], functools.partial(_note_freed, owner, key, at))
        self._captures[key] = capture
        return capture

    def _capture_if_it_pays(
        self, stream: int, prospect: Prospect, values: Sequence[Any]
    ) -> Capture | None:
        gpu, demand = self._gpu, prospect.demand or 0
        room = gpu.room() - memory.driver_bytes(self._facts.operations)
        is_full = room < 0 or len(self._captures) >= policy.MAX_CAPTURES
        if not is_full and demand < self._excessive_demand:
            pool = gpu.pool(stream, demand, room)
            before = pool.nbytes
            self._release_workspaces()
            capture = Capture(self._run, values, self._roles, pool, self._facts)
            self._release_workspaces()
            if prospect.trial is None and capture.launches <= capture.launches_to_replay:
                self._refuse(prospect, Verdict.TOO_SMALL.value)
                return None
            if pool.nbytes - before <= room:
                capture.charge = gpu.admit(stream, pool, demand, capture.launches)
                return capture
            self._excessive_demand = demand
        self._refuse(prospect, "it does not fit in MAGNETO_CUDA_GRAPH_MB")
        return None

    def _release_workspaces(self) -> None:
        if self._facts.trains:
            cuda_capture.release_workspaces()

    def _try(
        self, form: Form, capture: Capture, trial: Trial, values: Sequence[Any]
    ) -> Sequence[Any]:
        counts["preparations"] += 1
        if trial.wants_plain_run():
            results = trial.time(self._run, values)
        else:
            counts["replays"] += 1
            results = trial.time(capture.replay, (values,))
        if verdict := trial.verdict():
            self._follow(form, verdict)
        return results

    def _follow(self, form: Form, verdict: Verdict) -> None:
        prospect = self._prospect(form)
        prospect.trial = None
        for key, capture in list(self._captures.items()):
            if key[0] == form:
                capture.trial = None
                if verdict is not Verdict.KEEP:
                    self._captures.pop(key, None)
        if verdict is Verdict.KEEP:
            self._release_workspaces()  # which the trial's plain runs took
        elif verdict is Verdict.TOO_SMALL:
            self._give_up(verdict.value)
        elif verdict is Verdict.KERNELS_DOMINATE:
            self._refuse(prospect, verdict.value)
            prospect.doubt_refusal()
            self._experience.demands.pop(hash(form), None)

    def note_freed(self, key: Key, position: int) -> None:
        """An input that a capture reads in place has gone. This can run in any thread."""
        if capture := self._captures.pop(key, None):
            if self._experience.recurrence.note_loss(*key, capture.replays):
                self._short_lived.append(position)

    def _copy_from_now(self, positions: Sequence[int]) -> bool:
        roles = self._roles.copying(positions)
        if roles is None:
            return False
        self._roles = self._experience.roles = roles
        self._captures, self._prospects = {}, policy.Notes()
        self._experience.recurrence.forget()
        return True

    def _refuse(self, prospect: Prospect, reason: str) -> None:
        counts["refusals"] += 1
        prospect.refused = True
        _log.info("A graph is not replayed for these inputs: %s.", reason)

    def _give_up(self, reason: str) -> None:
        counts["refusals"] += 1
        self._given_up, self._captures = True, {}
        _log.info("A graph is not replayed: %s.", reason)


def _note_freed(owner: weakref.ref[Replayer], key: Key, position: int, _: Any) -> None:
    if replayer := owner():
        replayer.note_freed(key, position)
