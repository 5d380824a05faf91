"""When a capture is worth making, and worth keeping. Nothing here touches a device."""

from __future__ import annotations

import enum
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

MIN_OPERATIONS = 5  # copying in, launching and copying out cost about as much as this many
MAX_CAPTURES = 1024  # of one graph
MAX_FAILURES = 2
TRIAL_REPLAYS = 4
DRIVER_BYTES_PER_OPERATION = 4096  # an allowance, since the allocator does not see this memory

_LARGE_RESULT = 8 << 20  # bytes that take longer to compute than a kernel takes to launch
_LOOKS = 3  # a first run also allocates for autotuning
_PROMPT_FORMS = 4
_REMEMBERED = 4096
_MANY_PLACES = 32
_WORTHWHILE_REPLAYS = 8
_DEVICE_BOUND = 3  # times the host's time, from which the device hardly waits for launches
_NOISE = 1.1


class Timing(NamedTuple):
    host: float
    device: float  # from the first launch to the end of the last kernel


class Verdict(enum.Enum):
    KEEP = "replaying is faster"
    TOO_SMALL = "launching its kernels is as cheap as replaying them"
    KERNELS_DOMINATE = "its kernels take longer than their launches"


def judge(plain: Timing, replayed: Timing) -> Verdict:
    if replayed.host > _NOISE * plain.host:
        return Verdict.TOO_SMALL
    if replayed.device > min(_DEVICE_BOUND * plain.host, _NOISE * max(plain)):
        return Verdict.KERNELS_DOMINATE
    return Verdict.KEEP


@dataclass
class Candidate:
    """Calls that one capture would serve."""

    calls: int = 0
    refused: bool = False
    looks: int = 0
    timed: Any = None  # the stopwatch of its latest run
    demand: int | None = None  # the bytes that a run allocates, once they are known to be few
    warm_threads: set[int] = field(default_factory=set)  # libraries start up in each thread

    def note_run(self, blocks: int, nbytes: int, thread: int) -> None:
        self.warm_threads.add(thread)
        self.looks += 1
        if nbytes <= _LARGE_RESULT * blocks:
            self.demand = nbytes
        elif self.demand is None and self.looks >= _LOOKS:
            self.refused = True


class Recurrence:
    """Counts the calls of one graph that no capture served, by their form and addresses."""

    def __init__(self) -> None:
        self._candidates: dict[int, Candidate] = {}
        self._places: dict[int, int] = {}  # for each form, how many sets of addresses it has had
        self._previous: tuple[int, ...] = ()
        self._patience = 1

    def sight(self, form: Hashable, addresses: tuple[int, ...]) -> Candidate:
        # Hashes are small, and a collision only brings a capture forward.
        key, kind = hash((form, addresses)), hash(form)
        if key not in self._candidates:
            self._candidates[key] = Candidate()
            self._places[kind] = self._places.get(kind, 0) + 1
            for table in (self._candidates, self._places):
                if len(table) > _REMEMBERED:
                    del table[next(iter(table))]
        candidate = self._candidates[key]
        candidate.calls += 1
        return candidate

    def calls_needed(self) -> int:
        """A capture costs a few runs, so among many sizes one must have come back twice."""
        return self._patience + (1 if len(self._places) <= _PROMPT_FORMS else 2)

    def restless(self, form: Hashable, addresses: tuple[int, ...]) -> list[int]:
        """Which addresses moved since the last call, once the form has been at many places."""
        previous, self._previous = self._previous, addresses
        if self._places.get(hash(form), 0) <= _MANY_PLACES or len(previous) != len(addresses):
            return []
        return [at for at, address in enumerate(addresses) if address != previous[at]]

    def note_loss(self, form: Hashable, addresses: tuple[int, ...], replays: int) -> bool:
        """A capture's weights were freed. True if it had not paid for itself."""
        self._candidates.pop(hash((form, addresses)), None)
        wasted = replays < _WORTHWHILE_REPLAYS
        self._patience = 2 * self._patience if wasted else 1
        return wasted
