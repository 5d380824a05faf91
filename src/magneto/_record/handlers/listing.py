"""`dir()`, and the `__dir__` methods that are written in C."""

from __future__ import annotations

import types
from typing import Any

from magneto._bytecode.primitives import special_method
from magneto._record import pure, stops
from magneto._record.polyfills.protocols import call_natively
from magneto._record.recorder import Recorder
from magneto._record.registry import handles, replaces
from magneto._record.stops import Stop
from magneto._record.values import Value
from magneto._trace import checks


def sorted_names(obj: Any) -> list[Any]:
    return sorted(special_method(obj, "__dir__")())


@handles(type.__dir__)
def _class_names(r: Recorder, cls: Value, /) -> Value:
    """The guards ask the class, so neither this segment nor a metaclass may have a say."""
    metaclass = type(r.pin(cls))
    hooks = ("__getattribute__", "__bases__")
    is_hooked = any(checks.inherited(metaclass, name) is not vars(type)[name] for name in hooks)
    if r.class_writes or is_hooked:
        raise Stop(stops.UNKNOWN_CALL, "dir")
    names = type.__dir__(cls.real)
    r.guard_answer(list(names), type.__dir__, r.constant_operand(cls.real))
    return pure.fresh(r, names, dir)


@replaces(object.__dir__)
def _instance_names(obj: Any, /) -> Any:
    own = getattr(obj, "__dict__", {})
    if type(own) is not dict or obj.__class__ is not type(obj):
        return call_natively(object.__dir__, obj)
    return [*own, *[name for name in type.__dir__(type(obj)) if name not in own]]


@replaces(types.ModuleType.__dir__)
def _module_names(module: Any, /) -> Any:
    own = module.__dict__
    return own["__dir__"]() if "__dir__" in own else list(own)
