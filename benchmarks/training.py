#!/usr/bin/env python
"""Time per step and peak memory of a whole training step, beside torch.compile's modes.

    python training.py [--device cuda] [--ways a,b]

`peak_mb` and `reserved_mb` are the most allocated and the most reserved at final speed. A CUDA
graph's own memory shows only in the second. `first_peak_mb` is the most allocated until then.
On a GPU, max-autotune takes many minutes to compile.
"""

from __future__ import annotations

import time
from functools import partial

import torch

import magneto
import zoo
from measure import check, per_call
from probes import measure_each, profile
from steady import settle

MODES = ("default", "reduce-overhead", "max-autotune")
WAYS = {
    "eager": lambda fn: fn,
    **{f"torch {mode}": partial(torch.compile, mode=mode) for mode in MODES},
    "magneto": partial(magneto.compile, fullgraph=True),
}


def measure(way: str, device: str) -> dict[str, float]:
    step, inputs = zoo.load("train_step", device)
    step(**inputs)
    start = time.perf_counter()
    compiled = WAYS[way](step)
    first = profile(lambda: settle(lambda: compiled(**inputs)), device)[1]
    figures = {"ready_s": time.perf_counter() - start}
    if device != "cpu":
        torch.cuda.empty_cache()
    seconds, final = profile(lambda: per_call(lambda: compiled(**inputs), 2.0), device)
    figures |= {"call_ms": 1e3 * seconds, "peak_mb": final["peak_mb"]}
    if device != "cpu":
        figures["reserved_mb"] = torch.cuda.max_memory_reserved() / 2**20
    runs = magneto.stats().graph_runs
    check(compiled(**inputs).cpu(), step(**inputs).cpu())  # one step hardly moves the loss
    assert magneto.stats().graph_runs - runs == (way == "magneto"), "a step is not one graph"
    return figures | {"first_peak_mb": first["peak_mb"]}


if __name__ == "__main__":
    measure_each(measure, "way", WAYS)
