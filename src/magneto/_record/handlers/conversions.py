"""Builtins that give a number or a string, and the pure functions of the standard library."""

from __future__ import annotations

import functools
import itertools
import keyword
import math
import operator
import os.path
import re
import sys
import types
from typing import Any

import torch

from magneto._record import attributes, pure, sequences, stops
from magneto._record.handlers.iteration import listed
from magneto._record.polyfills import builtins as polyfills
from magneto._record.polyfills import protocols, text
from magneto._record.recorder import Recorder
from magneto._record.registry import handles, methods
from magneto._record.stops import Stop, name_of
from magneto._record.tensors import scalars
from magneto._record.values import Address, Constant, Input, Late, Result, Value, reals
from magneto._trace import steps

_COMPARED_ITEMS = 100  # the cost of tracing a sort grows faster than its square
_BY_PARTS: dict[Any, Any] = {str.format: text.format_by_fields, str.__mod__: text.format_by_percent}


def _folded(function: Any) -> Any:
    return lambda r, /, *args, **kwargs: r.compute(function, *args, **kwargs)


for _function in (
    *(ord, chr, hex, bin, oct, complex, bytes, ascii, sys.intern, keyword.iskeyword),
    *(re.compile, re.sub, re.split, re.findall, re.escape, os.fspath),
    *(protocols.combine_hashes, polyfills.sorting_step, text.format_fields, text.percent_fields),
    *(torch.device, torch.finfo, torch.iinfo, torch.promote_types, torch.can_cast),
):
    handles(_function)(_folded(_function))


def _converter(function: Any, result: type | None, *names: str) -> Any:
    """`names` are the special methods that it tries; `result` is what they must give."""

    def handler(r: Recorder, /, *args: Value, **kwargs: Value) -> Result:
        if kwargs or not args or type(args[0]) is Address or pure.is_plain(args[0].real):
            return r.compute(function, *args, **kwargs)
        cls = r.type_of(args[0])
        name = next((name for name in names if r.lookup(cls, name)), None)
        by_value = function is operator.index and issubclass(cls, int)
        if name is None or by_value or (len(args) > 1 and function is not round):
            raise Stop(stops.UNSUPPORTED, f"{function.__name__}() of a {cls.__name__}")
        if result is None or cls is torch.Tensor:
            return attributes.call_special(r, args[0], name, list(args[1:]))  # type: ignore[return-value]
        return r.run(
            protocols.convert, Constant(function), args[0], Constant(name), Constant(result)
        )

    return handler


handles(int)(_converter(int, int, "__int__", "__index__"))
handles(float)(_converter(float, float, "__float__"))
handles(operator.index)(_converter(operator.index, int, "__index__"))
for _rounding in (round, math.floor, math.ceil, math.trunc):
    handles(_rounding)(_converter(_rounding, None, f"__{_rounding.__name__}__"))


@handles(len)
def _len(r: Recorder, obj: Value, /) -> Result:
    method = r.lookup(r.type_of(obj), "__len__")
    if method is None:
        r.fail(len, obj)
    if type(method.real) is types.WrapperDescriptorType or type(obj.real) is torch.Tensor:
        return r.call(method, [obj], {})
    return r.run(protocols.length, obj)


@handles(range)
def _range(r: Recorder, /, *bounds: Value) -> Result:
    if all(pure.is_scalar(bound.real) for bound in bounds):
        return r.compute(range, *bounds)
    return r.run(polyfills.range_of_indices, sequences.new_tuple(bounds))


@handles(hash)
def _hash(r: Recorder, obj: Value, /) -> Result:
    if pure.is_plain(obj.real):
        r.premises.note_hash(obj.real)
        return r.compute(hash, obj)
    method = r.lookup(r.type_of(obj), "__hash__")
    if method is None or r.is_object(method, None):
        r.fail(hash, obj)
    if type(method.real) is types.WrapperDescriptorType:
        return r.call(method, [obj], {})
    return r.run(protocols.hash_by_method, obj)


@handles(tuple.__hash__)
def _tuple_hash(r: Recorder, items: Value, /) -> Result:
    return r.run(protocols.hash_of_tuple, items)


@handles(object.__hash__)
def _identity_hash(r: Recorder, obj: Value, /) -> Value:
    if type(obj) not in (Input, Constant):
        raise Stop(stops.UNSUPPORTED, f"hash() of a new {type(obj.real).__name__}")
    return r.read(object.__hash__(obj.real), steps.CALL, object.__hash__, r.entry_operand(obj))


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


def can_be_formatted_later(real: Any, depth: int = 6) -> bool:
    if pure.is_plain(real) or type(real) in (torch.Tensor, torch.nn.Parameter):
        return True
    if type(real) not in (tuple, list, dict) or depth == 0:
        return False
    parts = itertools.chain(real, real.values()) if type(real) is dict else real
    return all(can_be_formatted_later(part, depth - 1) for part in parts)


def printable(r: Recorder, values: Any) -> list[Value]:
    if not all(can_be_formatted_later(value.real) for value in values):
        raise Stop(stops.UNSUPPORTED, "formatting an object that has its own way to")
    return [_with_tensors_as_they_are(r, value) for value in values]


def _format(r: Recorder, function: Any, *args: Value, **kwargs: Value) -> Result:
    operands = [*args, *kwargs.values()]
    if not kwargs and all(pure.is_plain(value.real) for value in operands):
        return r.compute(function, *args)
    if not args:
        raise Stop(stops.UNSUPPORTED, f"this form of {name_of(function)}")
    if function in _BY_PARTS and type(args[0].real) is str:
        if not all(can_be_formatted_later(value.real) for value in operands) or (
            function is str.format and _looks_into_tensors(args[0].real, operands)
        ):
            return r.enter(Constant(_BY_PARTS[function]), list(args), kwargs)
    copies = printable(r, operands)
    try:
        real = function(*reals(args), **{name: value.real for name, value in kwargs.items()})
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
        if kwargs or not args or can_be_formatted_later(args[0].real):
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


def _reduction(function: Any, polyfill: Any) -> Any:
    """Numbers are left to the real function, which has its own way to round."""

    def handler(r: Recorder, /, *args: Value, **kwargs: Value) -> Result:
        if not args:
            raise Stop(stops.RAISES, name_of(function))
        items = listed(r, args[0]) if len(args) == 1 or function not in (min, max) else list(args)
        numbers = items is not None and all(pure.is_scalar(item.real) for item in items)
        if items and numbers and not kwargs and (len(args) == 1 or function in (min, max)):
            if not any(map(r.is_varying, items)):
                return r.compute(function, sequences.new_tuple(items))
            if function in (min, max):
                return r.compute(function, *items) if len(items) > 1 else items[0]
        return r.enter(Constant(polyfill), list(args), kwargs)

    return handler


handles(min)(_reduction(min, polyfills.minimum))
handles(max)(_reduction(max, polyfills.maximum))
handles(sum)(_reduction(sum, polyfills.total))
handles(math.prod)(_reduction(math.prod, polyfills.product))


@handles(polyfills.sum_of_floats)
def _sum_of_floats(r: Recorder, numbers: Value, start: Value, /) -> Value:
    items = sequences.values(r, numbers)
    if any(type(item) is Late for item in (*items, start)):
        return Late(sum(reals(items), start.real), sum, sequences.new_tuple(items), start)
    return r.compute(sum, sequences.new_tuple(items), start)


@handles(polyfills.sort_order)
def _sort_order(r: Recorder, keys: Value, reverse: Value, /) -> Result:
    if pure.is_plain(keys.real):
        return r.compute(polyfills.sort_order, keys, reverse)
    if can_be_formatted_later(keys.real):  # tensors, which would take a break for each comparison
        raise Stop(stops.TENSOR_VALUE, "the order of tensors")
    if len(keys.real) > _COMPARED_ITEMS:
        raise Stop(stops.LIMIT, f"{len(keys.real)} objects are sorted by their own methods")
    return r.run(polyfills.sort_order_by_comparing, keys, reverse)


@handles(polyfills.natively)
def _natively(r: Recorder, function: Value, /, *arguments: Value) -> Value:
    real = function.real
    gives_iterator = issubclass(type(real), type) or real is itertools.tee
    if not gives_iterator and pure.is_plain(tuple(reals(arguments))):
        return r.compute(functools.partial(polyfills.natively, r.pin(function)), *arguments)
    raise Stop(stops.RAISES, name_of(function.real))
