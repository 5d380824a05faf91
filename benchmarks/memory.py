#!/usr/bin/env python
"""Peak memory of the recording call against an eager call, each in a fresh process.

    python memory.py [--models a,b] [--device cuda] [--grad]

`peak` includes the weights and, on CPU, the rest of the process; `rise` is what the call adds.
In the `activations` workload intermediates dwarf everything else, so one that is kept shows.
"""

from __future__ import annotations

import argparse
import json

import torch

import magneto
import zoo
from measure import check
from probes import WHILE_RECORDING, in_fresh_process, profile, report


def load(name: str, device: str) -> zoo.Workload:
    if name != "activations":
        return zoo.load(name, device)
    torch.manual_seed(0)
    layers = [layer for _ in range(16) for layer in (torch.nn.Linear(64, 64), torch.nn.Tanh())]
    return torch.nn.Sequential(*layers).to(device), {"input": torch.randn(2**18, 64, device=device)}


def measure(model: str, how: str, device: str) -> dict[str, float]:
    fn, inputs = load(model, device)
    fn(**inputs)  # workspaces and lazy imports belong to neither side
    if how == "eager":
        return profile(lambda: fn(**inputs), device)[1]
    compiled = magneto.compile(fn, backend="eager")
    got, figures = profile(lambda: compiled(**inputs), device)
    check(got, fn(**inputs))
    assert magneto.stats(compiled).graphs, "nothing was recorded"
    return figures


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--models", default=",".join(["activations", *zoo.ZOO]))
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--grad", action="store_true", help="with autograd on")
    parser.add_argument("--child", choices=["eager", "magneto"], help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.child:
        with torch.set_grad_enabled(args.grad):
            print(json.dumps(measure(args.models, args.child, args.device)))
        return
    for model in args.models.split(","):
        flags = ["--models", model, "--device", args.device, *(["--grad"] if args.grad else [])]
        eager = in_fresh_process(__file__, *flags, "--child", "eager", **WHILE_RECORDING)
        recording = in_fresh_process(__file__, *flags, "--child", "magneto", **WHILE_RECORDING)
        row = {"model": model, "device": args.device}
        if error := eager.get("error") or recording.get("error"):
            report(row | {"error": error})
            continue
        for figure in ("peak", "rise"):
            want, got = eager[f"{figure}_mb"], recording[f"{figure}_mb"]
            row |= {f"eager_{figure}_mb": want, f"recording_{figure}_mb": got}
            row[f"{figure}_ratio"] = got / want if want else None
        report(row)


if __name__ == "__main__":
    main()
