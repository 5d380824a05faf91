"""The marks on callables, and the wrappers that the recorder knows by their code."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

SKIPPED, CONSTANT, ALLOWED, DISALLOWED = "skipped", "constant", "allowed", "disallowed"
SUBSTITUTED, FOLDED = "substituted", "substituted, or folded for constants"
CONTROL = "control"

Target = TypeVar("Target", bound=Callable[..., Any])

# A module's mark is `(recursive, reason)` in its `__dict__`, and so is copied and saved with it.
DISABLED_MODULE = "_magneto_disabled"


class Mark(NamedTuple):
    kind: str
    substitute: Any
    holder: Any  # takes the entry out when the callable dies, or else keeps it alive


# By the id of the callable. Guards watch this dict, so that they need not look into it.
table: dict[int, Mark] = {}


def mark(target: Any, kind: str, substitute: Any = None) -> None:
    key, forget = id(target), table.pop
    if (known := table.get(key)) and known[:2] == (kind, substitute):
        return
    try:
        holder = weakref.ref(target, lambda _: forget(key, None))
    except TypeError:
        holder = target
    table[key] = Mark(kind, substitute, holder)


def control(function: Target) -> Target:
    """For a function that works on Magneto's own state. A call is one break, and is not traced."""
    mark(function, CONTROL)
    return function


def disabling(function: Any, reason: str | None) -> Callable[..., Any]:
    def disabled(*args: Any, **kwargs: Any) -> Any:
        _ = reason  # for the recorder to find
        return function(*args, **kwargs)

    return disabled


def skipping(function: Any) -> Callable[..., Any]:
    def skipped(*args: Any, **kwargs: Any) -> Any:
        return function(*args, **kwargs)

    return skipped


DISABLED_CODE, SKIPPED_CODE = disabling(None, None).__code__, skipping(None).__code__


def call_skipped(function: Any, /, *args: Any, **kwargs: Any) -> Any:
    """The tensor operations of the function above this frame stay out of graphs."""
    return function(*args, **kwargs)


def switch_block(switch: Callable[[], None], reason: str | None) -> None:
    """Enters or leaves a `with magneto.disable()` block, which traced code does natively."""
    switch()
