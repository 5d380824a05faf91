"""What `magneto.stats` gives."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any


def _varying(default: Any) -> Any:
    """It depends on the clock or on the disk cache, so `==` leaves it out."""
    return field(default=default, compare=False)


@dataclass(frozen=True)
class Stats:
    """Counts since the last `reset`. Each call is a recording, a replay or a native call."""

    __module__ = "magneto"

    calls: int = 0
    recordings: int = 0  # calls that had to record some part
    replays: int = 0  # calls served by traces alone
    native_calls: int = 0  # calls that ran uncompiled from their start
    graphs: int = 0  # handed to the backend
    graph_runs: int = 0  # on replay; the recording call runs eagerly
    graph_breaks: int = 0  # recorded, however often each is then passed

    tier: int = _varying(0)  # the lowest of any graph: 1 uncompiled, 2 compiled; 0 with no graph
    cached_traces: int = _varying(0)  # loaded from disk
    cached_kernels: int = _varying(0)  # graphs whose kernels were
    built_kernels: int = _varying(0)  # graphs whose kernels Inductor had to build
    record_seconds: float = _varying(0.0)
    load_seconds: float = _varying(0.0)
    backend_seconds: float = _varying(0.0)  # for which calls waited for the backend
    kernel_seconds: float = _varying(0.0)  # until kernels came, mostly in the background

    @property
    def hits(self) -> int:
        return self.replays

    @property
    def misses(self) -> int:
        return self.calls - self.replays

    def __str__(self) -> str:
        return (
            f"Calls: {self.calls:,} ({self.replays:,} replayed, {self.recordings:,} recorded, "
            f"{self.native_calls:,} uncompiled)\n"
            f"Graphs: {self.graphs:,} at tier {self.tier}; runs: {self.graph_runs:,}; "
            f"breaks: {self.graph_breaks:,}\n"
            f"Traces from the cache: {self.cached_traces:,}; "
            f"kernels from it: {self.cached_kernels:,}; built: {self.built_kernels:,}\n"
            f"Seconds: {self.record_seconds:.2f} recording, {self.load_seconds:.2f} loading, "
            f"{self.backend_seconds:.2f} waiting for the backend, "
            f"{self.kernel_seconds:.2f} until kernels came"
        )

    def __add__(self, other: Stats) -> Stats:
        sums = {name: value + getattr(other, name) for name, value in vars(self).items()}
        sums["tier"] = min(self.tier, other.tier) or max(self.tier, other.tier)
        return Stats(**sums)
