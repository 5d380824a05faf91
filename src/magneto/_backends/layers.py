"""Our wrappers around compiled code, noted as data so that another process can add them again."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple

from magneto._backends.adapters import Compiled, adapted


class Layer(NamedTuple):
    wrap: Callable[..., Compiled]  # takes the compiled code, then the arguments
    arguments: tuple[Any, ...]  # they pickle, and hold no tensors


_noted: ContextVar[list[Layer] | None] = ContextVar("noted_layers", default=None)


@contextmanager
def noting_layers(layers: list[Layer]) -> Iterator[None]:
    token = _noted.set(layers)
    try:
        yield
    finally:
        _noted.reset(token)


def add_layer(wrap: Callable[..., Compiled], compiled: Compiled, *arguments: Any) -> Compiled:
    if (layers := _noted.get()) is not None:
        layers.append(Layer(wrap, arguments))
    return wrap(compiled, *arguments)


def with_layers(compiled: Compiled, layers: Sequence[Layer]) -> Compiled:
    for wrap, arguments in layers:
        compiled = wrap(compiled, *arguments)
    return compiled


def passing_strides(compiled: Compiled, free_strides: list[tuple[int, int]]) -> Compiled:
    """Appends the stride of each (input, dimension) to the arguments."""

    def with_strides(*args: Any) -> Sequence[Any]:
        return *args, *[args[index].stride(dim) for index, dim in free_strides]

    return adapted(compiled, with_strides)
