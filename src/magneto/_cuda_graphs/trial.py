"""Times a few replays against a few plain runs. Each is a real call, and none is waited for."""

from __future__ import annotations

import enum
from collections.abc import Callable, Sequence
from typing import Any

from magneto._torch import cuda

WARM_UP = 4  # a capture's first replays are slower, and go untimed
REPLAYS = 4
RUNS = 3
_WORTH_THE_MEMORY = 0.98  # of a plain run's time


class Verdict(enum.Enum):
    KEEP = "replaying is faster"
    TOO_SMALL = "launching its kernels is as cheap as replaying them"
    KERNELS_DOMINATE = "its kernels take longer than their launches"


class Trial:
    def __init__(self, device: int) -> None:
        self._device = device
        self._replays: list[cuda.Stopwatch] = []
        self._runs: list[cuda.Stopwatch] = []

    def wants_plain_run(self) -> bool:
        return len(self._replays) == REPLAYS and len(self._runs) < RUNS

    def time(
        self, function: Callable[..., Sequence[Any]], arguments: Sequence[Any]
    ) -> Sequence[Any]:
        if len(self._runs) == RUNS:
            return function(*arguments)
        stopwatch = cuda.Stopwatch(self._device)
        results: Sequence[Any] = stopwatch.time(function, arguments)
        (self._runs if self.wants_plain_run() else self._replays).append(stopwatch)
        return results

    def verdict(self) -> Verdict | None:
        """None while it is too early to tell."""
        if len(self._runs) < RUNS or self._runs[-1].device_seconds() is None:
            return None
        if _on_host(self._replays) >= _on_host(self._runs):
            return Verdict.TOO_SMALL
        if _in_all(self._replays) > _WORTH_THE_MEMORY * _in_all(self._runs):
            return Verdict.KERNELS_DOMINATE
        return Verdict.KEEP


def _on_host(calls: list[cuda.Stopwatch]) -> float:
    return min(each.host_seconds for each in calls)


def _in_all(calls: list[cuda.Stopwatch]) -> float:
    return min(max(each.host_seconds, each.device_seconds() or 0.0) for each in calls)
