"""A backward pass as one node of a graph. AOTAutograd traces through it."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from magneto._torch import storages

Gradients = list[Tensor | None]


def gradients(
    outputs: Sequence[Tensor],
    seeds: Sequence[Tensor | None],
    inputs: Sequence[Tensor],
    retain_graph: bool,
    create_graph: bool,
    allow_unused: bool,
) -> Gradients:
    # The engine's own threads would escape the capture of a CUDA graph.
    with torch.autograd.set_multithreading_enabled(False):
        found = torch.autograd.grad(
            outputs, inputs, seeds, retain_graph, create_graph, allow_unused=allow_unused
        )
    return list(found)


def leaf_gradients(
    outputs: Sequence[Tensor],
    seeds: Sequence[Tensor | None],
    leaves: Sequence[Tensor],
    retain_graph: bool,
) -> Gradients:
    """Each is fit to be its leaf's `.grad`: laid out like it, and in memory of its own."""
    found = gradients(outputs, seeds, leaves, retain_graph, False, True)
    taken = {_memory_of(seed) for seed in seeds}
    with torch.no_grad():
        for index, (leaf, gradient) in enumerate(zip(leaves, found, strict=True)):
            if gradient is None or gradient.layout is not torch.strided:
                continue
            memory = _memory_of(gradient)
            if memory is None or memory in taken or not _is_laid_out_for(leaf, gradient):
                found[index] = _copy_for(leaf, gradient)
            else:
                found[index] = gradient.detach()
                taken.add(memory)
    return found


def _memory_of(tensor: Tensor | None) -> int | None:
    """None while a compiler traces. It drops the copies that it can spare."""
    is_plain = type(tensor) in (Tensor, torch.nn.Parameter)
    return storages.storage_id(tensor) if is_plain else None


def _is_laid_out_for(leaf: Tensor, gradient: Tensor) -> bool:
    return (
        gradient.stride() == leaf.stride()
        and gradient.untyped_storage().nbytes() == gradient.nbytes
        and not (gradient.is_conj() or gradient.is_neg())
    )


def _copy_for(leaf: Tensor, gradient: Tensor) -> Tensor:
    """`empty_like` keeps the strides of a dense leaf. Any other gets a contiguous gradient."""
    copy = torch.empty_like(leaf, dtype=gradient.dtype)
    if not leaf.is_contiguous() and copy.stride() != leaf.stride():
        copy = gradient.new_empty(leaf.shape)
    return copy.copy_(gradient)
