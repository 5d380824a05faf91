#!/usr/bin/env python
"""Tokens per second of greedy `generate` on the zoo's llama, each way in a fresh process.

python generation.py [--ways a,b] [--device cuda] [--layers N]

eager            no compiler
forward          `magneto.compile(model).generate`, with the default growing cache
whole            `magneto.compile(model.generate)`, the same
static           `magneto.compile(model).generate`, with the static cache
torch            the recipe in transformers' documentation: with the static cache, `generate`
                 calls `torch.compile(mode="reduce-overhead")` on its decoding step
"""

from __future__ import annotations

import argparse
import json
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from typing import Any

import torch

import magneto
import zoo

WAYS = ("eager", "forward", "whole", "static", "torch")
NEW_TOKENS = 64


def prepare(way: str, device: str, layers: int | None) -> tuple[Callable[[], Any], Any]:
    """One request made in the given way, and eager's answer to it."""
    model, _ = zoo.load("llama", device)
    if layers:
        model.config.num_hidden_layers = layers
        del model.model.layers[layers:]
    settings: dict[str, Any] = {"max_new_tokens": NEW_TOKENS, "min_new_tokens": NEW_TOKENS}
    settings |= {"do_sample": False, "pad_token_id": 0, "disable_compile": True}
    ids = torch.randint(5, 1000, (1, 32), device=device)
    settings["attention_mask"] = torch.ones_like(ids)
    want, generate = model.generate(ids, **settings), model.generate
    if way in ("static", "torch"):
        settings["cache_implementation"] = "static"
    if way in ("forward", "static"):
        generate = magneto.compile(model).generate
    elif way == "whole":
        generate = magneto.compile(model.generate)
    elif way == "torch":
        settings["disable_compile"] = False
    return lambda: generate(ids, **settings).cpu(), want.cpu()


def measure(request: Callable[[], Any], want: Any) -> dict[str, Any]:
    seconds = []
    for turn in range(8):
        start = time.perf_counter()
        got = request()
        seconds.append(time.perf_counter() - start)
        if turn < 2:
            magneto.wait()
    return {
        "tokens_per_s": round(NEW_TOKENS / statistics.median(seconds[3:]), 1),
        "first_s": round(seconds[0], 1),
        "same_tokens": torch.equal(got, want),
        "graphs": magneto.stats().graphs,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--ways", default=",".join(WAYS))
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--layers", type=int)
    args = parser.parse_args()
    if "," not in args.ways:
        figures = measure(*prepare(args.ways, args.device, args.layers))
        print(json.dumps({"way": args.ways, **figures}))
        return
    for way in args.ways.split(","):
        subprocess.run([sys.executable, *sys.argv, "--ways", way], check=True)


if __name__ == "__main__":
    main()
