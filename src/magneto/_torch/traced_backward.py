"""A custom function whose backward pass is in the same graph, as a subgraph."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch

Tensors = Sequence[torch.Tensor | None]


def attach_traced(inputs: Tensors, outputs: Tensors, dirty: Tensors, constant: Tensors) -> Any:
    """Gives `outputs` with their history, and then the slot for `supply`."""
    slot: list[Any] = []
    return *TracedFunction.apply((slot, outputs, dirty, constant), *inputs), slot  # type: ignore[no-untyped-call]


def supply(
    slot: list[Any],
    body: Callable[..., Sequence[torch.Tensor]],
    operands: Sequence[Any],
    positions: Sequence[int],
    writes: bool,
) -> None:
    """`body` takes the outputs' gradients and `operands`, and gives those at `positions`."""
    slot[:] = body, operands, positions, writes


class TracedFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, details: Any, *inputs: Any) -> Any:
        ctx.slot, outputs, dirty, constant = details
        ctx.mark_dirty(*dirty)
        ctx.mark_non_differentiable(*constant)
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> Any:
        body, operands, positions, writes = ctx.slot
        ctx.slot.clear()
        given = [each.contiguous() for each in grads if each is not None]
        found = body(*[each.clone() if writes else each for each in given], *operands)
        by_position = dict(zip(positions, found, strict=True))
        return None, *map(by_position.get, range(len(ctx.needs_input_grad) - 1))
