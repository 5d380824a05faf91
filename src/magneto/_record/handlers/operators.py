"""Operators: direct for numbers and tensors, and by the special methods for all else."""

from __future__ import annotations

import collections
import operator
import sys
import types
from typing import Any

import torch

from magneto._record import attributes, pure, sequences, stops, tables
from magneto._record.handlers import type_expressions
from magneto._record.polyfills import protocols
from magneto._record.recorder import Recorder
from magneto._record.registry import handles
from magneto._record.stops import Stop
from magneto._record.tensors import assumptions, operations
from magneto._record.values import (
    FALSE,
    NONE,
    TRUE,
    Address,
    Constant,
    Input,
    Result,
    Value,
    boolean,
)

_SYMBOLS = {"add": "+", "sub": "-", "mul": "*", "truediv": "/", "floordiv": "//", "mod": "%"}
_SYMBOLS |= {"pow": "** or pow()", "lshift": "<<", "rshift": ">>", "matmul": "@"}
_SYMBOLS |= {"and": "&", "or": "|", "xor": "^"}
_COMPARISONS = {"eq": ("==", "eq"), "ne": ("!=", "ne"), "lt": ("<", "gt"), "le": ("<=", "ge")}
_COMPARISONS |= {"gt": (">", "lt"), "ge": (">=", "le")}
_WARNS_OF_INVERTED_BOOL = sys.version_info >= (3, 12)
_SEQUENCES = (list, tuple, str, bytes, collections.deque)


def _directly(r: Recorder, function: Any, left: Value, right: Value) -> Result | None:
    if type(left) is Address or type(right) is Address:
        if type(left) is type(right) and function in (operator.eq, operator.ne):
            same = r.is_same(left.args[0], right.args[0])  # type: ignore[attr-defined]
            return boolean(same == (function is operator.eq))
        raise Stop(stops.UNSUPPORTED, "arithmetic on an id()")
    if pure.is_scalar(left.real) and pure.is_scalar(right.real):
        return r.compute(function, left, right)
    if type(left.real) is str and function in (operator.mod, operator.imod):
        return r.call(Constant(str.__mod__), [left, right], {})
    if (
        type(left) is Constant is type(right)
        and pure.is_plain(left.real)
        and pure.is_plain(right.real)
    ):
        return r.compute(function, left, right)
    return operations.try_operator(r, function, [left, right])


def _is_sequence_method(method: Value) -> bool:
    real = method.real
    return type(real) is types.WrapperDescriptorType and issubclass(real.__objclass__, _SEQUENCES)


def _attempts(r: Recorder, left: Value, right: Value, name: str, mirror: str) -> list[list[Value]]:
    """The methods to try, each with its operands, in CPython's order."""
    left_type, right_type = r.type_of(left), r.type_of(right)
    comparing = name.strip("_") in _COMPARISONS
    forward = r.lookup(left_type, name)
    backward = r.lookup(right_type, mirror) if comparing or left_type is not right_type else None
    attempts = [[forward, left, right]] if forward else []
    if backward:
        first = left_type is not right_type and r.is_subclass(right_type, left_type)
        if first and not comparing:
            inherited = r.lookup(left_type, mirror)
            first = inherited is None or not r.is_same(inherited, backward)
        attempts.insert(0 if first else 1, [backward, right, left])
    return attempts


def _try_in_turn(r: Recorder, attempts: list[list[Value]], fallback: Any, *rest: Value) -> Result:
    tuples = sequences.new_tuple(map(sequences.new_tuple, attempts))
    return r.run(protocols.try_methods, tuples, Constant(fallback), *rest)


def _binary(function: Any, name: str, symbol: str, in_place: bool) -> Any:
    def handler(r: Recorder, left: Value, right: Value, /) -> Result:
        if result := _directly(r, function, left, right):
            return result
        attempts = _attempts(r, left, right, f"__{name}__", f"__r{name}__")
        if in_place and (method := r.lookup(r.type_of(left), f"__i{name}__")):
            attempts.insert(0, [method, left, right])
        if name in ("add", "mul"):  # concatenation and repetition come after arithmetic
            attempts.sort(key=lambda attempt: _is_sequence_method(attempt[0]))
            if len(attempts) == 1 and _is_sequence_method(only := attempts[0][0]):
                if only.real.__objclass__ is not torch.Size:  # which may give NotImplemented
                    return r.call(only, attempts[0][1:], {})
        elif name == "or" and type_expressions.is_union(r, left, right):
            return type_expressions.fold(r, function, left, right)
        return _try_in_turn(r, attempts, protocols.unsupported, Constant(symbol), left, right)

    return handler


def _comparison(function: Any, name: str, symbol: str, mirror: str) -> Any:
    def handler(r: Recorder, left: Value, right: Value, /) -> Result:
        if result := _directly(r, function, left, right):
            return result
        attempts = _attempts(r, left, right, f"__{name}__", f"__{mirror}__")
        if name == "eq" and all(attempt[0].real is object.__eq__ for attempt in attempts):
            return boolean(r.is_same(left, right))
        return _try_in_turn(
            r, attempts, protocols.compare_by_default, Constant(symbol), left, right
        )

    return handler


def _unary(function: Any, name: str) -> Any:
    def handler(r: Recorder, operand: Value, /) -> Result:
        if function is operator.invert and type(operand.real) is bool and _WARNS_OF_INVERTED_BOOL:
            raise Stop(stops.UNSUPPORTED, "the deprecated ~ of a bool")
        if pure.is_scalar(operand.real):
            return r.compute(function, operand)
        return (
            operations.try_operator(r, function, [operand])
            or attributes.call_special(r, operand, name, [])
            or r.fail(function, operand)
        )

    return handler


for _name, _symbol in _SYMBOLS.items():
    _plain, _in_place = getattr(operator, f"__{_name}__"), getattr(operator, f"__i{_name}__")
    handles(_plain)(_binary(_plain, _name, _symbol, False))
    handles(_in_place)(_binary(_in_place, _name, _symbol.partition(" ")[0] + "=", True))
for _name, (_symbol, _mirror) in _COMPARISONS.items():
    handles(getattr(operator, _name))(
        _comparison(getattr(operator, _name), _name, _symbol, _mirror)
    )
for _name in ("neg", "pos", "invert", "abs"):
    handles(getattr(operator, _name))(_unary(getattr(operator, _name), f"__{_name}__"))
handles(abs)(_unary(operator.abs, "__abs__"))
handles(operator.inv)(_unary(operator.invert, "__invert__"))
_divmod_by_methods = _binary(divmod, "divmod", "divmod()", False)


@handles(divmod)
def _divmod(r: Recorder, left: Value, right: Value, /) -> Result:
    """In two parts, since a number can vary and a tuple cannot."""
    if {type(left.real), type(right.real)} <= {int, float} and right.real != 0:
        parts = [r.compute(part, left, right) for part in (operator.floordiv, operator.mod)]
        return sequences.new_tuple(parts)
    return _divmod_by_methods(r, left, right)  # type: ignore[no-any-return]


@handles(pow)
def _pow(r: Recorder, base: Value, exponent: Value, modulus: Value = NONE, /) -> Result:
    if r.is_object(modulus, None):
        return r.apply(operator.pow, [base, exponent])
    return r.compute(pow, base, exponent, modulus)


@handles(operator.truth)
def truth(r: Recorder, value: Value, /) -> Result:
    real = value.real
    if value.fixed and (type(real) is bool or real is None):
        return TRUE if real else FALSE
    if real is NotImplemented:
        raise Stop(stops.RAISES, "the truth of NotImplemented")
    if pure.is_scalar(real):
        if type(real) is not bool and type(value) is Input and r.is_varying(value):
            value = r.compute(bool, value)
        return assumptions.truth_of_number(r, value) or boolean(r.pin(value))
    cls = r.type_of(value)
    method = r.lookup(cls, "__bool__") or r.lookup(cls, "__len__")
    if method is None:
        return TRUE
    if type(method.real) is types.WrapperDescriptorType:
        if issubclass(method.real.__objclass__, (tuple, list, collections.deque)):
            return boolean(not sequences.is_empty(r, value))
        if issubclass(method.real.__objclass__, (dict, set, frozenset)):
            return boolean(not tables.is_empty(r, tables.model(r, value)))
    if cls is torch.Tensor or cls is torch.nn.Parameter:
        return r.call(method, [value], {})
    by_bool = r.lookup(cls, "__bool__") is not None
    return r.run(protocols.truth_by_bool if by_bool else protocols.truth_by_length, value)


@handles(bool)
def _bool(r: Recorder, value: Value = FALSE, /) -> Result:
    return truth(r, value)


@handles(operator.not_)
def _not(r: Recorder, value: Value, /) -> Result:
    if pure.is_scalar(value.real) and value.real is not NotImplemented:
        return r.compute(operator.not_, value)
    return r.run(protocols.negate, value)


@handles(operator.getitem)
def _getitem(r: Recorder, container: Value, key: Value, /) -> Result:
    if type_expressions.is_generic(r, container):
        return type_expressions.fold(r, operator.getitem, container, key)
    if result := attributes.call_special(r, container, "__getitem__", [key]):
        return result
    if issubclass(type(container.real), type) and r.lookup(container.real, "__class_getitem__"):
        return r.run(protocols.subscript_class, container, key)
    r.fail(operator.getitem, container, key)


def _statement(function: Any, name: str) -> Any:
    def handler(r: Recorder, container: Value, /, *args: Value) -> Result:
        method = r.lookup(r.type_of(container), name)
        if method is None:
            r.fail(function, container, *args)
        if type(method.real) is types.WrapperDescriptorType:
            return r.call(method, [container, *args], {})
        return r.run(
            protocols.special_for_effect, container, Constant(name), sequences.new_tuple(args)
        )

    return handler


handles(operator.setitem)(_statement(operator.setitem, "__setitem__"))
handles(operator.delitem)(_statement(operator.delitem, "__delitem__"))


@handles(operator.contains)
def _contains(r: Recorder, container: Value, item: Value, /) -> Result:
    method = r.lookup(r.type_of(container), "__contains__")
    if method is None:
        cls = type(container.real)
        if not r.lookup(cls, "__iter__") and not r.lookup(cls, "__getitem__"):
            r.fail(operator.contains, container, item)
        return r.run(protocols.contains_by_iterating, container, item)
    if type(method.real) in (types.WrapperDescriptorType, types.MethodDescriptorType):
        return r.call(method, [container, item], {})
    return r.run(protocols.test_by_method, container, Constant("__contains__"), item)
