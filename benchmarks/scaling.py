#!/usr/bin/env python
"""How Magneto's costs grow with the size of a program, each figure from a fresh process.

python scaling.py [layers | loop] [--layers 30,300] [--steps 10000000]

layers   recording time and memory for a narrow Llama of each depth; both should grow linearly
loop     a long plain-Python loop between two bits of tensor work, against eager
"""

from __future__ import annotations

import argparse
import json

import torch

import magneto
import zoo
from measure import check, timed
from probes import WHILE_RECORDING, in_fresh_process, profile, report


def warm_up() -> None:
    """Imports the recorder, a cost that does not grow with the program."""
    magneto.compile(torch.nn.Linear(2, 2), backend="eager")(torch.ones(2))


def measure_layers(depth: int) -> dict[str, float]:
    model, inputs = zoo.narrow_llama(depth)
    want = model(**inputs)
    eager = min(timed(lambda: model(**inputs))[0] for _ in range(3))
    warm_up()
    compiled = magneto.compile(model, backend="eager")
    got, first = profile(lambda: compiled(**inputs))
    check(got, want)
    check(compiled(**inputs), want)
    stats = magneto.stats(compiled)
    assert stats.graph_runs, "no compiled graph ran"
    return {
        "eager_s": eager,
        "recording_s": first["seconds"],
        "recording_ms_per_layer": 1e3 * first["seconds"] / depth,
        "rise_mb": first["rise_mb"],
        "rise_mb_per_layer": first["rise_mb"] / depth,
        "graphs": stats.graphs,
        "recordings": stats.recordings,
    }


def measure_loop(steps: int) -> dict[str, float]:
    def mostly_python(x: torch.Tensor) -> torch.Tensor:
        x = x.sin() + 1
        total = 0
        for step in range(steps):
            total += step % 7
        return x.cos() * (total % 5 + 1)

    x = torch.randn(8)
    want = mostly_python(x)
    warm_up()
    compiled = magneto.compile(mostly_python, backend="eager")
    first, got = timed(lambda: compiled(x))
    check(got, want)
    # Interleaved, and the fastest of each, since a busy host only ever adds time.
    pairs = [(timed(lambda: mostly_python(x))[0], timed(lambda: compiled(x))[0]) for _ in range(31)]
    check(compiled(x), want)
    eager, later = (min(times) for times in zip(*pairs, strict=True))
    return {
        "eager_s": eager,
        "first_s": first,
        "first_extra_s": first - eager,
        "second_s": pairs[0][1],
        "later_s": later,
        "later_ratio": later / eager,
        "recordings": magneto.stats(compiled).recordings,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("what", nargs="?", choices=["layers", "loop"], help="default: both")
    parser.add_argument("--layers", default="30,300")
    parser.add_argument("--steps", default="10000000")
    parser.add_argument("--child", type=int, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.child is not None:
        measure = measure_layers if args.what == "layers" else measure_loop
        with torch.no_grad():
            print(json.dumps(measure(args.child)))
        return
    for what, sizes in {"layers": args.layers, "loop": args.steps}.items():
        if args.what in (None, what):
            for size in sizes.split(","):
                figures = in_fresh_process(__file__, what, "--child", size, **WHILE_RECORDING)
                report({what: int(size)} | figures)


if __name__ == "__main__":
    main()
