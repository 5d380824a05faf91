"""A base for modes that change what operators do, and facts about an operator."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import _C
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map

from magneto._torch import dispatch, higher_order

__all__ = ["tree_map"]

tensors_in = dispatch._tensors

_PRODUCTS = dict.fromkeys(("convolution", "convolution_backward"), "conv")
_PRODUCTS |= dict.fromkeys(("mm", "bmm", "addmm", "baddbmm", "addbmm"), "matmul")
_IGNORED_BITS = {"tf32": 13, "bf16": 16}


class Interceptor(TorchDispatchMode):
    """Inside `with`, `intercept` gets each operator, below autograd and autocast."""

    supports_higher_order_operators = True

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # or the first operator imports Dynamo

    def intercept(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        raise NotImplementedError

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if is_aten(op) and (facts := dispatch._facts(op)).composite and not facts.reads_values:
            with self:  # it comes whole only in inference mode
                return op._op_dk(_C.DispatchKey.CompositeImplicitAutograd, *args, **kwargs or {})
        return self.intercept(op, args, kwargs or {})


def is_aten(op: Any) -> bool:
    return isinstance(op, torch._ops.OpOverload) and op.namespace in ("aten", "prims")


def written_by(op: Any, args: Any, kwargs: dict[str, Any]) -> list[torch.Tensor]:
    """The tensors whose values it changes."""
    if higher_order.is_operator(op) or (facts := dispatch._facts(op)).reshapes_in_place:
        return []
    return tensors_in(args[i] if i < len(args) else kwargs.get(name) for i, name in facts.written)


def draws(op: Any, args: Any, kwargs: dict[str, Any]) -> bool:
    return (
        is_aten(op) and dispatch._facts(op).random and dispatch._dropout_of(op, args, kwargs) != 0
    )


def leaves_uninitialised(op: Any) -> bool:
    return is_aten(op) and dispatch._facts(op).uninitialised


def bits_it_may_ignore(op: Any, operand: torch.Tensor) -> int:
    """Of a float32 operand's mantissa, as the user's settings stand."""
    kind = _PRODUCTS.get(op.overloadpacket.__name__) if is_aten(op) else None
    if kind is None or operand.dtype is not torch.float32:
        return 0
    library = "cuda" if operand.is_cuda else "mkldnn"
    return _IGNORED_BITS.get(_C._get_fp32_precision_getter(library, kind), 0)


def version_of(tensor: torch.Tensor) -> int:
    return 0 if tensor.is_inference() else tensor._version


def is_inside_transform(tensor: torch.Tensor) -> bool:
    is_wrapped: Callable[[Any], bool] = _C._functorch.is_functorch_wrapped_tensor
    return is_wrapped(tensor)
