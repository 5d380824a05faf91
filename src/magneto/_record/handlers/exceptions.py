"""Making exceptions, and asking which one is being handled."""

from __future__ import annotations

import sys
from typing import Any

from magneto._bytecode import primitives
from magneto._record import errors, fields, pure, sequences, stops
from magneto._record.polyfills import protocols
from magneto._record.recorder import Recorder
from magneto._record.registry import handles
from magneto._record.stops import Stop
from magneto._record.values import NONE, Constant, Made, Result, Value, named_reals, reals

# These take their arguments apart, or turn into a subclass.
_PARSING = (OSError, SyntaxError, UnicodeError)


def allocate(r: Recorder, base: Any, args: list[Value], kwargs: dict[str, Value]) -> Value:
    cls, *given = args
    if not issubclass(r.type_of(cls), type) or r.lookup(cls.real, "__del__") is not None:
        raise Stop(stops.UNSUPPORTED, "making this exception")
    known = {"args": sequences.new_tuple(given)}
    if issubclass(base, _PARSING):
        pure.literal(r, known["args"])
    if issubclass(base, BaseExceptionGroup):
        if len(given) != 2 or r.type_of(given[1]) not in (list, tuple):
            raise Stop(stops.UNSUPPORTED, "making this exception group")
        members = sequences.values(r, given[1])
        for value in (given[0], *members):
            r.type_of(value)
        known |= {"message": given[0], "exceptions": sequences.new_tuple(members)}
    try:
        real = base.__new__(*reals(args))
    except (TypeError, ValueError) as error:
        raise r.raises(error) from None
    if real.args != () and len(real.args) != len(given):
        known["args"] = Constant(real.args)
    return fields.given(Made(real, base.__new__, *args), **known)


def initialise(r: Recorder, method: Any, args: list[Value], kwargs: dict[str, Value]) -> Value:
    exception, *given = args
    if type(exception) is not Made or exception.fields is None:
        raise Stop(stops.UNSUPPORTED, "initialising an exception again")
    owner, arguments = method.__objclass__, sequences.new_tuple(given)
    if issubclass(owner, _PARSING):
        pure.literal(r, arguments)
    try:
        method(*reals(args), **named_reals(kwargs))
    except TypeError as error:
        raise r.raises(error) from None
    if len(exception.real.args) != len(given):
        arguments = Constant(exception.real.args)
    exception.fields |= {**kwargs, "args": arguments}
    first = given[0] if given else NONE
    if issubclass(owner, StopIteration):
        exception.fields["value"] = first
    elif issubclass(owner, SystemExit):
        exception.fields["code"] = arguments if len(given) > 1 else first
    elif issubclass(owner, ImportError) and len(given) == 1:
        exception.fields["msg"] = first
    exception.later += ((method, tuple(given), kwargs),)
    return NONE


@handles(BaseException.with_traceback)
def _with_traceback(r: Recorder, exception: Value, traceback: Value, /) -> Value:
    r.type_of(traceback)
    fields.write(r, exception, BaseException, "__traceback__", traceback)
    return exception


@handles(sys.exception)
def _exception(r: Recorder, /) -> Value:
    return r.handled_exception() or errors.handled_by_caller(r)


@handles(sys.exc_info)
def _exc_info(r: Recorder, /) -> Result:
    return r.run(protocols.exception_info, _exception(r))


@handles(primitives.report_unraisable)
def _report_unraisable(r: Recorder, error: Value, /) -> Value:
    raise Stop(stops.RAISES, "closing a dropped generator")
