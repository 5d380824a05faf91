"""One CUDA graph, for one form of the inputs at one set of addresses."""

from __future__ import annotations

import time
import weakref
from collections.abc import Callable, Sequence
from typing import Any

from magneto._cuda_graphs.inputs import InputBuffers, InputRoles, stand_ins
from magneto._cuda_graphs.memory import Charge, Pool
from magneto._cuda_graphs.policy import TRIAL_REPLAYS, Timing, Verdict, judge
from magneto._cuda_graphs.results import Results
from magneto._torch import cuda
from magneto._torch.cuda_capture import CaptureFailed, Capturer

Run = Callable[..., Sequence[Any]]


class Capture:
    """Making one runs nothing on the device and changes no input."""

    form: tuple[Any, ...] = ()
    charge: Charge | None = None
    trial: Trial | None = None

    def __init__(
        self, run: Run, values: Sequence[Any], roles: InputRoles, capturer: Capturer, pool: Pool
    ) -> None:
        self.replays = 0
        self.positions = roles.in_place
        self.addresses: list[int | None] = [None] * len(values)
        for at in self.positions:
            self.addresses[at] = cuda.address_of(values[at])
        self._pool = pool
        self._watches: list[weakref.ref[Any]] = []
        self._graph = capturer.capture(lambda: self._run_once(run, values, roles), pool.memory)

    def _run_once(self, run: Run, values: Sequence[Any], roles: InputRoles) -> None:
        given = stand_ins(values, roles)
        self._buffers = InputBuffers(given, roles.copied)
        versions = [cuda.version_of(given[at]) for at in roles.written]
        began = time.perf_counter()
        outputs = run(*given)
        self.launch_seconds = time.perf_counter() - began
        if any(given[at].grad_fn is not None for at in roles.written):
            raise CaptureFailed("an input gains autograd history")
        self._writes = [
            at
            for at, before in zip(roles.written, versions, strict=True)
            for _ in range(cuda.version_of(given[at]) - before)
        ]
        self._results = Results(given, outputs)

    def watch(self, tensor: Any, on_free: Callable[[Any], None]) -> None:
        self._watches.append(weakref.ref(tensor.untyped_storage(), on_free))

    def replay(self, values: Sequence[Any]) -> list[Any]:
        self.replays += 1
        self._buffers.fill(values)
        self._graph.replay()
        if self._writes:
            cuda.bump_versions([values[at] for at in self._writes])
        return self._results.take(values)


class Trial:
    """Times a capture's first replays against the run that came before it."""

    def __init__(self, device: int, plain: cuda.Stopwatch, launch_seconds: float) -> None:
        self._device = device
        self._plain = plain
        self._launch_seconds = launch_seconds
        self._replays: list[cuda.Stopwatch] = []

    def replay(self, capture: Capture, values: Sequence[Any]) -> Sequence[Any]:
        if len(self._replays) >= TRIAL_REPLAYS:
            return capture.replay(values)
        stopwatch = cuda.Stopwatch(self._device)
        results: Sequence[Any] = stopwatch.time(capture.replay, (values,))
        self._replays.append(stopwatch)
        return results

    def verdict(self) -> Verdict | None:
        """None while it is too early to tell."""
        if len(self._replays) < TRIAL_REPLAYS or self._replays[-1].device_seconds() is None:
            return None
        plain, *replayed = (each.device_seconds() or 0.0 for each in (self._plain, *self._replays))
        # A first run also loads kernels, which the run under capture did not have to.
        launching = min(self._plain.host_seconds, self._launch_seconds)
        fastest = min(each.host_seconds for each in self._replays)
        return judge(Timing(launching, plain), Timing(fastest, min(replayed)))
