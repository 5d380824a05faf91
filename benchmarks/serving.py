#!/usr/bin/env python
"""Graphs and capture time under changing shapes, beside torch.compile, each in a fresh process.

    python serving.py [--runs a,b] [--jits torch,magneto] [--dynamic]

    encoder    all-MiniLM-L6-v2 on 50 batches of random size (1 to 32) and length (4 to 256)
    distilgpt2 `compile(model).generate` on 20 prompts of different lengths, greedy
    chat       the same with SmolLM2-135M-Instruct, a Llama

The backend passes graphs through, so `capture_s` is the time beyond eager's for the same calls,
counted over the calls that made a graph. Every result is compared with eager's.
"""

from __future__ import annotations

import argparse
import importlib
import json
import random
import subprocess
import sys
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import transformers

from probes import empty_caches

MODELS = {
    "encoder": "sentence-transformers/all-MiniLM-L6-v2",
    "distilgpt2": "distilbert/distilgpt2",
    "chat": "HuggingFaceTB/SmolLM2-135M-Instruct",
}
TEXT = (
    "The lighthouse keeper climbed the stairs each evening, trimmed the wick, wiped the salt from "
    "the glass and wrote the weather in a book that nobody else would ever read, and when the "
    "storm came in the autumn he"
)
Request = Callable[[Any], torch.Tensor]


def encode(ids: torch.Tensor, mask: torch.Tensor, model: Any) -> torch.Tensor:
    return model(input_ids=ids, attention_mask=mask).last_hidden_state


def generate(ids: torch.Tensor, model: Any) -> torch.Tensor:
    mask = torch.ones_like(ids)
    return model.generate(
        ids,
        attention_mask=mask,
        max_new_tokens=6,
        min_new_tokens=6,
        do_sample=False,
        pad_token_id=0,
    )


def workload(run: str) -> tuple[Any, list[Request]]:
    random.seed(0)
    torch.manual_seed(0)
    if run == "encoder":
        requests = []
        for _ in range(50):
            batch, length = random.randint(1, 32), random.randint(4, 256)
            mask = torch.arange(length) < torch.randint(1, length + 1, (batch, 1))
            requests.append(
                partial(encode, torch.randint(1000, 9000, (batch, length)), mask.long())
            )
        return transformers.AutoModel.from_pretrained(MODELS[run]), requests
    ids = transformers.AutoTokenizer.from_pretrained(MODELS[run])(
        TEXT, return_tensors="pt"
    ).input_ids
    model = transformers.AutoModelForCausalLM.from_pretrained(MODELS[run], dtype=torch.float32)
    return model, [partial(generate, ids[:, :length]) for length in random.sample(range(3, 40), 20)]


def timed(request: Request, model: Any) -> tuple[float, torch.Tensor]:
    start = time.perf_counter()
    result = request(model)
    return time.perf_counter() - start, result


def measure(run: str, jit: str, dynamic: bool | None) -> dict[str, Any]:
    model, requests = workload(run)
    graphs: list[int] = []
    capture = 0.0

    def pass_through(gm: torch.fx.GraphModule, _: list[Any]) -> Any:
        graphs.append(number)
        return gm.forward

    library = importlib.import_module(jit)
    compiled = library.compile(model, backend=pass_through, dynamic=dynamic)
    if jit == "torch" and run != "encoder":  # its wrapper's `generate` would run uncompiled
        compiled = workload(run)[0]
        compiled.forward = library.compile(compiled.forward, backend=pass_through, dynamic=dynamic)
    requests[0](model)
    for number, request in enumerate(requests):
        eager, want = timed(request, model)
        seconds, got = timed(request, compiled)
        torch.testing.assert_close(got, want, rtol=1e-3, atol=1e-4)
        capture += seconds - eager if number in graphs else 0.0
    figures = {
        "graphs": len(graphs),
        "last_graph_at": graphs[-1] + 1,
        "capture_s": round(capture, 2),
    }
    return figures | ({"recordings": library.stats().recordings} if jit == "magneto" else {})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--runs", default=",".join(MODELS))
    parser.add_argument("--jits", default="torch,magneto")
    parser.add_argument("--dynamic", action="store_true", default=None)
    parser.add_argument("--child", action="store_true", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.child:
        with torch.no_grad():
            figures = measure(args.runs, args.jits, args.dynamic)
        print(json.dumps({"run": args.runs, "jit": args.jits, "dynamic": args.dynamic, **figures}))
        return
    for run in args.runs.split(","):
        for jit in args.jits.split(","):
            command = [sys.executable, __file__, "--child", "--runs", run, "--jits", jit]
            with empty_caches():
                subprocess.run(command + ["--dynamic"] * bool(args.dynamic), check=True)


if __name__ == "__main__":
    main()
