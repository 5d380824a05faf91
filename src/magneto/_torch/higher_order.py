"""Torch's operators that take graphs as arguments."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from typing import Any

import torch

PACKAGE = "torch._higher_order_ops."


def is_operator(obj: Any) -> bool:
    return issubclass(type(obj), torch._ops.HigherOrderOperator)


def holders(operator: Any) -> Iterator[tuple[str, str]]:
    """A module and a name in it. `torch.ops` has the operator only once that is imported."""
    module = type(operator).__module__
    if module.startswith(PACKAGE):
        names = vars(sys.modules[module]).copy()
        yield from ((module, name) for name, value in names.items() if value is operator)
