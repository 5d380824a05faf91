"""For `with` blocks that change a value of the whole process, and their use as decorators."""

from __future__ import annotations

import functools
from collections.abc import Callable
from contextlib import AbstractContextManager
from types import FunctionType, MethodType
from typing import Any


class Replaced:
    """What one open block has to put back."""

    def __init__(self, value: Any) -> None:
        self.value = value


class OpenBlocks:
    """Those that change one value. In threads, generators and tasks they end in any order."""

    def __init__(self) -> None:
        self._open: list[Replaced] = []

    def begin(self, value_before: Any) -> Replaced:
        self._open.append(replaced := Replaced(value_before))
        return replaced

    def end(self, replaced: Replaced, value_now: Any) -> Any:
        """Gives the value from here on. A later block keeps its own, and inherits the duty."""
        index = self._open.index(replaced)
        del self._open[index]
        if index == len(self._open):
            return replaced.value
        self._open[index].value = replaced.value
        return value_now


def calling_within(block: AbstractContextManager[None], fn: Any, control: str) -> Any:
    if isinstance(fn, (staticmethod, classmethod)):
        return type(fn)(calling_within(block, fn.__func__, control))
    if isinstance(fn, type) or not callable(fn):
        given = "a class" if callable(fn) else f"an object of type {type(fn).__name__}"
        raise TypeError(
            f"magneto.{control}(...) decorates a function or method, not {given}. "
            "Decorate those, or use it in a `with` block."
        )

    def within(*args: Any, **kwargs: Any) -> Any:
        with block:
            return fn(*args, **kwargs)

    return named_after(fn, within)


def named_after(fn: Any, wrapper: Callable[..., Any]) -> Any:
    # The `__dict__` of any other object holds its state, which is not the wrapper's to copy.
    is_function = isinstance(fn, (FunctionType, MethodType))
    return functools.update_wrapper(wrapper, fn, updated=("__dict__",) if is_function else ())
