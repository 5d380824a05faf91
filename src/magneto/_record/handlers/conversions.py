"""Builtins that give a number, and the pure functions of the standard library."""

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
from magneto._record.polyfills import builtins as polyfills
from magneto._record.polyfills import protocols, text
from magneto._record.recorder import Recorder
from magneto._record.registry import handles
from magneto._record.stops import Stop, name_of
from magneto._record.values import Address, Constant, Input, Result, Value, reals
from magneto._trace import steps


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
            raise pure.not_plain(function, args[0])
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


@handles(polyfills.natively)
def _natively(r: Recorder, function: Value, /, *arguments: Value) -> Value:
    real = function.real
    gives_iterator = issubclass(type(real), type) or real is itertools.tee
    if not gives_iterator and pure.is_plain(tuple(reals(arguments))):
        return r.compute(functools.partial(polyfills.natively, r.pin(function)), *arguments)
    raise Stop(stops.RAISES, name_of(function.real))
