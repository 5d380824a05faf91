#!/usr/bin/env python
"""Time per call and peak memory in bfloat16 at a large batch, where kernels dominate. Needs a GPU.

    python large.py [--models a,b] [--ways a,b] [--batch 32] [--length 512]

`peak_mb` and `reserved_mb` are torch's most allocated and most reserved memory at final speed.
`first_peak_mb` is the most allocated until then.
"""

from __future__ import annotations

import argparse
import json

import torch

import magneto
import zoo
from measure import per_call
from probes import in_fresh_process, profile, report
from steady import settle

WAYS = {
    "eager": lambda fn: fn,
    "torch": torch.compile,
    "torch reduce-overhead": lambda fn: torch.compile(fn, mode="reduce-overhead"),
    "magneto": magneto.compile,
}


def measure(model: str, way: str, batch: int, length: int) -> dict[str, float]:
    fn, _ = zoo.load(model, "cuda")
    fn.to(torch.bfloat16)
    ids = torch.randint(5, 1000, (batch, length), device="cuda")
    inputs = {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
    compiled = WAYS[way](fn)
    first = profile(lambda: settle(lambda: compiled(**inputs)), "cuda")[1]
    torch.cuda.empty_cache()
    seconds, final = profile(lambda: per_call(lambda: compiled(**inputs)), "cuda")
    reserved = torch.cuda.max_memory_reserved() / 2**20
    got, want = (each(**inputs)[0][:2].float() for each in (compiled, fn))
    assert (got - want).norm() < 0.05 * want.norm(), "the result is not eager's"
    return {
        "call_ms": 1e3 * seconds,
        "peak_mb": final["peak_mb"],
        "reserved_mb": reserved,
        "first_peak_mb": first["peak_mb"],
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--models", default="bert,gpt2")
    parser.add_argument("--ways", default="torch,magneto", help=f"of: {', '.join(WAYS)}")
    parser.add_argument("--batch", type=int, default=32)
    parser.add_argument("--length", type=int, default=512)
    parser.add_argument("--child", action="store_true", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.child:
        with torch.no_grad():
            print(json.dumps(measure(args.models, args.ways, args.batch, args.length)))
        return
    sizes = ["--batch", str(args.batch), "--length", str(args.length)]
    for model in args.models.split(","):
        for way in args.ways.split(","):
            flags = ["--child", "--models", model, "--ways", way, *sizes]
            report({"model": model, "way": way} | in_fresh_process(__file__, *flags))


if __name__ == "__main__":
    main()
