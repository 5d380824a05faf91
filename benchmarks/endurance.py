#!/usr/bin/env python
"""Memory over a million calls, with default settings.

    python endurance.py [--calls N] [--device cuda]

Each call has a new input of one of several sizes, a break, and results in a new container.
"""

from __future__ import annotations

import argparse
import sys

import torch

import magneto
from probes import report, status_mb


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--calls", type=int, default=1_000_000)
    parser.add_argument("--device", default="cpu")
    args = parser.parse_args()
    layers = [layer for _ in range(3) for layer in (torch.nn.Linear(8, 8), torch.nn.Tanh())]
    model = torch.nn.Sequential(*layers).to(args.device).requires_grad_(False)

    @magneto.compile
    def step(x: torch.Tensor) -> dict[str, object]:
        y = model(x)
        magneto.graph_break()
        return {"y": y, "twice": [y * 2]}

    def run(calls: int) -> dict[str, float]:
        for call in range(calls):
            step(torch.ones(2 + call % 3, 8, device=args.device))
        magneto.wait()
        on_gpu = torch.cuda.memory_reserved() / 2**20 if args.device != "cpu" else 0.0
        return {"mb": status_mb("VmRSS"), "blocks": sys.getallocatedblocks(), "gpu_mb": on_gpu}

    run(10)
    before, runs = run(10_000), magneto.stats(step).graph_runs
    after = run(args.calls)
    assert magneto.stats(step).graph_runs - runs == 2 * args.calls, "some calls ran no graph"
    report(
        {"calls": args.calls}
        | {f"{name}_before": value for name, value in before.items()}
        | {f"{name}_after": value for name, value in after.items()}
    )


if __name__ == "__main__":
    main()
