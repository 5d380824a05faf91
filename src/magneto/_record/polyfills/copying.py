"""How `copy` takes objects apart."""

from __future__ import annotations

import copyreg
import types
from collections import OrderedDict, defaultdict, deque
from typing import Any

from magneto._bytecode.primitives import special_method
from magneto._record.polyfills.protocols import call_natively
from magneto._record.registry import methods, replaces
from magneto._trace.checks import slot_names

_MISSING = object()
_NEW = vars(copyreg)["__newobj__"]


@replaces(object.__reduce_ex__)
def _reduce(obj: Any, protocol: int, /) -> Any:
    cls: Any = type(obj)
    if type(protocol) is int and cls.__reduce__ is not object.__reduce__:
        return obj.__reduce__()
    if (
        type(protocol) is not int
        or protocol < 2
        or slot_names(cls) is None
        or hasattr(cls, "__getnewargs_ex__")
        or "__reduce__" in getattr(obj, "__dict__", ())
    ):
        return call_natively(object.__reduce_ex__, obj, protocol)
    get_arguments = special_method(obj, "__getnewargs__")
    arguments = () if get_arguments is None else get_arguments()
    if not isinstance(arguments, tuple):
        raise TypeError(f"__getnewargs__ should return a tuple, not '{type(arguments).__name__}'")
    state = obj.__getstate__()
    items = iter(obj) if issubclass(cls, list) else None
    entries = iter(obj.items()) if issubclass(cls, dict) else None
    return _NEW, (cls, *arguments), state, items, entries


@replaces(object.__getstate__)
def _state(obj: Any, /) -> Any:
    cls = type(obj)
    names = () if cls in (set, frozenset, deque, OrderedDict) else slot_names(cls)
    if names is None:
        return call_natively(object.__getstate__, obj)
    attributes = obj.__dict__ if cls.__dictoffset__ else None
    slots = {}
    for name in names:
        if (value := getattr(obj, name, _MISSING)) is not _MISSING:
            slots[name] = value
    return (attributes or None, slots) if slots else attributes or None


@replaces(*methods("__getnewargs__", tuple))
def _tuple_arguments(items: tuple[Any, ...], /) -> tuple[Any, ...]:
    return (tuple.__getitem__(items, slice(None)),)


@replaces(*methods("__reduce__", set, frozenset))
def _reduce_set(members: Any, /) -> Any:
    return type(members), (list(members),), members.__getstate__()


@replaces(deque.__reduce__)
def _reduce_deque(queue: Any, /) -> Any:
    arguments = () if queue.maxlen is None else ((), queue.maxlen)
    return type(queue), arguments, queue.__getstate__(), iter(queue)


@replaces(OrderedDict.__reduce__)
def _reduce_ordered(mapping: Any, /) -> Any:
    return type(mapping), (), mapping.__getstate__(), None, iter(mapping.items())


@replaces(defaultdict.__reduce__)
def _reduce_default(mapping: Any, /) -> Any:
    arguments = () if mapping.default_factory is None else (mapping.default_factory,)
    return type(mapping), arguments, None, None, iter(mapping.items())


@replaces(*methods("__reduce__", types.SimpleNamespace))
def _reduce_namespace(namespace: Any, /) -> Any:
    return type(namespace), (), namespace.__dict__
