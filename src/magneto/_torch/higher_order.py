"""Torch's operators that take graphs as arguments."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from typing import Any

import torch
from torch._higher_order_ops.cond import cond_op as cond
from torch._higher_order_ops.while_loop import while_loop_op as while_loop
from torch.utils._pytree import tree_flatten, tree_unflatten

__all__ = ["cond", "tree_flatten", "tree_unflatten", "while_loop"]

PACKAGE = "torch._higher_order_ops."


def is_operator(obj: Any) -> bool:
    return issubclass(type(obj), torch._ops.HigherOrderOperator)


def holders(operator: Any) -> Iterator[tuple[str, str]]:
    """A module and a name in it. `torch.ops` has the operator only once that is imported."""
    module = type(operator).__module__
    if module.startswith(PACKAGE):
        names = vars(sys.modules[module]).copy()
        yield from ((module, name) for name, value in names.items() if value is operator)


def only_sets_device(modes: list[Any]) -> bool:
    """Whether these `__torch_function__` modes do no more than choose the default device."""
    from torch.utils._device import DeviceContext

    return all(type(mode) is DeviceContext for mode in modes)
