#!/usr/bin/env python
"""Time per call against elapsed time, for a model that is called without pause from a cold start.

    python timeline.py [--model gpt2] [--device cuda] [--seconds 60]

Each way runs in a fresh process with empty caches. A point is (seconds elapsed, milliseconds per
call): one for each of the first calls, and then the median of the calls in each interval.
"""

from __future__ import annotations

import argparse
import json
import statistics
import time

import torch

import zoo
from measure import check, compiler, timed
from probes import empty_caches, in_fresh_process, report

SINGLE_CALLS, INTERVALS = 6, 100


def measure(jit: str, model: str, device: str, seconds: float) -> list[tuple[float, float]]:
    fn, inputs = zoo.load(model, device)
    want = [fn(**inputs) for _ in range(3)][-1]
    mode = "reduce-overhead" if jit == "torch" and device != "cpu" else None
    start = previous = time.perf_counter()
    compiled = fn if jit == "eager" else compiler(jit)(fn, mode=mode)
    points, calls, interval_start = [], [], start
    while previous - start < seconds or len(points) <= SINGLE_CALLS:
        got = timed(lambda: compiled(**inputs))[1]
        calls.append((now := time.perf_counter()) - previous)
        previous = now
        if len(points) < SINGLE_CALLS or now - interval_start > seconds / INTERVALS:
            points.append((round(now - start, 4), round(1e3 * statistics.median(calls), 4)))
            calls, interval_start = [], now
    check(got, want)
    return points


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default="gpt2")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--seconds", type=float, default=60)
    parser.add_argument("--child", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.child:
        with torch.no_grad():
            points = measure(args.child, args.model, args.device, args.seconds)
        print(json.dumps({"points": points}))
        return
    flags = ["--model", args.model, "--device", args.device, "--seconds", str(args.seconds)]
    for jit in ("eager", "torch", "magneto"):
        with empty_caches():
            figures = in_fresh_process(__file__, "--child", jit, *flags)
        report({"model": args.model, "jit": jit} | figures)


if __name__ == "__main__":
    main()
