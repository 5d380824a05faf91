"""Reads `torch.export`'s declarations of dynamic sizes."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Iterator
from typing import Any

import torch
from torch.export import dynamic_shapes
from torch.fx.experimental import symbolic_shapes
from torch.utils._sympy.value_ranges import ValueRangeError

from magneto._errors import ExportError

# Each with its answer for a condition that it cannot decide.
UNLESS_BY_VALUES = {symbolic_shapes.guard_or_false: False, symbolic_shapes.guard_or_true: True}
IF_PROVED = symbolic_shapes.statically_known_true, symbolic_shapes.statically_known_false
RANGE_CONSTRAINTS = (
    torch.sym_constrain_range,
    torch.ops.aten.sym_constrain_range,
    torch.ops.aten.sym_constrain_range.default,
    symbolic_shapes.constrain_range,
)
SIZE_CONSTRAINTS = (
    torch.sym_constrain_range_for_size,
    torch.ops.aten.sym_constrain_range_for_size,
    torch.ops.aten.sym_constrain_range_for_size.default,
)
check: Any = torch._check


def hint_of(given: Any) -> tuple[bool, int | None, int | None] | None:
    """For `Dim.DYNAMIC` and `Dim.AUTO`: whether it is the first, and its bounds."""
    if not isinstance(given, dynamic_shapes._DimHint):
        return None
    return given.type is dynamic_shapes._DimHintType.DYNAMIC, given.min, given.max


def parts_of(dim: Any) -> tuple[str, int, int | None, int, int]:
    """The name and bounds of its root, and the scale and offset by which it follows from that."""
    root, function = getattr(dim, "root", dim), getattr(dim, "fn", int)
    high = root.max if type(root.max) is int else None
    return root.__name__, int(root.min), high, int(function(1) - function(0)), int(function(0))


def spec_in(collection: Any, value: Any) -> Any:
    return collection._shapes.get(id(value))


def examples_in(spec: Any) -> list[Any] | None:
    return list(spec._examples) if isinstance(spec, dynamic_shapes.AdditionalInputs) else None


def any_int(low: int) -> Any:
    """`Dim.AUTO`, which takes no bound below 0 when it is called."""
    automatic = dynamic_shapes.Dim.AUTO
    return automatic if low >= 0 else dataclasses.replace(automatic, min=low)


@contextlib.contextmanager
def explaining_empty_ranges() -> Iterator[None]:
    """After it has traced, torch cuts the range of each dynamic int off at 0."""
    try:
        yield
    except ValueRangeError as error:
        raise ExportError(
            "Cannot export: the code needs a dynamic int to be negative, and torch's format has "
            "no such range. Give None for it in dynamic_shapes, or pass it as a tensor."
        ) from error


def keep_negative_ranges(program: Any) -> None:
    """Or the program could not be loaded, as its own example would be out of range."""
    for node in program.graph.find_nodes(op="placeholder"):
        if isinstance(value := node.meta.get("val"), torch.SymInt):
            formula, env = value.node.expr, value.node.shape_env
            if (
                formula in program.range_constraints
                and (known := env.bound_sympy(formula)).lower < 0
            ):
                program.range_constraints[formula] = known
