"""Finds out, on the user's own calls, whether the recorded graph beats its kernels."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Sequence
from time import perf_counter
from typing import Any, NamedTuple

from magneto._backends.attempt import Compiled
from magneto._torch import cuda

_WARM_UP_PAIRS, _WARM_UP_PAIRS_ON_A_GPU = 1, 3  # there, the first calls capture CUDA graphs


class _Evidence(NamedTuple):
    """The recorded graph wins if this many pairs of calls show it faster by this share."""

    wins: int
    margin: float
    losses_allowed: int


_ENOUGH = (_Evidence(4, 0.10, 0), _Evidence(10, 0.02, 2))


class _HostStopwatch:
    host_seconds = 0.0

    def time(self, function: Compiled, arguments: Sequence[Any]) -> Any:
        start = perf_counter()
        results = function(*arguments)
        self.host_seconds = perf_counter() - start
        return results

    def device_seconds(self) -> float | None:
        return 0.0


class _Lap(NamedTuple):
    stopwatch: _HostStopwatch | cuda.Stopwatch
    sizes: list[int]

    def seconds(self) -> float | None:
        """None until the device has finished. Nothing waits for it."""
        on_device = self.stopwatch.device_seconds()
        return None if on_device is None else max(on_device, self.stopwatch.host_seconds)


class Contest:
    """Serves calls by turns, then tells `decide` whether the kernels won. In doubt, they do."""

    def __init__(
        self,
        kernels: Compiled,
        recorded: Callable[[], Compiled],
        sizes: Sequence[int],
        gpu: int | None,
        decide: Callable[[bool], None],
    ) -> None:
        self._kernels, self._recorded, self._decide = kernels, recorded, decide
        self._sizes = sizes  # the positions of the inputs that hold them
        self._gpu = gpu
        self._turn = -2 * (_WARM_UP_PAIRS if gpu is None else _WARM_UP_PAIRS_ON_A_GPU)
        self._of_kernels: _Lap | None = None
        self._pairs: deque[tuple[_Lap, _Lap]] = deque()
        self._gains: list[float] = []

    def run(self, *args: Any) -> Sequence[Any]:
        if self._gpu is not None and cuda.is_capturing():
            return self._kernels(*args)
        turn, self._turn = self._turn, self._turn + 1
        is_challenge = turn % 2 == 1
        contender = self._recorded() if is_challenge else self._kernels
        if turn < 0:
            return contender(*args)
        stopwatch = _HostStopwatch() if self._gpu is None else cuda.Stopwatch(self._gpu)
        prepared = self._preparations()
        results: Sequence[Any] = stopwatch.time(contender, args)
        if prepared != self._preparations():  # a CUDA graph is not yet at its final speed
            self._of_kernels = None
            return results
        lap = _Lap(stopwatch, [args[index] for index in self._sizes])
        if not is_challenge:
            self._of_kernels = lap
        elif self._of_kernels:
            self._pairs.append((self._of_kernels, lap))
        self._score_finished_pairs()
        return results

    def _preparations(self) -> int:
        if self._gpu is None:
            return 0
        from magneto._cuda_graphs import preparations

        return preparations()

    def _score_finished_pairs(self) -> None:
        while True:
            try:
                pair = of_kernels, of_recorded = self._pairs.popleft()
            except IndexError:
                return
            kernels, recorded = of_kernels.seconds(), of_recorded.seconds()
            if kernels is None or recorded is None:
                return self._pairs.appendleft(pair)
            is_fair = kernels > 0 and of_kernels.sizes == of_recorded.sizes
            self._gains.append(1 - recorded / kernels if is_fair else 0.0)
            if (kernels_win := verdict(self._gains)) is not None:
                return self._decide(kernels_win)


def verdict(gains: Sequence[float]) -> bool | None:
    """Whether the kernels win, from the share of time that the recorded graph saved per pair."""
    is_open = False
    for enough in _ENOUGH:
        wins = sum(gain > enough.margin for gain in gains)
        if len(gains) - wins <= enough.losses_allowed:
            if wins >= enough.wins:
                return False
            is_open = True
    return None if is_open else True
