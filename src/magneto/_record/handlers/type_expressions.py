"""Type expressions such as `Optional[list[int]]`, which are folded to constants."""

from __future__ import annotations

import types
from typing import Any

from magneto._record import pure, sequences, stops
from magneto._record.facts import is_immutable_class
from magneto._record.recorder import Recorder
from magneto._record.registry import handles
from magneto._record.stops import Stop
from magneto._record.values import Constant, Value, reals
from magneto._trace.checks import inherited, namespace_of

_TYPING_MODULES = ("typing", "typing_extensions", "collections.abc")


def _is_alias(kind: type) -> bool:
    if kind is types.UnionType or issubclass(kind, types.GenericAlias):
        return True
    return namespace_of(kind).get("__module__") in _TYPING_MODULES[:2] or (
        is_immutable_class(kind) and kind.__module__ == "typing"
    )


def is_generic(r: Recorder, container: Value) -> bool:
    """Whether subscripting it runs only the code of `typing`."""
    kind = r.type_of(container)
    if not issubclass(kind, type):
        return kind not in (list, tuple, dict) and _is_alias(kind)
    if container.real is type or r.lookup(kind, "__getitem__"):
        return container.real is type
    method = r.lookup(container.real, "__class_getitem__")
    if method is None or type(method.real) is not classmethod:
        return False
    return getattr(method.real.__func__, "__module__", None) in _TYPING_MODULES and bool(
        r.pin(method)
    )


def is_union(r: Recorder, left: Value, right: Value) -> bool:
    """Whether `left | right` joins two types. The types of both are guarded."""

    def is_type(kind: type) -> bool:
        if issubclass(kind, type):
            return inherited(kind, "__or__") is vars(type)["__or__"]
        return kind is type(None) or _is_alias(kind)

    return is_type(type(left.real)) and is_type(type(right.real))


def fold(r: Recorder, function: Any, *operands: Value) -> Value:
    for operand in operands:
        _pin(r, operand)
    try:
        return Constant(function(*reals(operands)))
    except (TypeError, SyntaxError):
        raise Stop(stops.RAISES, "a type expression") from None


def _pin(r: Recorder, part: Value) -> None:
    kind = r.type_of(part)
    if kind is tuple or kind is list:
        for item in sequences.values(r, part):
            _pin(r, item)
    elif issubclass(kind, type) or _is_alias(kind) or pure.is_scalar(part.real):
        r.pin(part)
    else:
        raise Stop(stops.UNSUPPORTED, f"a {kind.__name__} in a type expression")


def subscript_natively(r: Recorder, method: Any, cls: Value, parameters: Value) -> Value:
    """A call of a C `__class_getitem__`."""
    return fold(r, lambda cls, key: method.__get__(None, cls)(key), cls, parameters)


@handles(types.GenericAlias)
def _generic_alias(r: Recorder, cls: Value, parameters: Value, /) -> Value:
    return fold(r, types.GenericAlias, cls, parameters)
