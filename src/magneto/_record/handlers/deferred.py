"""Output that nothing in the trace reads back, and so can wait until the graph has run."""

from __future__ import annotations

import logging
import sys
import warnings
from typing import Any

from magneto._interp.standins import call_from, place_of
from magneto._record import fields, pure, sequences, stops, tables
from magneto._record.handlers.formatting import printable
from magneto._record.recorder import Recorder
from magneto._record.registry import handles
from magneto._record.stops import Stop, Thrown, name_of
from magneto._record.values import NONE, Constant, Input, Keywords, Value, reals
from magneto._trace import checks, steps
from magneto._trace.origins import is_stream

# The guards would ask a logger before the segment's own stores to these.
_LOGGER_STATE = frozenset({"level", "disabled", "parent", "_disable"})
_WARN_PARAMETERS = ("category", "stacklevel", "source")


def defer(
    r: Recorder,
    function: Any,
    given: list[Value],
    copies: list[Value],
    kwargs: Keywords,
    depth: int,
) -> Value:
    """Calls it now, and again on replay with the copies, as if from the innermost frames."""
    located = [(place, f.function) for f in r.frames if (place := place_of(f.routine, f.pc))]
    callers = sequences.new_tuple(
        sequences.new_tuple((Constant(place), fields.of_function(r, function, "__globals__")))
        for place, function in (located[-depth:] if depth else ())
    )
    handled = r.handled_exception() or NONE
    keywords = tables.new_namespace(kwargs)
    try:
        with r.modes.as_the_program_has_them():
            call_from(callers.real, handled.real, function, reals(given), keywords.real)
    except Exception as error:
        raise Stop(stops.RAISES, name_of(function), Thrown(error)) from None
    r.effect(call_from, callers, handled, Constant(function), sequences.new_tuple(copies), keywords)
    return NONE


def _standard_output(r: Recorder) -> Value:
    return tables.find_name(r, tables.model(r, r.adopt(vars(sys))), "stdout") or NONE


@handles(print)
def _print(r: Recorder, /, *args: Value, **kwargs: Value) -> Value:
    file = kwargs.get("file", NONE)
    if r.is_object(file, None):
        file = _standard_output(r)
    if not is_stream(file.real) or type(file) not in (Constant, Input):
        raise Stop(stops.UNKNOWN_CALL, "the `write` method of this file")
    for name in kwargs.keys() - {"file"}:
        pure.literal(r, kwargs[name])
    copies = printable(r, args)
    r.guard(steps.CALL, is_stream, r.entry_operand(file))
    return defer(r, print, list(args), copies, kwargs, 0)


def _stack_level(r: Recorder, kwargs: Keywords) -> int:
    level = pure.literal(r, kwargs.get("stacklevel", Constant(1)))
    return max(level, 1) if type(level) is int else 1


def _logging_call(function: Any, receivers: int) -> Any:
    def handler(r: Recorder, /, *args: Value, **kwargs: Value) -> Value:
        if "stack_info" in kwargs or any(type(arg) is not Input for arg in args[:receivers]):
            raise Stop(stops.UNKNOWN_CALL, name_of(function))
        copies = [*args[:receivers], *printable(r, args[receivers:])]
        if "extra" in kwargs:
            kwargs["extra"] = pure.frozen(r, kwargs["extra"], lambda v: _plain(r, v))
        return defer(r, function, list(args), copies, kwargs, _stack_level(r, kwargs))

    return handler


def _plain(r: Recorder, value: Value) -> Value:
    if not pure.is_scalar(value.real):
        raise Stop(stops.UNSUPPORTED, "an object in a log record's `extra`")
    r.type_of(value)
    return value


for _name in ("debug", "info", "warning", "error", "exception", "critical", "log"):
    handles(getattr(logging, _name))(_logging_call(getattr(logging, _name), 0))
    for _cls in (logging.Logger, logging.LoggerAdapter):
        handles(getattr(_cls, _name))(_logging_call(getattr(_cls, _name), 1))


def _logger_query(function: Any) -> Any:
    def handler(r: Recorder, /, *args: Value) -> Value:
        for arg in args[function is not logging.getLogger :]:
            pure.literal(r, arg)
        is_stale = any(not _LOGGER_STATE.isdisjoint(table.written) for table in r.tables)
        if is_stale or any(type(arg) not in (Input, Constant) for arg in args):
            raise Stop(stops.UNKNOWN_CALL, name_of(function))
        try:
            real = function(*reals(args))
        except TypeError:
            raise Stop(stops.RAISES, name_of(function)) from None
        return r.read(real, steps.CALL, function, *map(r.entry_operand, args))

    return handler


for _query in (logging.getLogger, logging.Logger.isEnabledFor, logging.Logger.getEffectiveLevel):
    handles(_query)(_logger_query(_query))


@handles(warnings.warn)
def _warn(r: Recorder, message: Value, /, *args: Value, **kwargs: Value) -> Value:
    if len(args) > len(_WARN_PARAMETERS) or kwargs.keys() - _WARN_PARAMETERS[len(args) :]:
        raise Stop(stops.UNSUPPORTED, "this form of warnings.warn")
    kwargs.update(zip(_WARN_PARAMETERS, args, strict=False))
    category = r.type_of(message)
    if not issubclass(category, Warning):
        given = kwargs.get("category", NONE)
        category = r.pin(given) or UserWarning
        if type(message.real) is not str:
            raise Stop(stops.UNSUPPORTED, "a warning that is not a string")
    if not isinstance(category, type) or r.ask(checks.warning_may_raise, category):
        raise Stop(stops.RAISES, "warnings.warn, under an 'error' filter,")
    return defer(r, warnings.warn, [message], [message], kwargs, _stack_level(r, kwargs))
