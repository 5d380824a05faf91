"""Reads `torch.export`'s declarations of dynamic sizes."""

from __future__ import annotations

from typing import Any

from torch.export import dynamic_shapes


def hint_of(given: Any) -> tuple[bool, int, int | None] | None:
    """For `Dim.DYNAMIC` and `Dim.AUTO`: whether it is the first, and its bounds."""
    if not isinstance(given, dynamic_shapes._DimHint):
        return None
    return given.type is dynamic_shapes._DimHintType.DYNAMIC, given.min or 0, given.max


def parts_of(dim: Any) -> tuple[str, int, int | None, int, int]:
    """The name and bounds of its root, and the scale and offset by which it follows from that."""
    root, function = getattr(dim, "root", dim), getattr(dim, "fn", int)
    high = root.max if type(root.max) is int else None
    return root.__name__, int(root.min), high, int(function(1) - function(0)), int(function(0))


def spec_in(collection: Any, value: Any) -> Any:
    return collection._shapes.get(id(value))
