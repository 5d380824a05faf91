"""Marking a function whose calls repeat, so that Inductor compiles it once for all of them."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar, overload

from magneto._intrinsics import call_region

P = ParamSpec("P")
R = TypeVar("R")


@overload
def nested_compile_region(fn: Callable[P, R]) -> Callable[P, R]: ...
@overload
def nested_compile_region(fn: None = None) -> Callable[[Callable[P, R]], Callable[P, R]]: ...
def nested_compile_region(fn: Callable[..., Any] | None = None) -> Callable[..., Any]:
    """Has Inductor compile `fn` once for all the calls in a graph that do the same work.

    It changes no result, and outside compiled code the call is a plain one.
    """
    if fn is None:
        return nested_compile_region
    if isinstance(fn, type) or not callable(fn):
        raise TypeError(
            f"nested_compile_region marks a function, such as a module's forward, not {fn!r}"
        )

    # A module's `__dict__` holds its state, which is not the wrapper's to copy.
    @functools.wraps(fn, updated=())
    def marked(*args: Any, **kwargs: Any) -> Any:
        return call_region(fn, *args, **kwargs)

    return marked
