"""What generated code calls to work with arrays."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from magneto._trace.source import GraphFailed

Array = np.ndarray[Any, Any]


def form_of(result: Any) -> Any:
    """All that a trace may assume about a result: everything but its values."""
    kind = type(result)
    if kind is np.ndarray:
        return result.dtype, result.shape, result.strides, result.flags.writeable
    if kind is tuple or kind is list:
        return kind, [form_of(item) for item in result]
    if kind is torch.Tensor:
        return kind, result.dtype, result.shape, result.stride()
    return kind


def strictly(function: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Raises where NumPy would warn, as that has to happen at the program's own line."""
    with np.errstate(divide="raise", over="raise", invalid="raise"):
        return function(*args, **kwargs)


def with_guards(form: Any, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Any surprise is a miss."""
    try:
        result = strictly(function, *args, **kwargs)
    except Exception as error:
        raise LookupError("it raises for these values") from error
    if form_of(result) != form:
        raise LookupError("the result has another form for these values")
    return result


def after_draws(
    undo: Sequence[Sequence[Any]], form: Any, function: Any, /, *args: Any, **kwargs: Any
) -> Any:
    """It is too late for a miss, so a surprise takes the draws back and the code runs natively."""
    try:
        return with_guards(form, function, *args, **kwargs)
    except LookupError:
        for action, *operands in undo:
            action(*operands)
        raise GraphFailed from None


class Table:
    """An array that follows from constants. Each replay gets a copy."""

    __name__ = "table"

    def __init__(self, array: Array) -> None:
        self._array = array.copy(order="K")

    def __call__(self) -> Array:
        return self._array.copy(order="K")

    def __reduce__(self) -> tuple[Any, ...]:
        return Table, (self._array,)


def memory_of(data: Array | torch.Tensor) -> tuple[int, int]:
    """The range of addresses that it lies in."""
    if isinstance(data, torch.Tensor):
        storage = data.untyped_storage()
        return storage.data_ptr(), storage.data_ptr() + storage.nbytes()
    start = end = data.__array_interface__["data"][0]
    if data.size == 0:
        return start, end
    for size, stride in zip(data.shape, data.strides, strict=True):
        start, end = start + min(0, (size - 1) * stride), end + max(0, (size - 1) * stride)
    return start, end + data.itemsize


def are_apart(array: Array, /, *others: Array | torch.Tensor) -> bool:
    start, end = memory_of(array)
    return not any(max(start, low) < min(end, high) for low, high in map(memory_of, others))


def scalar_of(tensor: torch.Tensor) -> Any:
    return tensor.numpy()[()]


def state_of(generator: Any) -> Any:
    if type(generator) is np.random.RandomState:
        return generator.get_state(legacy=False)
    return generator.bit_generator.state


def set_state(generator: Any, state: Any) -> None:
    if type(generator) is np.random.RandomState:
        generator.set_state(state)
    else:
        generator.bit_generator.state = state
