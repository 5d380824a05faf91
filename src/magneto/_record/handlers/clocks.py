"""Clocks. A replay reads them before its graph or after it, and so never in between."""

from __future__ import annotations

import time
from collections.abc import Callable

from magneto._record.recorder import Recorder
from magneto._record.registry import handles
from magneto._record.values import Drawn, Late, Value
from magneto._trace import steps


def _register(clock: Callable[[], float]) -> None:
    @handles(clock)
    def handler(r: Recorder, /) -> Value:
        if not r.graph.nodes:
            r.draws.append(step := steps.Step(steps.CALL, (clock,)))
            return Drawn(clock(), step)
        reading = Late(clock(), clock)
        r.effect(clock, result=reading)
        r.graph.is_closed = True
        return reading


for _name in ("time", "perf_counter", "monotonic", "process_time"):
    _register(getattr(time, _name))
    _register(getattr(time, f"{_name}_ns"))
