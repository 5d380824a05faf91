#!/usr/bin/env python
"""Time per step and peak memory of a whole training step, beside torch.compile's modes.

    python training.py [--device cuda] [--ways a,b]

`peak_mb` and `reserved_mb` are the most allocated and the most reserved at final speed. A CUDA
graph's own memory shows only in the second. `first_peak_mb` is the most allocated until then.
"""

from __future__ import annotations

import argparse
import json
import time
from functools import partial

import torch

import magneto
import zoo
from measure import check, per_call
from probes import in_fresh_process, profile, report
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


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--device", default="cpu")
    usual = ",".join(way for way in WAYS if "autotune" not in way)  # which takes many minutes
    parser.add_argument("--ways", default=usual, help=f"of: {', '.join(WAYS)}")
    parser.add_argument("--child", action="store_true", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.child:
        with torch.no_grad():
            print(json.dumps(measure(args.ways, args.device)))
        return
    for way in args.ways.split(","):
        flags = ["--child", "--ways", way, "--device", args.device]
        report({"way": way} | in_fresh_process(__file__, *flags))


if __name__ == "__main__":
    main()
