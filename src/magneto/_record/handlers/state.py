"""State that the standard library keeps in C: context variables, weak references, modules."""

from __future__ import annotations

import contextvars
import importlib
import importlib.util
import sys
import threading
import weakref
from typing import Any

from magneto import _intrinsics
from magneto._interp.standins import is_hidden
from magneto._record import pure, settling, skipping, stops
from magneto._record.handlers.primitives import loaded_module
from magneto._record.recorder import Recorder
from magneto._record.registry import handles, methods
from magneto._record.stops import Stop
from magneto._record.values import NONE, TRUE, Constant, Input, Made, Produced, Value, boolean
from magneto._trace import steps
from magneto._trace.checks import ABSENT


@handles(_intrinsics.is_compiling)
def _is_compiling(r: Recorder, /) -> Value:
    is_wrapper = is_hidden(r.frames[-1].routine.code)  # of something compiled, which is inlined
    return boolean(is_wrapper or not skipping.running(r))


@handles(_intrinsics.graph_break)
def _graph_break(r: Recorder, /) -> Value:
    raise Stop(stops.REQUESTED, "magneto.graph_break()")


def _outside(r: Recorder, obj: Value) -> Input:
    owner = r.own(obj)
    if type(owner) is not Input:
        raise Stop(stops.UNSUPPORTED, f"a new {type(obj.real).__name__}")
    return owner


class _Token(Made):
    """The result of an effect. `args` holds the variable and, if it was known, its old value."""


@handles(contextvars.ContextVar.get)
def _get(r: Recorder, variable: Value, default: Value | None = None, /) -> Value:
    variable = _outside(r, variable)
    r.tell_apart(variable)
    if variable.content is not None:
        return variable.content  # type: ignore[no-any-return]
    found = r.read(variable.real.get(ABSENT), steps.CALL, _GET, variable.step, ABSENT)
    if not r.is_object(found, ABSENT):
        return found
    if default is not None:
        return default
    try:
        return r.read(variable.real.get(), steps.CALL, _GET, variable.step)
    except LookupError:
        raise Stop(stops.RAISES, "ContextVar.get") from None


_GET = contextvars.ContextVar.get


@handles(contextvars.ContextVar.set)
def _set(r: Recorder, variable: Value, value: Value, /) -> Value:
    variable = _outside(r, variable)
    r.tell_apart(variable)
    token = _Token(None, None, variable, variable.content)
    r.effect(contextvars.ContextVar.set, variable, value, result=token)
    variable.content, token.real = value, variable.real.set(value.real)
    return token


@handles(contextvars.ContextVar.reset)
def _reset(r: Recorder, variable: Value, token: Value, /) -> Value:
    variable = _outside(r, variable)
    if type(token) is not _Token or token.args[0] is not variable or token.content:
        raise Stop(stops.UNSUPPORTED, "resetting a ContextVar with a token from outside")
    r.effect(contextvars.ContextVar.reset, variable, token)
    variable.content, token.content = token.args[1], True
    variable.real.reset(token.real)
    return NONE


@handles(weakref.ref.__call__)
def _dereference(r: Recorder, ref: Value, /) -> Value:
    step = _outside(r, ref).step
    return r.read(weakref.ref.__call__(ref.real), steps.CALL, weakref.ref.__call__, step)


@handles(weakref.ref)
def _reference(r: Recorder, target: Value, callback: Value = NONE, /) -> Value:
    r.type_of(target)
    if not r.is_object(callback, None) or not type(target.real).__weakrefoffset__:
        raise Stop(stops.UNSUPPORTED, "this weak reference")
    if type(target) not in (Input, Constant):
        if not isinstance(target, Produced):
            raise Stop(stops.UNSUPPORTED, "a weak reference to a new object")
        return Made(weakref.ref(target.real), weakref.ref, target)  # to follow it is a stop
    return r.read(weakref.ref(target.real), steps.CALL, weakref.ref, r.entry_operand(target))


@handles(*methods("__eq__", weakref.ref))
def _references_equal(r: Recorder, left: Value, right: Value, /) -> Value:
    if not r.is_same(left, right):
        raise Stop(stops.UNSUPPORTED, "comparing weak references")
    return TRUE


@handles(importlib.import_module)
def _import_module(r: Recorder, name: Value, /, package: Value = NONE) -> Value:
    try:
        target = importlib.util.resolve_name(pure.literal(r, name), pure.literal(r, package))
    except (ImportError, AttributeError):
        raise Stop(stops.RAISES, "import_module") from None
    if target not in sys.modules:
        settling.run_now(r, importlib.import_module, [name, package], {})
    return loaded_module(r, target)


def _query(function: Any) -> Any:
    return lambda r, /: r.read(function(), steps.CALL, function)


for _function in (sys.getrecursionlimit, threading.get_ident):
    handles(_function)(_query(_function))
