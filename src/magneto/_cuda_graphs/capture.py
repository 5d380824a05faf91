"""One CUDA graph, for one form of the inputs at one set of addresses."""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Callable, Sequence
from typing import Any

from magneto._cuda_graphs.constants import Constants
from magneto._cuda_graphs.facts import GraphFacts
from magneto._cuda_graphs.inputs import InputBuffers, InputRoles, stand_ins
from magneto._cuda_graphs.memory import Charge, Pool
from magneto._cuda_graphs.results import Results
from magneto._cuda_graphs.trial import Trial
from magneto._torch import cuda
from magneto._torch.cuda_capture import CaptureFailed

Run = Callable[..., Sequence[Any]]


class Capture:
    """Making one runs nothing on the device and changes no input."""

    form: tuple[Any, ...] = ()
    charge: Charge | None = None
    trial: Trial | None = None

    def __init__(
        self, run: Run, values: Sequence[Any], roles: InputRoles, pool: Pool, facts: GraphFacts
    ) -> None:
        self.replays = 0
        self._pool = pool
        self._in_place = roles.in_place
        self._addresses: list[int | None] = [None] * len(values)
        for at in roles.in_place:
            self._addresses[at] = cuda.address_of(values[at])
        self._watches: list[weakref.ref[Any]] = []
        self._constants = Constants(facts.constants) if facts.constants else None
        self._graph = pool.capture(lambda: self._run_once(run, values, roles), facts.is_random)
        self.launches = self._graph.launches
        self.launches_to_replay = self._buffers.launches + 1 + self._results.launches

    def _run_once(self, run: Run, values: Sequence[Any], roles: InputRoles) -> None:
        given = stand_ins(values, roles)
        self._buffers = InputBuffers(given, roles.copied)
        versions = [cuda.version_of(given[at]) for at in roles.written]
        with self._constants or contextlib.nullcontext():
            outputs = run(*given)
        if any(given[at].grad_fn is not None for at in roles.written):
            raise CaptureFailed("an input gains autograd history")
        self._writes = [
            at
            for at, before in zip(roles.written, versions, strict=True)
            for _ in range(cuda.version_of(given[at]) - before)
        ]
        self._results = Results(given, outputs)

    def reads_in_place(self, values: Sequence[Any]) -> bool:
        """Whether the inputs that it does not copy lie where they did."""
        return bool(cuda.lie_at([*values], self._addresses, self._in_place))

    def watch(self, tensor: Any, on_free: Callable[[Any], None]) -> None:
        self._watches.append(weakref.ref(tensor.untyped_storage(), on_free))

    def replay(self, values: Sequence[Any]) -> list[Any]:
        self.replays += 1
        self._buffers.fill(values)
        self._graph.replay()
        if self._writes:
            cuda.bump_versions([values[at] for at in self._writes])
        return self._results.take(values)
