"""Has torch trace a `cond` for an export."""

from __future__ import annotations

from typing import Any

from torch import _C

from magneto._torch import higher_order


def trace(*args: Any) -> Any:
    """Autograd would trace the arms once more at each level, and so double the time with each."""
    with _C._AutoDispatchBelowAutograd():
        return higher_order.cond(*args)
