#!/usr/bin/env python
"""Magneto's final time per call against eager's, with default settings.

    python steady.py [--models a,b] [--device cuda]

The two are timed in turns in one process, so that a host whose speed drifts treats them alike.
`ratio` is the median, over the turns, of Magneto's time divided by eager's.
"""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable
from typing import Any

import magneto
import zoo
from measure import check, timed
from probes import measure_each

SETTLING_CALLS = 30  # enough for the tiers to be compared
TURNS, SECONDS = 20, 2.0


def settle(call: Callable[[], Any]) -> None:
    """Later calls may record more, as a training step does once its optimizer has state."""
    for _ in range(3):
        call()
        magneto.wait()
    for _ in range(SETTLING_CALLS):
        timed(call)


def measure(model: str, device: str) -> dict[str, float]:
    fn, inputs = zoo.load(model, device)
    compiled = magneto.compile(fn)
    settle(lambda: compiled(**inputs))
    check(compiled(**inputs), fn(**inputs))
    repeats = max(1, int(0.02 / timed(lambda: fn(**inputs))[0]))

    def turn(callee: Callable[..., Any]) -> float:
        def batch() -> None:
            for _ in range(repeats):
                callee(**inputs)

        return timed(batch)[0] / repeats

    turns, end = [], time.perf_counter() + SECONDS
    while len(turns) < TURNS or time.perf_counter() < end:
        turns.append((turn(fn), turn(compiled)))
    assert magneto.stats(compiled).graph_runs, "no compiled graph ran"
    return {
        "eager_ms": 1e3 * statistics.median(eager for eager, _ in turns),
        "call_ms": 1e3 * statistics.median(ours for _, ours in turns),
        "ratio": statistics.median(ours / eager for eager, ours in turns),
    }


if __name__ == "__main__":
    measure_each(measure, "model", zoo.ZOO)
