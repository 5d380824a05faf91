"""The table of callables whose reads and writes are known. Any other C callable is a stop.

A handler takes the recorder and then the call's arguments, as values. It gives the result, or a
frame to run for it. It raises Raised for the program's own exception. It raises Stop only before
it has changed anything, since the whole operation is then done natively. Arguments that do not fit
its signature are a stop too, so the real callable gets to complain about them.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

from magneto._record.values import Constant, Handler

HandlerT = TypeVar("HandlerT", bound=Handler)
Polyfill = TypeVar("Polyfill", bound=Callable[..., Any])

HANDLERS: dict[int, Handler] = {}  # by the id of the callable
CALLABLE_TYPES: dict[type, Handler] = {}  # called as handler(recorder, callee, args, kwargs)
GETTERS: dict[int, Handler] = {}  # by the id of a C descriptor; called with the object
SETTERS: dict[int, Handler] = {}  # the same, with the object and the value
_registered: list[Any] = []  # so that no id is ever reused


def _into(table: dict[int, Handler], targets: tuple[Any, ...]) -> Callable[[HandlerT], HandlerT]:
    def register(handler: HandlerT) -> HandlerT:
        _registered.extend(targets)
        table.update(dict.fromkeys(map(id, targets), handler))
        return handler

    return register


def handles(*callables: Any) -> Callable[[HandlerT], HandlerT]:
    return _into(HANDLERS, callables)


def gets(*descriptors: Any) -> Callable[[HandlerT], HandlerT]:
    return _into(GETTERS, descriptors)


def sets(*descriptors: Any) -> Callable[[HandlerT], HandlerT]:
    return _into(SETTERS, descriptors)


def calls_instances_of(*classes: type) -> Callable[[HandlerT], HandlerT]:
    def register(handler: HandlerT) -> HandlerT:
        CALLABLE_TYPES.update(dict.fromkeys(classes, handler))
        return handler

    return register


def methods(names: str, *classes: type) -> list[Any]:
    """The C methods of these names that each class defines itself."""
    return [vars(cls)[name] for cls in classes for name in names.split() if name in vars(cls)]


def replaces(*callables: Any) -> Callable[[Polyfill], Polyfill]:
    """Marks plain Python that is traced in place of these callables."""

    def register(polyfill: Polyfill) -> Polyfill:
        stand_in = Constant(polyfill)
        handles(*callables)(lambda r, /, *args, **kwargs: r.enter(stand_in, list(args), kwargs))
        return polyfill

    return register
