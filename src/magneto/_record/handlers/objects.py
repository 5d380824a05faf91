"""Attributes, classes and identity: the builtins that look at an object as an object."""

from __future__ import annotations

import abc
import collections
import operator
import types
import typing
from typing import Any

from magneto._bytecode.instructions import NULL
from magneto._record import attributes, fields, sequences, stops, tables
from magneto._record.facts import is_immutable_class
from magneto._record.handlers.primitives import namespace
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
    return r.pin(name)  # type: ignore[no-any-return]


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
    r.memo[types.MappingProxyType] = True
    real = checks.namespace_of(cls.real)
    return r.read(real, steps.CALL, checks.namespace_of, r.constant_operand(cls.real))


@gets(vars(type)["__flags__"])
def _class_flags(r: Recorder, cls: Value) -> Value:
    # One bit only says whether the attribute cache is valid.
    return Constant(cls.real.__flags__ & ~(1 << 19))


@handles(vars)
def _vars(r: Recorder, obj: Value | None = None, /) -> Result:
    return _locals(r) if obj is None else attributes.get(r, obj, "__dict__")


@handles(globals)
def _globals(r: Recorder, /) -> Value:
    return namespace(r, r.frames[-1].function)


@handles(locals)
def _locals(r: Recorder, /) -> Value:
    frame = r.frames[-1]
    code = frame.routine.code
    found = {}
    for name, value in zip(frame.routine.slot_names, frame.locals, strict=True):
        in_cell = value is not NULL and (name in code.co_cellvars or name in code.co_freevars)
        contents = fields.read(r, value, types.CellType, "cell_contents") if in_cell else value
        if contents is not None and contents is not NULL:
            found[name] = contents
    return tables.new_namespace(found)


@handles(dir, eval, exec, breakpoint)
def _inspect_frame(r: Recorder, /, *args: Value, **kwargs: Value) -> Value:
    raise Leaving(stops.NATIVE_FRAME, "a call that may look at its variables")


@handles(operator.is_)
def _is(r: Recorder, left: Value, right: Value, /) -> Value:
    if any(getattr(side, "may_be_operand", False) for side in (left, right)):
        r.graph.specialise(r)
    return boolean(r.is_same(left, right))


@handles(operator.is_not)
def _is_not(r: Recorder, left: Value, right: Value, /) -> Value:
    return boolean(_is(r, left, right) is FALSE)


@handles(id)
def _id(r: Recorder, obj: Value, /) -> Value:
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


def _alternatives(r: Recorder, classes: Value) -> list[Value] | None:
    kind = r.type_of(classes)
    if kind is tuple:
        return sequences.values(r, classes)  # type: ignore[no-any-return]
    if kind is types.UnionType:
        return list(map(Constant, typing.get_args(r.pin(classes))))
    return None


def _checker(r: Recorder, classes: Value, name: str) -> Any:
    checker = r.lookup(r.type_of(classes), name)
    if checker is None:
        raise Stop(stops.RAISES, f"a test against a {type(classes.real).__name__}")
    if checker.real in _KNOWN_CHECKERS:
        return r.pin(checker)
    return None


def _test(r: Recorder, subject: Value, classes: Value, builtin: Any) -> Value | None:
    """None if Python code has a say."""
    if (options := _alternatives(r, classes)) is not None:
        for option in options:
            if (found := _test(r, subject, option, builtin)) is not FALSE:
                return found
        return FALSE
    if builtin is issubclass:
        checker = _checker(r, classes, "__subclasscheck__")
        if checker is None or not issubclass(r.type_of(subject), type):
            return None
        return _is_subclass(r, checker is type.__subclasscheck__, subject.real, classes.real)
    kind = r.type_of(subject)
    if issubclass(r.type_of(classes), type) and kind is classes.real:
        return TRUE
    if (checker := _checker(r, classes, "__instancecheck__")) is None:
        return None
    found = _is_subclass(r, checker is type.__instancecheck__, kind, classes.real)
    return found if found is TRUE or not _may_disguise(r, kind) else None


def _is_subclass(r: Recorder, by_mro: bool, cls: type, base: type) -> Value:
    return boolean(r.is_subclass(cls, base) if by_mro else r.ask(issubclass, cls, base))


def _may_disguise(r: Recorder, cls: type) -> bool:
    """Whether `__class__` may differ from the type."""
    found = r.lookup(cls, "__class__")
    return found is None or not r.is_object(found, vars(object)["__class__"])


_KNOWN_CHECKERS = [
    getattr(metaclass, name)
    for metaclass in (type, abc.ABCMeta)
    for name in ("__instancecheck__", "__subclasscheck__")
]


@handles(isinstance)
def _isinstance(r: Recorder, obj: Value, classes: Value, /) -> Result:
    return _test(r, obj, classes, isinstance) or _traced_test(r, isinstance, obj, classes)


@handles(issubclass)
def _issubclass(r: Recorder, cls: Value, classes: Value, /) -> Result:
    return _test(r, cls, classes, issubclass) or _traced_test(r, issubclass, cls, classes)


def _traced_test(r: Recorder, builtin: Any, subject: Value, classes: Value) -> Result:
    if (options := _alternatives(r, classes)) is not None:
        return r.run(protocols.test_any, Constant(builtin), subject, sequences.new_tuple(options))
    name = "__instancecheck__" if builtin is isinstance else "__subclasscheck__"
    return r.run(protocols.test_by_method, classes, Constant(name), subject)


@handles(type.__instancecheck__, abc.ABCMeta.__instancecheck__)
def _instance_check(r: Recorder, cls: Value, obj: Value, /) -> Result:
    by_mro = not issubclass(r.type_of(cls), abc.ABCMeta)
    found = _is_subclass(r, by_mro, r.type_of(obj), cls.real)
    if found is TRUE or not _may_disguise(r, r.type_of(obj)):
        return found
    return r.run(protocols.is_disguised_instance, obj, cls)


@handles(type.__subclasscheck__)
def _subclass_check(r: Recorder, base: Value, cls: Value, /) -> Value:
    if not issubclass(r.type_of(cls), type):
        raise Stop(stops.RAISES, "issubclass of something that is no class")
    return boolean(r.is_subclass(cls.real, base.real))


@handles(type)
def _type(r: Recorder, obj: Value, /) -> Value:
    return Constant(r.type_of(obj))


@handles(type.__call__)
def _instantiate(r: Recorder, cls: Value, /, *args: Value, **kwargs: Value) -> Result:
    new, init = r.lookup(r.pin(cls), "__new__"), r.lookup(cls.real, "__init__")
    assert new is not None and init is not None
    if r.lookup(cls.real, "__del__") is not None:
        raise Stop(stops.UNSUPPORTED, f"making a {cls.real.__name__}, which has a __del__,")
    by_c = r.type_of(new) is types.BuiltinFunctionType
    if by_c and not can_allocate(new.real):
        raise Stop(stops.UNKNOWN_CALL, cls.real.__name__)
    given = sequences.new_tuple(args), tables.new_namespace(kwargs)
    if new.real is not object.__new__:
        return r.run(protocols.construct, cls, *given)
    if init.real is object.__init__:
        return r.fail(cls.real, *args, **kwargs) if args or kwargs else _allocate(r, cls)
    return r.run(protocols.initialise, _allocate(r, cls), *given)


def can_allocate(new: Any) -> bool:
    owner = new.__self__
    return owner in _EMPTY_AT_FIRST or owner is tuple or issubclass(owner, BaseException)


_EMPTY_AT_FIRST = (object, dict, list, set, collections.deque, types.SimpleNamespace)


def allocate(r: Recorder, base: type, cls: Value, args: list[Value]) -> Result:
    """`base.__new__(cls, *args)`, where the arguments are left to `__init__`."""
    if base is object and args:
        new, init = r.lookup(r.pin(cls), "__new__"), r.lookup(cls.real, "__init__")
        if not (new and init) or new.real is not object.__new__ or init.real is object.__init__:
            raise Stop(stops.RAISES, "object.__new__ with arguments")
    return _allocate(r, cls, base)


def _allocate(r: Recorder, cls: Value, base: Any = object) -> Made:
    if not issubclass(r.type_of(cls), type) or r.lookup(cls.real, "__del__") is not None:
        raise Stop(stops.UNSUPPORTED, "making this object")
    if not is_immutable_class(cls.real):
        r.ask(checks.has_flag, cls.real, _ABSTRACT)
    try:
        real = base.__new__(cls.real)
    except TypeError as error:
        raise r.raises(error) from None
    made = Made(real, base.__new__, cls)
    if base in (dict, set):
        made.content = tables.Table(real, None)
    elif base in (list, collections.deque):
        made.content = sequences.Items(real, None, base())
    return made


_ABSTRACT = 1 << 20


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


@handles(*methods("__or__ __ror__", type, types.UnionType))
def _union(r: Recorder, left: Value, right: Value, /) -> Value:
    for operand in (left, right):
        kind = r.type_of(operand)
        if not issubclass(kind, (type, types.UnionType, types.GenericAlias, type(None))):
            return Constant(NotImplemented)
    return Constant(r.pin(left) | r.pin(right))


def generic_alias(r: Recorder, cls: Value, parameters: Value) -> Value:
    parts = sequences.values(r, parameters) if r.type_of(parameters) is tuple else [parameters]
    for part in parts:
        r.pin(part)
    return Constant(types.GenericAlias(r.pin(cls), parameters.real))


@handles(slice)
def _slice(r: Recorder, /, *parts: Value) -> Value:
    if not 1 <= len(parts) <= 3:
        raise Stop(stops.RAISES, "slice")
    parts = (NONE, *parts, NONE) if len(parts) == 1 else (*parts, NONE)[:3]
    real = slice(*reals(parts))
    if all(type(part) is Constant for part in parts):
        return Constant(real)
    return fields.given(Made(real, slice, *parts), start=parts[0], stop=parts[1], step=parts[2])
