"""Testing for a class, and making an instance of one."""

from __future__ import annotations

import abc
import collections
import types
import typing
from typing import Any

from magneto._record import sequences, stops, tables
from magneto._record.facts import is_immutable_class
from magneto._record.polyfills import protocols
from magneto._record.recorder import Recorder
from magneto._record.registry import handles
from magneto._record.stops import Stop
from magneto._record.values import FALSE, TRUE, Constant, Made, Result, Value, boolean
from magneto._torch.tensors import FunctionBase
from magneto._trace import checks

_ABSTRACT = 1 << 20


def _alternatives(r: Recorder, classes: Value) -> list[Value] | None:
    kind = r.type_of(classes)
    if issubclass(kind, tuple):
        return sequences.values(r, classes)  # type: ignore[no-any-return]
    if kind is types.UnionType:
        return list(map(Constant, typing.get_args(r.pin(classes))))
    return None


def _checker(r: Recorder, classes: Value, name: str) -> Any:
    checker = r.lookup(r.type_of(classes), name)
    if checker is None:
        raise Stop(stops.RAISES, f"a test against a {type(classes.real).__name__}")
    if any(checker.real is known for known in _KNOWN_CHECKERS):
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
    by_mro = checker is type.__instancecheck__
    if not by_mro and _checker(r, classes, "__subclasscheck__") is None:
        return None
    found = _is_subclass(r, by_mro, kind, classes.real)
    return found if found is TRUE or not _may_disguise(r, kind) else None


def _is_subclass(r: Recorder, by_mro: bool, cls: type, base: type) -> Value:
    if by_mro:
        return boolean(r.is_subclass(cls, base))
    try:
        return boolean(r.ask(abc.ABCMeta.__subclasscheck__, base, cls))
    except Exception:
        raise Stop(stops.RAISES, "the test for a subclass") from None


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


@handles(abc.ABCMeta.__instancecheck__)
def _abstract_instance_check(r: Recorder, cls: Value, obj: Value, /) -> Result:
    if _checker(r, cls, "__subclasscheck__") is not abc.ABCMeta.__subclasscheck__:
        raise Stop(stops.UNKNOWN_CALL, "the test for an instance of this abstract class")
    return _instance_check(r, cls, obj, by_mro=False)


@handles(abc.ABCMeta.__subclasscheck__)
def _abstract_subclass_check(r: Recorder, base: Value, cls: Value, /) -> Value:
    if not issubclass(r.type_of(base), abc.ABCMeta) or not issubclass(r.type_of(cls), type):
        raise Stop(stops.RAISES, "issubclass of something that is no class")
    return _is_subclass(r, False, cls.real, base.real)


@handles(type.__instancecheck__)
def _instance_check(r: Recorder, cls: Value, obj: Value, /, *, by_mro: bool = True) -> Result:
    found = _is_subclass(r, by_mro, r.type_of(obj), r.pin(cls))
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
    given = tables.packed(args, kwargs)
    if new.real is not object.__new__:
        return r.run(protocols.construct, cls, *given)
    if init.real is object.__init__:
        return r.fail(cls.real, *args, **kwargs) if args or kwargs else _allocate(r, cls)
    return r.run(protocols.initialise, _allocate(r, cls), *given)


def can_allocate(new: Any) -> bool:
    owner = new.__self__
    if not issubclass(type(owner), type):
        return False
    return owner in _EMPTY_AT_FIRST or owner is tuple or issubclass(owner, BaseException)


_EMPTY_AT_FIRST = (object, dict, list, set, collections.deque, types.SimpleNamespace, FunctionBase)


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


@handles(checks.slot_names)
def _slot_names(r: Recorder, cls: Value, /) -> Value:
    names = checks.slot_names(r.pin(cls))
    r.guard_answer(names, checks.slot_names, r.entry_operand(cls))
    return Constant(names)
