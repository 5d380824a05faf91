"""What `magneto.stats` gives."""

from __future__ import annotations

from dataclasses import astuple, dataclass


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

    def __add__(self, other: Stats) -> Stats:
        return Stats(*map(sum, zip(astuple(self), astuple(other), strict=True)))
