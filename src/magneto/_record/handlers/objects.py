"""Attributes and identity: the builtins that look at an object as an object."""

from __future__ import annotations

import operator
import types

import torch

from magneto._bytecode.instructions import NULL
from magneto._record import attributes, fields, stops
from magneto._record.polyfills import protocols
from magneto._record.recorder import Recorder
from magneto._record.registry import gets, handles, methods
from magneto._record.stops import Leaving, Stop
from magneto._record.values import (
    FALSE,
    NONE,
    TRUE,
    Address,
    Constant,
    Made,
    Result,
    Value,
    boolean,
    reals,
)
from magneto._torch import modules
from magneto._trace import checks, steps


def attribute_name(r: Recorder, name: Value) -> str:
    if type(name.real) is not str:
        raise Stop(stops.UNSUPPORTED, "an attribute name that is not a plain string")
    return name.real if name.fixed else r.pin(name)  # type: ignore[no-any-return]


@handles(getattr)
def _getattr(r: Recorder, obj: Value, name: Value, default: Value | None = None, /) -> Result:
    return attributes.get(r, obj, attribute_name(r, name), default)


@handles(hasattr)
def _hasattr(r: Recorder, obj: Value, name: Value, /) -> Result:
    return r.run(protocols.has_attribute, obj, name)


@handles(setattr)
def _setattr(r: Recorder, obj: Value, name: Value, value: Value, /) -> Result:
    return attributes.assign(r, obj, attribute_name(r, name), value)


@handles(delattr)
def _delattr(r: Recorder, obj: Value, name: Value, /) -> Result:
    return attributes.assign(r, obj, attribute_name(r, name), None)


@handles(modules.GETATTR)
def _module_getattr(r: Recorder, module: Value, name: Value, /) -> Result:
    found = attributes.module_member(r, module, attribute_name(r, name))
    return found or r.run(modules.GETATTR, module, name)


@gets(vars(object)["__class__"])
def _class_of(r: Recorder, obj: Value) -> Value:
    return Constant(r.type_of(obj))


@gets(vars(type)["__dict__"])
def _class_namespace(r: Recorder, cls: Value) -> Value:
    if r.class_writes:
        raise Stop(stops.UNSUPPORTED, "reading a class's __dict__ after a class has changed")
    r.has_read_mappingproxy = True
    real = checks.namespace_of(cls.real)
    return r.read(real, steps.CALL, checks.namespace_of, r.constant_operand(cls.real))


@gets(vars(type)["__flags__"])
def _class_flags(r: Recorder, cls: Value) -> Value:
    # One bit only says whether the attribute cache is valid.
    return Constant(cls.real.__flags__ & ~(1 << 19))


@handles(operator.is_)
def _is(r: Recorder, left: Value, right: Value, /) -> Value:
    if left.may_be_operand or right.may_be_operand:
        if all(issubclass(r.type_of(side), torch.Tensor) for side in (left, right)):
            r.graph.specialise(r)
    return boolean(r.is_same(left, right))


@handles(operator.is_not)
def _is_not(r: Recorder, left: Value, right: Value, /) -> Value:
    return boolean(_is(r, left, right) is FALSE)


@handles(id)
def _id(r: Recorder, obj: Value, /) -> Value:
    if obj.may_be_operand:
        r.graph.specialise(r)
    return Address(id(obj.real), id, obj)


@handles(callable)
def _callable(r: Recorder, obj: Value, /) -> Value:
    return boolean(r.lookup(r.type_of(obj), "__call__"))


@handles(super)
def _super(r: Recorder, /, *args: Value) -> Value:
    if not args:
        args = _implicit_super_arguments(r)
    if len(args) != 2 or not issubclass(r.type_of(args[0]), type):
        raise Stop(stops.UNSUPPORTED, "this form of super()")
    cls, obj = args
    kind = r.type_of(obj)
    on_class = issubclass(kind, type) and r.is_subclass(obj.real, cls.real)
    if not on_class and not r.is_subclass(kind, cls.real):
        raise Stop(stops.UNSUPPORTED, "super() of a proxy")
    return Made(super(cls.real, obj.real), super, cls, obj)


def _implicit_super_arguments(r: Recorder) -> tuple[Value, ...]:
    frame = r.frames[-1]
    code, names = frame.routine.code, frame.routine.slot_names
    if not code.co_argcount or "__class__" not in code.co_freevars or frame.locals[0] is NULL:
        raise Leaving(stops.NATIVE_FRAME, "a super() that has no class or instance")
    cell = frame.locals[len(names) - 1 - names[::-1].index("__class__")]
    cls = fields.read(r, cell, types.CellType, "cell_contents")
    obj: Value | None = frame.locals[0]
    if names[0] in code.co_cellvars:
        obj = fields.read(r, frame.locals[0], types.CellType, "cell_contents")
    if cls is None or obj is None:
        raise Leaving(stops.NATIVE_FRAME, "a super() that has no class or instance")
    return cls, obj


@handles(object.__init__)
def _object_init(r: Recorder, obj: Value, /) -> Value:
    return NONE


@handles(*methods("__eq__", object))
def _object_equal(r: Recorder, left: Value, right: Value, /) -> Value:
    return TRUE if r.is_same(left, right) else Constant(NotImplemented)


@handles(*methods("__ne__", object))
def _object_unequal(r: Recorder, left: Value, right: Value, /) -> Result:
    return r.run(protocols.negate_equality, left, right)


@handles(*methods("__lt__ __le__ __gt__ __ge__", object))
def _unordered(r: Recorder, left: Value, right: Value, /) -> Value:
    return Constant(NotImplemented)


@handles(slice)
def _slice(r: Recorder, /, *parts: Value) -> Value:
    if not 1 <= len(parts) <= 3:
        raise Stop(stops.RAISES, "slice")
    parts = (NONE, *parts, NONE) if len(parts) == 1 else (*parts, NONE)[:3]
    real = slice(*reals(parts))
    if all(type(part) is Constant for part in parts):
        return Constant(real)
    return fields.given(Made(real, slice, *parts), start=parts[0], stop=parts[1], step=parts[2])


@gets(vars(type)["__dictoffset__"])
def _dict_offset(r: Recorder, cls: Value) -> Value:
    return Constant(cls.real.__dictoffset__)
