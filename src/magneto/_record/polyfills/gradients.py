"""What autograd does with gradients once it has them."""

from __future__ import annotations

from typing import Any

import torch

from magneto._torch import backward


def accumulate(outputs: Any, seeds: Any, leaves: Any, retain_graph: bool) -> None:
    found = backward.leaf_gradients(outputs, seeds, leaves, retain_graph)
    with torch.no_grad():
        for leaf, gradient in zip(leaves, found, strict=True):
            if gradient is None:
                continue
            earlier = leaf.grad
            if earlier is None:
                leaf.grad = gradient
            elif earlier.is_sparse and not gradient.is_sparse:
                leaf.grad = gradient + earlier
            else:
                earlier.add_(gradient)


def differentiate(outputs: Any, seeds: Any, inputs: Any, options: Any, materialise: bool) -> Any:
    found = backward.gradients(outputs, seeds, inputs, *options)
    if materialise:
        found = [
            torch.zeros_like(source, requires_grad=options[1]) if gradient is None else gradient
            for source, gradient in zip(inputs, found, strict=True)
        ]
    return tuple(found)


def grad_of_listed(args: Any, kwargs: Any) -> Any:
    if len(args) > 1:
        return torch.autograd.grad(args[0], tuple(args[1]), *args[2:], **kwargs)
    return torch.autograd.grad(*args, **{**kwargs, "inputs": tuple(kwargs["inputs"])})
