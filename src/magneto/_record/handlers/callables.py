"""Calls of C functions and methods with no entry of their own, and of wrappers of callables."""

from __future__ import annotations

import enum
import functools
import inspect
import math
import operator
import re
import types
from typing import Any

from magneto._record import attributes, fields, pure, sequences, stops
from magneto._record.facts import is_immutable_class
from magneto._record.handlers import classes, exceptions, objects, type_expressions
from magneto._record.polyfills import protocols
from magneto._record.recorder import Recorder
from magneto._record.registry import calls_instances_of, handles, methods
from magneto._record.stops import Stop, name_of
from magneto._record.tensors import operations
from magneto._record.values import (
    LITERAL_TYPES,
    NONE,
    NOT_IMPLEMENTED,
    SINGLETON_TYPES,
    Arguments,
    Bound,
    Constant,
    Keywords,
    Made,
    Result,
    Value,
)
from magneto._torch import tensors
from magneto._trace import checks, steps
from magneto._trace.checks import C_METHOD_TYPES, unbound_method

_BINARY = ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "divmod", "matmul")
_BITWISE = ("lshift", "rshift", "and", "or", "xor")
_TAKE_ANY_OPERAND = ("__mod__", "__add__", "__mul__", "__rmul__")  # of str and bytes
_READING_TEXT = {"split", "rsplit", "startswith", "endswith", "find", "lower", "upper", "replace"}
_READING_TEXT |= {"__getitem__", "__contains__"}
_BINARY_METHODS = frozenset(
    {f"__{side}{name}__" for name in _BINARY + _BITWISE for side in ("", "r")}
    | {f"__{name}__" for name in ("eq", "ne", "lt", "le", "gt", "ge")}
)


@calls_instances_of(*C_METHOD_TYPES)
def _c_method(r: Recorder, callee: Value, args: Arguments, kwargs: Keywords) -> Result:
    """The receiver has been checked."""
    method = callee.real
    owner, name = method.__objclass__, method.__name__
    if kwargs and type(method) is types.WrapperDescriptorType and name != "__init__":
        raise Stop(stops.UNKNOWN_CALL, name_of(method))
    if name == "__getattribute__" and len(args) == 2:
        return attributes.get_natively(r, method, args[0], objects.attribute_name(r, args[1]))
    if (name, len(args)) in (("__setattr__", 3), ("__delattr__", 2)):
        target, value = objects.attribute_name(r, args[1]), args[2] if len(args) == 3 else None
        return attributes.assign_natively(r, method, args[0], target, value)
    if owner is tensors.TensorBase:
        return operations.call_method(r, method, name, args, kwargs)
    if name == "__class_getitem__" and len(args) == 2:
        return type_expressions.subscript_natively(r, method, *args)
    if name == "__init__" and issubclass(owner, BaseException):
        return exceptions.initialise(r, method, args, kwargs)
    if owner in LITERAL_TYPES or owner in SINGLETON_TYPES or owner is slice:
        if name in _BINARY_METHODS and len(args) == 2 and not pure.is_plain(args[1].real):
            if not issubclass(r.type_of(args[1]), (int, float, complex, str, bytes, slice)):
                if owner not in (str, bytes) or name not in _TAKE_ANY_OPERAND:
                    return NOT_IMPLEMENTED
        if name == "__hash__":
            r.premises.note_hash(args[0].real)
        if owner is re.Pattern and name in ("match", "search", "fullmatch"):
            return _match(r, method, args, kwargs)
        if name in _READING_TEXT and owner is str and not pure.is_plain(args[0].real):
            args = [_as_plain_text(r, args[0]), *args[1:]]
        return r.compute(method, *args, **kwargs)
    if owner is re.Match and type(args[0]) is _Match:
        plain = [pure.literal(r, arg) for arg in args[1:]]
        return r.compute(functools.partial(method, args[0].real, *plain), **kwargs)
    if name == "__call__":  # of a function that has a type of its own, as NumPy's do
        if type(own_name := inspect.getattr_static(args[0].real, "__name__", None)) is str:
            raise Stop(stops.UNKNOWN_CALL, own_name)
    raise Stop(stops.UNKNOWN_CALL, name_of(method))


def _as_plain_text(r: Recorder, text: Value) -> Value:
    """For a subclass of str from outside, such as that of `torch.__version__`."""
    if text.step is None:
        return text
    return r.read(str.__str__(text.real), steps.CALL, str.__str__, text.step)


class _Match(Made):
    """The result of matching a constant string."""


def _match(r: Recorder, function: Any, args: Arguments, kwargs: Keywords) -> Value:
    if kwargs:
        raise Stop(stops.UNKNOWN_CALL, name_of(function))
    try:
        real = function(*[pure.literal(r, arg) for arg in args])
    except (TypeError, re.error):
        raise Stop(stops.RAISES, name_of(function)) from None
    return NONE if real is None else _Match(real, function, *args)


for _function in (re.match, re.search, re.fullmatch):
    handles(_function)(lambda r, *args, _f=_function: _match(r, _f, list(args), {}))


@calls_instances_of(types.BuiltinFunctionType, types.MethodWrapperType)
def _c_function(r: Recorder, callee: Value, args: Arguments, kwargs: Keywords) -> Result:
    if type(callee) is Bound:
        return r.call(callee.args[0], [callee.args[1], *args], kwargs)
    function = callee.real
    if (method := unbound_method(function)) is not None:
        receiver: Value = Constant(function.__self__)
        if not callee.fixed:
            r.pin(r.read(method, steps.CALL, unbound_method, callee.step))
            receiver = r.read(
                function.__self__, steps.ATTRIBUTE, callee.step, steps.Name("__self__")
            )
        return r.call(Constant(method), [receiver, *args], kwargs)
    owner = function.__self__
    if function.__name__ == "__new__" and issubclass(type(owner), type) and args:
        if issubclass(owner, BaseException):
            return exceptions.allocate(r, owner, args, kwargs)
        if owner is tuple and len(args) <= 2 and not kwargs:
            return r.run(protocols.new_tuple, *args)
        if owner is not tuple and classes.can_allocate(function):
            return classes.allocate(r, owner, args[0], [*args[1:], *kwargs.values()])
    elif owner is math or owner is math.gcd.__self__:  # type: ignore[attr-defined]
        return r.compute(function, *args, **kwargs)
    elif tensors.is_builtin_function(function):
        return operations.call_function(r, function, args, kwargs)
    raise Stop(stops.UNKNOWN_CALL, name_of(function))


@handles(protocols.tuple_of_class)
def _tuple_of_class(r: Recorder, cls: Value, items: Value, /) -> Value:
    if r.pin(cls) is tuple:
        return items
    if not issubclass(type(cls.real), type) or not issubclass(cls.real, tuple):
        raise Stop(stops.RAISES, "tuple.__new__")
    if r.lookup(cls.real, "__del__") is not None or (
        issubclass(cls.real, enum.Enum) or checks.slot_names(cls.real) is None
    ):
        raise Stop(stops.UNSUPPORTED, f"making a {cls.real.__name__}")
    sequences.values(r, items)
    return sequences.new_record(tuple.__new__(cls.real, items.real), tuple.__new__, cls, items)


@calls_instances_of(types.MethodType)
def _method(r: Recorder, callee: Value, args: Arguments, kwargs: Keywords) -> Result:
    function, receiver = attributes.method_parts(r, callee)
    return r.call(function, [receiver, *args], kwargs)


@handles(types.MethodType)
def _new_method(r: Recorder, function: Value, receiver: Value, /) -> Value:
    if r.type_of(function) is not types.FunctionType or r.is_object(receiver, None):
        raise Stop(stops.UNSUPPORTED, "this form of MethodType")
    return attributes.bound(function, receiver)


@handles(*methods("__eq__", types.MethodType))
def _methods_equal(r: Recorder, left: Value, right: Value, /) -> Value:
    if r.type_of(right) is not types.MethodType:
        return NOT_IMPLEMENTED
    pairs = zip(attributes.method_parts(r, left), attributes.method_parts(r, right), strict=True)
    return Constant(all(r.is_same(*pair) for pair in pairs))


@handles(*methods("__eq__", types.BuiltinFunctionType))
def _builtins_equal(r: Recorder, left: Value, right: Value, /) -> Value:
    if r.type_of(right) is not types.BuiltinFunctionType:
        return NOT_IMPLEMENTED
    return Constant(r.pin(left) == r.pin(right))


@calls_instances_of(staticmethod)
def _static(r: Recorder, callee: Value, args: Arguments, kwargs: Keywords) -> Result:
    return r.call(fields.read(r, callee, staticmethod, "__func__") or NONE, args, kwargs)


@handles(operator.call, *methods("__call__", types.FunctionType, types.MethodType))
def _call(r: Recorder, callee: Value, /, *args: Value, **kwargs: Value) -> Result:
    return r.call(callee, list(args), kwargs)


_DESCRIPTOR_TYPES = (types.FunctionType, staticmethod, classmethod, *C_METHOD_TYPES)


@handles(*methods("__get__", *_DESCRIPTOR_TYPES, types.MemberDescriptorType))
@handles(*methods("__get__", types.GetSetDescriptorType))
def _get(r: Recorder, descriptor: Value, obj: Value, cls: Value = NONE, /) -> Result:
    instance = None if r.is_object(obj, None) else obj
    owner = r.type_of(obj) if r.is_object(cls, None) else r.pin(cls)
    exact = is_immutable_class(type(descriptor.real))
    if not exact or not issubclass(type(owner), type) or (instance is None and cls.real is None):
        raise Stop(stops.UNSUPPORTED, "this use of __get__")
    if type(descriptor.real) is classmethod:
        function = fields.read(r, descriptor, classmethod, "__func__")
        if function is None or r.type_of(function) is not types.FunctionType:
            raise Stop(stops.UNSUPPORTED, "a classmethod of something other than a function")
    return attributes.describe(r, descriptor, instance, owner)


@handles(*methods("__set__", types.MemberDescriptorType, types.GetSetDescriptorType))
def _set(r: Recorder, descriptor: Value, obj: Value, value: Value, /) -> Result:
    if not issubclass(r.type_of(obj), descriptor.real.__objclass__):
        raise Stop(stops.RAISES, "__set__")
    return attributes.write_field(r, descriptor, obj, value)


def _accessor(r: Recorder, descriptor: Value, name: str) -> Value:
    found = fields.read(r, descriptor, property, name)
    if found is None or r.is_object(found, None):
        raise Stop(stops.RAISES, f"a property with no {name}")
    return found


@handles(property.__get__)
def _property_get(r: Recorder, descriptor: Value, obj: Value, cls: Value = NONE, /) -> Result:
    if r.is_object(obj, None):
        return descriptor
    return r.call(_accessor(r, descriptor, "fget"), [obj], {})


@handles(property.__set__)
def _property_set(r: Recorder, descriptor: Value, obj: Value, value: Value, /) -> Result:
    setter = fields.read(r, descriptor, property, "fset") or NONE
    if r.is_object(setter, None):
        r.fail(property.__set__, descriptor, obj, value)
    return r.run(protocols.call_for_effect, setter, sequences.new_tuple((obj, value)))


@handles(property.__delete__)
def _property_delete(r: Recorder, descriptor: Value, obj: Value, /) -> Result:
    deleter = _accessor(r, descriptor, "fdel")
    return r.run(protocols.call_for_effect, deleter, sequences.new_tuple((obj,)))


@handles(protocols.call_natively)
def _call_natively(r: Recorder, function: Value, /, *args: Value) -> Value:
    raise Stop(stops.RAISES, name_of(function.real))
