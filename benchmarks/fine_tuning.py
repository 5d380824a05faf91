#!/usr/bin/env python
"""Fine-tunes pretrained distilgpt2 eagerly and compiled, from one seed, and compares the runs.

    python fine_tuning.py [--steps 50] [--backends eager,inductor] [--device cuda]

Dropout is on. The step clips, runs AdamW and a warm-up schedule, and logs its loss. The text is
from Python's docstrings. `weight_error` is the distance between the two sets of final weights,
over the distance that eager's have moved.
"""

from __future__ import annotations

import argparse
import difflib
import inspect
import json
import re
from collections.abc import Callable
from typing import Any

import torch
import transformers
from torch.nn.utils import clip_grad_norm_, parameters_to_vector

import magneto
from probes import report

MODEL = "distilbert/distilgpt2"
BATCH, LENGTH = 2, 32


def train(jit: Callable[..., Any], batches: torch.Tensor) -> tuple[Any, ...]:
    """The losses, how far each weight has moved, and the graphs made after the first step."""
    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    model.to(batches.device).train()
    start = parameters_to_vector(model.parameters()).detach()
    optimizer = torch.optim.AdamW(model.parameters(), lr=5e-5)
    scheduler = transformers.get_linear_schedule_with_warmup(optimizer, 5, len(batches))
    losses: list[float] = []

    @jit
    def step(ids: torch.Tensor) -> None:
        loss = model(input_ids=ids, labels=ids, use_cache=False).loss
        loss.backward()
        clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        scheduler.step()
        optimizer.zero_grad()
        losses.append(loss.item())

    torch.manual_seed(0)
    step(batches[0])
    graphs = magneto.stats().graphs
    for ids in batches[1:]:
        step(ids)
    moved = parameters_to_vector(model.parameters()).detach() - start
    return torch.tensor(losses), moved, magneto.stats().graphs - graphs


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, default=50)
    parser.add_argument("--backends", default="eager,inductor")
    parser.add_argument("--device", default="cpu")
    args = parser.parse_args()
    text = " ".join(str(module.__doc__) for module in (argparse, difflib, inspect, json, re))
    ids = transformers.AutoTokenizer.from_pretrained(MODEL)(text, return_tensors="pt").input_ids[0]
    places = torch.arange(args.steps * BATCH * LENGTH) % len(ids)
    batches = ids[places].view(args.steps, BATCH, LENGTH).to(args.device)
    want, wanted_moves, _ = train(lambda step: step, batches)
    for backend in args.backends.split(","):
        magneto.reset()
        jit = magneto.compile(backend=backend, fullgraph=True, background=False)
        got, moves, graphs = train(jit, batches)
        report(
            {
                "backend": backend,
                "losses": f"{want[0]:.2f} to {want[-1]:.2f}",
                "loss_error": f"{(got - want).abs().max():.1e}",
                "weight_error": f"{(moves - wanted_moves).norm() / wanted_moves.norm():.1e}",
                "graphs": graphs,
                "graph_runs": magneto.stats().graph_runs,
            }
        )


if __name__ == "__main__":
    main()
