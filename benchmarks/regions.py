#!/usr/bin/env python
"""What `nested_compile_region` does to a cold compile and to the time per call.

python regions.py [inference | training] [--layers 12] [--jits torch,magneto] [--device cuda]

A stack of transformer blocks is compiled flat and with each block marked, in a fresh process
with an empty cache. cpu_s is the CPU time up to final speed, child processes included (Linux
only), and wall_s the time that passed. Each result is compared with eager's.
"""

from __future__ import annotations

import argparse
import json
import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

from measure import check, compiler, per_call, timed
from probes import empty_caches, in_fresh_process, report

WIDTH, HEADS, BATCH, TOKENS = 128, 4, 2, 32


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.before_attention, self.before_mlp = nn.LayerNorm(WIDTH), nn.LayerNorm(WIDTH)
        self.qkv, self.mix = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)
        self.up, self.down = nn.Linear(WIDTH, 4 * WIDTH), nn.Linear(4 * WIDTH, WIDTH)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        heads = self.qkv(self.before_attention(x)).unflatten(-1, (3, HEADS, -1))
        q, k, v = heads.permute(2, 0, 3, 1, 4).unbind()
        attended = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.mix(attended.transpose(1, 2).flatten(2))
        return x + self.down(F.gelu(self.up(self.before_mlp(x))))


def cpu_seconds(pid: int) -> float:
    """Of the process and all its descendants, running or ended."""
    try:
        fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
        lists = [path.read_text() for path in Path(f"/proc/{pid}/task").glob("*/children")]
    except OSError:
        return 0.0
    own = sum(map(int, fields[11:15])) / os.sysconf("SC_CLK_TCK")
    return own + sum(cpu_seconds(int(child)) for child in " ".join(lists).split())


def measure(what: str, jit: str, form: str, layers: int, device: str) -> dict[str, float]:
    if form == "regions":
        Block.forward = torch.compiler.nested_compile_region(Block.forward)
    torch.manual_seed(0)
    blocks = [Block() for _ in range(layers)]
    model = nn.Sequential(nn.Embedding(100, WIDTH), *blocks).to(device)
    tokens = torch.randint(100, (BATCH, TOKENS), device=device)

    def step(forward: Callable[..., Any]) -> torch.Tensor:
        if what == "inference":
            with torch.no_grad():
                return forward(tokens)
        model.zero_grad()
        forward(tokens).square().mean().backward()
        return blocks[0].qkv.weight.grad

    def reach_final_speed() -> Callable[..., Any]:
        compiled = compiler(jit)(model, fullgraph=True)
        step(compiled)
        if jit == "magneto":
            sys.modules[jit].wait()
        step(compiled)
        return compiled

    want, before = step(model), cpu_seconds(os.getpid())
    wall, compiled = timed(reach_final_speed)
    cpu = cpu_seconds(os.getpid()) - before
    check(step(compiled), want)
    assert jit != "magneto" or sys.modules[jit].stats(compiled).graph_runs, "no compiled graph ran"
    return {
        "cpu_s": cpu,
        "wall_s": wall,
        "call_ms": 1e3 * per_call(lambda: step(compiled)),
        "eager_ms": 1e3 * per_call(lambda: step(model)),
    }


def cold(what: str, jit: str, form: str, layers: int, device: str) -> dict[str, Any]:
    with empty_caches():
        options = ["--jits", jit, "--layers", str(layers), "--device", device]
        return in_fresh_process(__file__, what, "--child", form, *options)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("what", nargs="?", choices=["inference", "training"], help="default: both")
    parser.add_argument("--layers", type=int, default=12)
    parser.add_argument("--jits", default="torch,magneto")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--child", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.child:
        print(json.dumps(measure(args.what, args.jits, args.child, args.layers, args.device)))
        return
    if args.device == "cpu":
        cold("inference", "torch", "flat", 1, "cpu")  # Inductor builds a header once per machine
    for what in [args.what] if args.what else ["inference", "training"]:
        for jit in args.jits.split(","):
            for form in ("flat", "regions"):
                row = {"what": what, "jit": jit, "form": form}
                report(row | cold(what, jit, form, args.layers, args.device))


if __name__ == "__main__":
    main()
