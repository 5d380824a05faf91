"""Exceptions as tracked values."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING

from magneto._interp import standins
from magneto._interp.frames import Frame
from magneto._record import fields, sequences
from magneto._record.values import NONE, Constant, Made, Value, reals
from magneto._trace import steps

if TYPE_CHECKING:
    from magneto._record.recorder import Recorder


def wrap(error: BaseException, known: Sequence[Value]) -> Made:
    """A builtin error, which holds constants and `known` values."""

    def value_of(real: object) -> Value:
        return next((value for value in known if value.real is real), None) or Constant(real)

    error.__traceback__ = error.__context__ = None
    error.__suppress_context__ = False
    args = list(map(value_of, error.args))
    made = fields.given(Made(error, type(error), *args), args=sequences.new_tuple(args))
    assert made.fields is not None
    made.written = {}
    for owner, name in ((AttributeError, "obj"), (AttributeError, "name"), (NameError, "name")):
        if isinstance(error, owner):
            made.fields[name], made.written[name] = value_of(getattr(error, name)), owner
    return made


def stop_iteration(r: Recorder, result: Value) -> Value:
    args = () if r.is_object(result, None) else (result,)
    made = Made(StopIteration(*reals(args)), StopIteration, *args)
    return fields.given(made, args=sequences.new_tuple(args), value=result)


def leaving_generator(r: Recorder, exception: Value) -> Value:
    if not issubclass(r.type_of(exception), StopIteration):
        return exception
    error = wrap(RuntimeError("generator raised StopIteration"), ())
    for name in ("__cause__", "__context__"):
        fields.write(r, error, BaseException, name, exception)
    return error


def set_outer_context(r: Recorder, exception: Value) -> None:
    """For an exception that is raised while no interpreted frame handles one."""
    context = handled_by_caller(r)
    if isinstance(exception, Made) and "__context__" not in (exception.written or ()):
        fields.write(r, exception, BaseException, "__context__", context)  # None or not
    elif not r.is_object(context, None):
        set_context(r, exception, context)


def set_context(r: Recorder, exception: Value, context: Value) -> None:
    if r.is_same(exception, context):
        return
    link, seen = context, set()
    while id(link.real) not in seen:
        seen.add(id(link.real))
        following = fields.read(r, link, BaseException, "__context__")
        if following is None or r.is_object(following, None):
            break
        if r.is_same(following, exception):  # chaining would make a cycle
            fields.write(r, link, BaseException, "__context__", NONE)
            break
        link = following
    fields.write(r, exception, BaseException, "__context__", context)


def add_traceback(r: Recorder, exception: Value, frame: Frame[Value]) -> None:
    if place := standins.exact_place_of(frame.routine, frame.pc):
        inner = fields.read(r, exception, BaseException, "__traceback__") or NONE
        namespace = fields.of_function(r, frame.function, "__globals__")
        real = standins.add_frame(inner.real, place, namespace.real)
        entry = Made(real, standins.add_frame, inner, Constant(place), namespace)
        fields.write(r, exception, BaseException, "__traceback__", entry)


def handled_by_caller(r: Recorder) -> Value:
    """The exception, or None, that was being handled when the compiled call began."""
    if sys.exception not in r.memo:
        r.memo[sys.exception] = r.read(sys.exception(), steps.CALL, sys.exception, required=False)
    return r.memo[sys.exception]  # type: ignore[no-any-return]
