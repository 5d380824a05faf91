"""Marks that say which sizes vary and which functions repeat: Magneto's own, and torch's."""

from __future__ import annotations

from typing import Any, NamedTuple

# Marks are plain data in a tensor's `__dict__`, so that a marked tensor can still be saved.
DIMS = "_magneto_dims"
STATIC_ADDRESS = "_magneto_static_address"
STATIC, MAYBE_DYNAMIC, DYNAMIC = "static", "maybe dynamic", "dynamic"
_REGION_MODULE = "torch._higher_order_ops.invoke_subgraph"


class Mark(NamedTuple):
    kind: str
    min: int | None = None
    max: int | None = None
    specialize_on: tuple[Any, ...] = ()  # sizes, and predicates of a size

    def admits(self, size: int) -> bool:
        return (self.min is None or self.min <= size) and (self.max is None or size <= self.max)


def marks_of(tensor: Any) -> dict[int, Mark]:
    found, ndim = tensor.__dict__, tensor.ndim
    if not found:
        return {}
    marks = {dim: Mark(MAYBE_DYNAMIC) for dim in found.get("_dynamo_weak_dynamic_indices", ())}
    marks |= {dim: Mark(MAYBE_DYNAMIC) for dim in found.get("_dynamo_unbacked_indices", ())}
    marks |= {dim: Mark(STATIC) for dim in found.get("_dynamo_static_indices", ())}
    bounds = {span.dim: (span.min, span.max) for span in found.get("_dynamo_dynamic_range", ())}
    for dim in found.get("_dynamo_dynamic_indices", ()):
        low, high = bounds.get(dim, (None, None))
        marks[dim] = Mark(DYNAMIC, low, high, tuple(found.get("_specialize_on", {}).get(dim, ())))
    marks |= {dim: Mark(*mark) for dim, mark in found.get(DIMS, {}).items()}
    return {dim % ndim: mark for dim, mark in marks.items() if -ndim <= dim < ndim}


def is_within_marks(tensor: Any) -> bool:
    return all(mark.admits(tensor.size(dim)) for dim, mark in marks_of(tensor).items())


def has_static_address(tensor: Any) -> bool:
    return STATIC_ADDRESS in tensor.__dict__ or "_dynamo_static_input_type" in tensor.__dict__


def is_region_mark(function: Any) -> bool:
    """Whether it makes the wrapper of `torch.compiler.nested_compile_region`, or is that."""
    name: str = function.__code__.co_qualname
    return name.startswith("mark_compile_region") and _is_about_regions(function)


def is_region_call(function: Any) -> bool:
    """Whether it is what that wrapper hands the marked function and its arguments to."""
    name: str = function.__code__.co_qualname
    return name == "invoke_subgraph_placeholder" and _is_about_regions(function)


def _is_about_regions(function: Any) -> bool:
    return bool(function.__globals__.get("__name__") == _REGION_MODULE)
