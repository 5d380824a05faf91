"""What plain runs have shown about capturing a graph."""

from __future__ import annotations

import math
import threading
from collections.abc import Callable, Sequence
from typing import Any

from magneto._cuda_graphs import policy
from magneto._cuda_graphs.facts import GraphFacts
from magneto._cuda_graphs.inputs import InputRoles
from magneto._cuda_graphs.trial import Trial
from magneto._torch import cuda


class Experience:
    """What holds for a graph, whichever code runs it."""

    def __init__(self, facts: GraphFacts, roles: InputRoles) -> None:
        self.facts = facts
        self.roles = roles
        self.recurrence = policy.Recurrence()
        self.demands: policy.Notes[int] = policy.Notes()  # of the forms whose captures were kept


class Prospect:
    """What holds for one piece of code, and one form of its inputs."""

    def __init__(self, facts: GraphFacts) -> None:
        self.refused = False
        self.demand: int | None = None  # the bytes that a run allocates, once known to be few
        self.trial = Trial(facts.device) if facts.may_time else None  # until its verdict
        self._device = facts.device
        self._looks = 0
        self._warm_threads: set[int] = set()  # libraries start up in each thread
        self._stopwatch: cuda.Stopwatch | None = None
        self._rest: float = math.inf  # calls, until a refusal lapses
        self._next_rest = policy.FIRST_REST

    def doubt_refusal(self) -> None:
        """Other work on the GPU, a worker's tuning for one, also makes kernels look slow."""
        self._rest, self._next_rest = self._next_rest, self._next_rest * policy.REST_GROWTH

    def is_still_refused(self) -> bool:
        self._rest -= 1
        if self._rest <= 0:
            self.refused, self._rest, self.trial = False, math.inf, Trial(self._device)
            self._warm_threads.clear()
        return self.refused

    def rehearse(self, run: Callable[..., Sequence[Any]], values: Sequence[Any]) -> Sequence[Any]:
        before = cuda.allocated(self._device)
        stopwatch = cuda.Stopwatch(self._device) if self.trial else None
        outputs: Sequence[Any] = stopwatch.time(run, values) if stopwatch else run(*values)
        after = cuda.allocated(self._device)
        self._stopwatch = stopwatch
        self._warm_threads.add(threading.get_ident())
        self._looks += 1
        nbytes = after.nbytes - before.nbytes
        if nbytes <= policy.LARGE_RESULT * (after.blocks - before.blocks):
            self.demand = nbytes
        return outputs

    def has_large_results(self) -> bool:
        return self.demand is None and self._looks >= policy.LOOKS

    def is_rehearsed(self) -> bool:
        return self.demand is not None and threading.get_ident() in self._warm_threads

    def kernels_dominate(self) -> bool | None:
        """None while the device has yet to finish the rehearsal, so is not waiting for launches."""
        if (stopwatch := self._stopwatch) is None:
            return False
        if (seconds := stopwatch.device_seconds()) is None:
            return None
        self._stopwatch = None
        return seconds > policy.DEVICE_BOUND * stopwatch.host_seconds
