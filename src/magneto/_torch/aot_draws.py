"""Keeps AOTAutograd's forms of random operations to the numbers that eager draws."""

from __future__ import annotations

from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor
from torch._subclasses.functional_tensor import FunctionalTensor, FunctionalTensorMode

from magneto._torch.patching import replaced, wrapped_kernels

_aten = torch.ops.aten


def masks_in_memory_order() -> AbstractContextManager[None]:
    """`bernoulli_` fills in the order of memory, and its functional form in that of the indices."""
    original = FunctionalTensorMode.__torch_dispatch__

    def dispatch(mode: Any, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if op is _aten.bernoulli_.float and type(mask := args[0]) is FunctionalTensor:
            with mode:
                order = list(mask.dim_order())
                if order != sorted(order):
                    drawn = _aten.bernoulli.p(
                        mask.permute(order), *args[1:] or [0.5], **kwargs or {}
                    )
                    return mask.copy_(drawn.permute([order.index(dim) for dim in sorted(order)]))
        return original(mode, op, types, args, kwargs)

    return replaced(FunctionalTensorMode, "__torch_dispatch__", dispatch)


def dropout_edges_as_in_eager() -> AbstractContextManager[None]:
    """Eager draws nothing to drop everything, and gives the very input if it drops nothing."""
    return wrapped_kernels(_aten.dropout.default, _dropout)


def _dropout(original: Any, input: Tensor, p: float, train: bool) -> Any:
    if not train or p == 0:
        return input
    return input * 0 if p == 1 else original(input, p, train)
