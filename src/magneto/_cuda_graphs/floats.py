"""Kernels take the floats that vary in a tensor, so one capture under their prologue serves all."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from magneto._backends.inputs import GraphInput
from magneto._cuda_graphs.capture import Run
from magneto._torch import tensors


def under_adapters(
    kernels: Run,
    adapters: list[Run],
    inputs: Sequence[GraphInput],
    replay: Callable[[Run, list[GraphInput]], Run],
) -> Run:
    """The first call shows which of the kernels' arguments are which of `inputs`."""
    replayed: Run | None = None

    def run(*values: Any) -> Sequence[Any]:
        nonlocal replayed
        arguments: Sequence[Any] = values
        for adapt in adapters:
            arguments = adapt(*arguments)
        if replayed is None:
            known = {id(value): each for value, each in zip(values, inputs, strict=True)}
            described = [
                replace(known[id(value)], example=value)
                if id(value) in known
                else GraphInput(value)
                for value in arguments
            ]
            with tensors.no_overrides():
                replayed = replay(kernels, described)
        return replayed(*arguments)

    return run
