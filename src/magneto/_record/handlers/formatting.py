"""Turning objects into text: `str`, `repr`, `format`, `%` and `join`."""

from __future__ import annotations

import itertools
from typing import Any

import torch

from magneto._record import pure, sequences, stops
from magneto._record.handlers.iteration import listed
from magneto._record.polyfills import protocols, text
from magneto._record.recorder import Recorder
from magneto._record.registry import handles, methods
from magneto._record.stops import Stop, name_of
from magneto._record.tensors import scalars
from magneto._record.values import Constant, Late, Result, Value, named_reals, reals

_BY_PARTS: dict[Any, Any] = {str.format: text.format_by_fields, str.__mod__: text.format_by_percent}


def _with_tensors_as_they_are(r: Recorder, value: Value) -> Value:
    """A copy of nested containers that can be formatted after the graph has run."""

    def leaf(part: Value) -> Value:
        if scalars.is_plain_tensor(r, part):
            return scalars.for_printing(r, part)
        if not pure.is_plain(part.real):
            raise Stop(stops.UNSUPPORTED, f"formatting a {type(part.real).__name__}")
        r.type_of(part)
        return part

    return pure.frozen(r, value, leaf)


def holds_only_data(real: Any, depth: int = 6) -> bool:
    """Plain data and plain tensors, in builtin containers."""
    if pure.is_plain(real) or type(real) in (torch.Tensor, torch.nn.Parameter):
        return True
    if type(real) not in (tuple, list, dict) or depth == 0:
        return False
    parts = itertools.chain(real, real.values()) if type(real) is dict else real
    return all(holds_only_data(part, depth - 1) for part in parts)


def printable(r: Recorder, values: Any) -> list[Value]:
    for value in values:
        if not holds_only_data(value.real):
            raise Stop(stops.UNPRINTABLE, type(value.real).__name__)
    return [_with_tensors_as_they_are(r, value) for value in values]


def _format(r: Recorder, function: Any, *args: Value, **kwargs: Value) -> Result:
    operands = [*args, *kwargs.values()]
    if not kwargs and all(pure.is_plain(value.real) for value in operands):
        return r.compute(function, *args)
    if not args:
        raise Stop(stops.UNSUPPORTED, f"this form of {name_of(function)}")
    if function in _BY_PARTS and type(args[0].real) is str:
        if not all(holds_only_data(value.real) for value in operands) or (
            function is str.format and _looks_into_tensors(args[0].real, operands)
        ):
            return r.enter(Constant(_BY_PARTS[function]), list(args), kwargs)
    copies = printable(r, operands)
    try:
        real = function(*reals(args), **named_reals(kwargs))
    except Exception:
        raise Stop(stops.RAISES, "formatting") from None
    if function is format or function in _BY_PARTS:
        for template in args[1:] if function is format else args[:1]:
            r.pin(template)
        if not pure.always_formats(r, function, args, kwargs):
            raise Stop(stops.TENSOR_VALUE, "a number that this format may not take")
    if not kwargs:
        return Late(real, function, *copies)
    if all(pure.is_plain(value.real) and not r.is_varying(value) for value in operands):
        return r.compute(function, *args, **kwargs)
    names = Constant(tuple(kwargs))
    return Late(real, protocols.call_with_names, Constant(function), names, *copies)


def _looks_into_tensors(template: str, operands: list[Value]) -> bool:
    """The copy of a tensor that is formatted later has its values, and not its attributes."""
    return not all(pure.is_plain(value.real) for value in operands) and text.looks_inside(template)


def _text(function: Any, name: str) -> Any:
    def handler(r: Recorder, /, *args: Value, **kwargs: Value) -> Result:
        if kwargs or not args or holds_only_data(args[0].real):
            return _format(r, function, *args, **kwargs)
        if function is format:
            spec = args[1] if len(args) > 1 else Constant("")
            return r.run(protocols.format_by_method, args[0], spec)
        if len(args) > 1:
            raise Stop(stops.UNSUPPORTED, f"this form of {function.__name__}()")
        return r.run(protocols.convert, Constant(function), args[0], Constant(name), Constant(str))

    return handler


handles(str)(_text(str, "__str__"))
handles(repr)(_text(repr, "__repr__"))
handles(format)(_text(format, "__format__"))
handles(str.format)(lambda r, /, *args, **kwargs: _format(r, str.format, *args, **kwargs))
handles(str.__mod__)(lambda r, template, args, /: _format(r, str.__mod__, template, args))


@handles(object.__str__)
def _default_str(r: Recorder, obj: Value, /) -> Result:
    return r.apply(repr, [obj])


@handles(object.__format__)
def _default_format(r: Recorder, obj: Value, spec: Value, /) -> Result:
    return r.fail(object.__format__, obj, spec) if pure.literal(r, spec) else r.apply(str, [obj])


@handles(type.__repr__)
def _class_repr(r: Recorder, cls: Value, /) -> Value:
    return Constant(r.ask(type.__repr__, r.pin(cls)))


@handles(*methods("join", str))
def _join(r: Recorder, separator: Value, parts: Value, /) -> Result:
    if (items := listed(r, parts)) is None:
        return r.run(protocols.call_with_list, Constant(str.join), separator, parts)
    return r.compute(str.join, separator, sequences.new_tuple(items))
