"""In a worker: runs a compiled graph on stand-ins, to compare two forms of it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from magneto._backends.attempt import Compiled
from magneto._backends.inputs import GraphInput
from magneto._backends.layers import Layer, with_layers


def run(compiled: Compiled, layers: Sequence[Layer], inputs: Sequence[GraphInput]) -> list[Any]:
    """The results, and then what the written inputs became. Those are put back as they were."""
    written = [each.example for each in inputs if each.written]
    before = [tensor.detach().clone() for tensor in written]
    torch.manual_seed(0)
    results = [*with_layers(compiled, layers)(*(each.example for each in inputs)), *written]
    observed = [_observed(each) for each in results]
    for tensor, copy in zip(written, before, strict=True):
        tensor.detach().copy_(copy)
    return observed


def _observed(value: Any) -> Any:
    return (value.stride(), value.detach().clone()) if isinstance(value, torch.Tensor) else value


def check_same(found: list[Any], expected: list[Any]) -> None:
    """Loosely, as atomic additions come in any order."""
    torch.testing.assert_close(found, expected, equal_nan=True, rtol=1e-2, atol=1e-5)
