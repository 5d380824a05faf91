"""Serves each call of a graph by a capture, by making one, or by running the graph as it is."""

from __future__ import annotations

import collections
import copy
import functools
import logging
import threading
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch

from magneto._backends.inputs import GraphInput
from magneto._cuda_graphs import memory, policy, threads
from magneto._cuda_graphs.capture import Capture, Run, Trial
from magneto._cuda_graphs.facts import GraphFacts, graph_facts
from magneto._cuda_graphs.inputs import InputRoles
from magneto._errors import report_fault
from magneto._torch import cuda, cuda_capture, tensors
from magneto._torch.ambient import Ambient
from magneto._trace.graph import Graph
from magneto._trace.segment import GraphTraits

_log = logging.getLogger("magneto.cuda_graphs")

Key = tuple[tuple[Any, ...], tuple[int, ...]]  # a form, and addresses

# For the whole process: "captures", "replays", "failures" and "refusals".
counts: collections.Counter[str] = collections.Counter()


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
    facts = graph_facts(graph, traits, modes, may_time=may_time)
    if facts.obstacle:
        _log.debug("A graph is not captured: %s.", facts.obstacle)
        return None
    if facts.operations < policy.MIN_OPERATIONS or memory.chosen_budget() == 0:
        return None
    if not cuda_capture.is_supported():
        return None
    with tensors.no_overrides():
        roles = InputRoles(inputs)
    return lambda run: Replayer(run, copy.copy(roles), facts).call


class Replayer:
    def __init__(self, run: Run, roles: InputRoles, facts: GraphFacts) -> None:
        self._run = run
        self._roles = roles
        self._facts = facts
        self._gpu = memory.gpu(facts.device)
        self._settings = cuda.settings_reader(facts.attends)
        self._captures: dict[Key, Capture] = {}
        self._latest: Capture | None = None
        self._recurrence = policy.Recurrence()
        self._short_lived: list[int] = []  # static inputs that were freed soon after a capture
        self._draws = -1
        self._failures = 0
        self._given_up = False

    def call(self, *values: Any) -> Sequence[Any]:
        if self._given_up:
            return self._run(*values)
        stream = cuda.current_stream(self._facts.device)
        # Graphs share the generator's state on the device, so those that draw keep to one stream.
        if stream != cuda.DEFAULT_STREAM and (self._facts.is_random or cuda.is_capturing()):
            return self._run(*values)
        form = stream, self._settings(), self._roles.form(values)
        gpu, candidate = self._gpu, None
        with gpu.lock:
            if not gpu.in_use:
                try:
                    gpu.in_use = True
                    found = self._find(form, values)
                    if type(found) is Capture:
                        counts["replays"] += 1
                        return self._try(found, values) if found.trial else found.replay(values)
                    candidate = found
                finally:
                    gpu.in_use = False
        if isinstance(candidate, policy.Candidate):
            return self._rehearse(candidate, values)
        return self._run(*values)

    def _find(self, form: Any, values: Sequence[Any]) -> Capture | policy.Candidate | None:
        """A candidate is given when this call should be measured, as the next may be captured."""
        latest = self._latest
        if latest is not None and latest.form == form:
            if cuda.lie_at([*values], latest.addresses, latest.positions):
                return latest
        while self._short_lived:
            self._copy_from_now([self._short_lived.pop()])
        key = form, self._roles.addresses(values)
        if capture := self._captures.get(key):
            self._latest = capture
            return capture
        candidate = self._recurrence.sight(*key)
        if candidate.calls == 1 and (moved := self._recurrence.restless(*key)):
            if self._copy_from_now([self._roles.in_place[index] for index in moved]):
                return None
        early = self._recurrence.calls_needed() - candidate.calls
        if candidate.refused or early > 1:
            return None
        is_warm = threading.get_ident() in candidate.warm_threads
        if early > 0 or candidate.demand is None or not is_warm:
            return candidate
        return None if self._would_disturb() else self._capture(key, candidate, values)

    def _rehearse(self, candidate: policy.Candidate, values: Sequence[Any]) -> Sequence[Any]:
        device = self._facts.device
        self._draws = cuda.draws_so_far(device)
        before = cuda.allocated(device)
        if self._facts.may_time:
            stopwatch = cuda.Stopwatch(device)
            outputs: Sequence[Any] = stopwatch.time(self._run, values)
            candidate.timed = stopwatch
        else:
            outputs = self._run(*values)
        after = cuda.allocated(device)
        blocks, nbytes = after.blocks - before.blocks, after.nbytes - before.nbytes
        candidate.note_run(blocks, nbytes, threading.get_ident())
        if candidate.refused:
            self._refuse(candidate, policy.Verdict.KERNELS_DOMINATE.value)
        written = [values[at] for at in self._roles.written]
        if any(getattr(each, "grad_fn", None) is not None for each in (*outputs, *written)):
            self._give_up("it records autograd history")
        return outputs

    def _would_disturb(self) -> bool:
        """During a capture, torch 2.11 fails any other thread that draws from the generator."""
        draws, self._draws = self._draws, cuda.draws_so_far(self._facts.device)
        return draws != self._draws and threads.others_may_be_using_torch()

    def _capture(
        self, key: Key, candidate: policy.Candidate, values: Sequence[Any]
    ) -> Capture | None:
        try:
            capture = self._capture_within_budget(key[0][0], candidate.demand or 0, values)
        except (cuda_capture.CaptureFailed, torch.OutOfMemoryError) as error:
            counts["failures"] += 1
            self._failures += 1
            candidate.refused = True
            _log.info("A capture failed: %s.", error)
            if self._failures >= policy.MAX_FAILURES:
                self._give_up("its captures fail")
            return None
        except Exception as error:
            self._give_up("capturing it went wrong")
            report_fault("Capturing a CUDA graph failed", error, "The graph runs without one.")
            return None
        if capture is None:
            self._refuse(candidate, f"it does not fit in {memory.BUDGET_VARIABLE}")
            return None
        counts["captures"] += 1
        _log.info("Captured %d operations.", self._facts.operations)
        capture.form = key[0]
        if candidate.timed:
            capture.trial = Trial(self._facts.device, candidate.timed, capture.launch_seconds)
            candidate.timed = None
        owner = weakref.ref(self)
        for at in set(self._roles.static).intersection(capture.positions):
            capture.watch(values[at], functools.partial(_note_freed, owner, key, at))
        self._latest = self._captures[key] = capture
        return capture

    def _capture_within_budget(
        self, stream: int, demand: int, values: Sequence[Any]
    ) -> Capture | None:
        gpu, overhead = self._gpu, self._facts.operations * policy.DRIVER_BYTES_PER_OPERATION
        room = gpu.room() - overhead
        if room < 0 or len(self._captures) >= policy.MAX_CAPTURES:
            return None
        capturer = gpu.capturer(stream)
        capturer.prepare()
        pool = gpu.pool(stream, demand, room)
        before = cuda.allocated(gpu.index).reserved
        try:
            capture = Capture(self._run, values, self._roles, capturer, pool)
        finally:
            grown = cuda.allocated(gpu.index).reserved - before
            pool.nbytes += grown
        if grown > room:
            return None
        capture.charge = gpu.admit(stream, pool, demand, overhead)
        return capture

    def _try(self, capture: Capture, values: Sequence[Any]) -> Sequence[Any]:
        assert capture.trial is not None
        results = capture.trial.replay(capture, values)
        if verdict := capture.trial.verdict():
            capture.trial = None
            if verdict is policy.Verdict.TOO_SMALL:
                self._give_up(verdict.value)
            elif verdict is policy.Verdict.KERNELS_DOMINATE:
                key = capture.form, self._roles.addresses(values)
                self._drop(key)
                self._refuse(self._recurrence.sight(*key), verdict.value)
        return results

    def note_freed(self, key: Key, position: int) -> None:
        """An input that a capture reads in place has gone. This can run in any thread."""
        if (capture := self._drop(key)) and self._recurrence.note_loss(*key, capture.replays):
            self._short_lived.append(position)

    def _copy_from_now(self, positions: Sequence[int]) -> bool:
        if not self._roles.copy_from_now(positions):
            return False
        self._latest, self._captures, self._recurrence = None, {}, policy.Recurrence()
        return True

    def _drop(self, key: Key) -> Capture | None:
        self._latest = None
        return self._captures.pop(key, None)

    def _refuse(self, candidate: policy.Candidate, reason: str) -> None:
        counts["refusals"] += 1
        candidate.refused, candidate.timed = True, None
        _log.info("A graph is not replayed for these inputs: %s.", reason)

    def _give_up(self, reason: str) -> None:
        counts["refusals"] += 1
        self._given_up, self._latest, self._captures = True, None, {}
        _log.info("A graph is not replayed: %s.", reason)


def _note_freed(owner: weakref.ref[Replayer], key: Key, position: int, _: Any) -> None:
    if replayer := owner():
        replayer.note_freed(key, position)
