"""Getting and setting attributes, by CPython's rules for instances, classes and `super`."""

from __future__ import annotations

import collections
import ctypes
import functools
import threading
import types
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

from magneto._record import fields, lazy_imports, pure, sequences, stops, tables
from magneto._record.facts import is_immutable_class
from magneto._record.polyfills import protocols
from magneto._record.registry import GETTERS, SETTERS
from magneto._record.stops import Stop
from magneto._record.values import NONE, Bound, Constant, Input, Made, Result, Value
from magneto._torch import ambient, modules
from magneto._trace import effects, steps
from magneto._trace.checks import C_METHOD_TYPES, field_index

if TYPE_CHECKING:
    from magneto._record.recorder import Recorder

# One `__getattribute__`. It gives the attribute, a _Getter, or None if there is no such thing.
Finder = Callable[["Recorder", Value, type, str], Any]

CachedFunction = type(functools.cache(print))
InstanceMethod = type(vars(ambient.InferenceGuard)["__enter__"])
_TupleGetter = type(collections.namedtuple("_", "field").field)  # type: ignore[attr-defined]
_FIELD_TYPES = (types.MemberDescriptorType, types.GetSetDescriptorType)
_BOUND_AS_IS = (types.FunctionType, CachedFunction, type)  # by `classmethod`, on every version
_NOT_DATA = frozenset({types.FunctionType, staticmethod, classmethod, *C_METHOD_TYPES})
# Their C getters and setters only load and store.
_PLAIN_OWNERS = (types.FunctionType, types.CellType, BaseException, collections.deque, OSError)
_PLAIN_CLASS_FIELDS = ("__name__", "__qualname__", "__module__", "__mro__", "__bases__", "__doc__")
_OF_AN_OPERAND = "an attribute of a result that may be its own operand"
_GET_SLOT, _SET_SLOT = 58, 69  # Py_tp_getattro and Py_tp_setattro, of the stable ABI
_slot_of = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_int)(
    ("PyType_GetSlot", ctypes.pythonapi)
)


class _Getter(NamedTuple):
    """A call that gives the attribute, or may raise AttributeError."""

    callee: Value
    args: list[Value]


@functools.cache
def _is_generic(method: Any, slot: int) -> bool:
    """Whether this C `__getattribute__` or `__setattr__` behaves as that of `object`."""
    owner = method.__objclass__
    # A thread-local object differs only in which dict is its `__dict__`.
    return owner is threading.local or bool(_slot_of(owner, slot) == _slot_of(object, slot))


def _is_slot(method: Any, name: str) -> bool:
    return type(method) is types.WrapperDescriptorType and method.__name__ == name


def _special_getter(method: Value, obj: Value, name: str, *args: Value) -> _Getter:
    """A call of a method that was found on the object's type, whatever way it binds."""
    if type(method.real) is types.FunctionType:
        return _Getter(method, [obj, *args])
    rest = tables.packed(args, {})
    return _Getter(Constant(protocols.call_special), [obj, Constant(name), *rest])


def get(r: Recorder, obj: Value, name: str, default: Value | None = None) -> Result:
    cls = r.type_of(obj)
    if (finder := r.attribute_finders.get(id(cls))) is None:
        finder = r.attribute_finders[id(cls)] = _finder_for(r, cls)
    found = finder(r, obj, cls, name)
    if found is not None and type(found) is not _Getter:
        return found  # type: ignore[no-any-return]
    fallback = r.lookup(cls, "__getattr__")
    if found is None and fallback is not None:
        if fallback.real is modules.GETATTR and r.pin(fallback):
            if member := module_member(r, obj, name) or default:
                return member
        found, fallback = _Getter(Constant(protocols.fall_back), [obj, Constant(name)]), None
    if found is None:
        return default or r.fail(getattr, obj, Constant(name))
    if default is not None:
        return r.run(protocols.attribute_or, obj, Constant(name), default)
    if fallback is not None:
        arguments = sequences.new_tuple(found.args)
        return r.run(protocols.get_or_fall_back, found.callee, arguments, obj, Constant(name))
    return r.call(found.callee, found.args, {})


def _finder_for(r: Recorder, cls: type) -> Finder:
    """It holds for the whole segment, which cannot change a special method of a class."""
    method = r.lookup(cls, "__getattribute__")
    assert method is not None
    if _is_slot(method.real, "__getattribute__"):
        return _native_finder(method.real)
    return lambda r, obj, cls, name: _special_getter(
        method, obj, "__getattribute__", Constant(name)
    )


def get_natively(r: Recorder, method: Any, obj: Value, name: str) -> Result:
    """An explicit call of a C `__getattribute__`."""
    found = _native_finder(method)(r, obj, r.type_of(obj), name)
    if found is None:
        r.fail(method, obj, Constant(name))
    return _resolve(r, found)


def _resolve(r: Recorder, found: Any) -> Result:
    return r.call(found.callee, found.args, {}) if type(found) is _Getter else found  # type: ignore[no-any-return]


def _native_finder(method: Any) -> Finder:
    owner = method.__objclass__
    if owner is type or owner is type(ambient.InferenceGuard):  # pybind11's metaclass
        return _find_on_class
    if owner is super:
        return _find_by_super
    if owner is types.ModuleType:
        return _find_in_module
    if owner is types.MethodType:
        return _find_on_method
    return _find_on_instance if _is_generic(method, _GET_SLOT) else _find_on_other


def _find_on_method(r: Recorder, method: Value, cls: type, name: str) -> Any:
    if r.lookup(cls, name) is None or name == "__doc__":
        return _Getter(Constant(getattr), [method_parts(r, method)[0], Constant(name)])
    return _find_on_instance(r, method, cls, name)


def _find_on_other(r: Recorder, obj: Value, cls: type, name: str) -> Any:
    if cls in (types.GenericAlias, types.UnionType) and name in ("__args__", "__origin__"):
        r.pin(obj)
        return Constant(getattr(obj.real, name)) if hasattr(obj.real, name) else None
    raise Stop(stops.UNSUPPORTED, f"reading an attribute of a {cls.__name__}")


def _find_on_instance(r: Recorder, obj: Value, cls: type, name: str) -> Any:
    inherited = r.lookup(cls, name)
    if inherited is not None and _is_data_descriptor(r, inherited):
        return _describe(r, inherited, obj, cls)
    if inherited is None and (operand := obj.may_be_operand):
        if _find_on_instance(r, operand, r.type_of(operand), name):
            raise Stop(stops.UNSUPPORTED, _OF_AN_OPERAND)
    table = instance_table(r, obj, cls, create=False)
    if table is not None and (own := tables.find_name(r, table, name)):
        return own
    return inherited and _describe(r, inherited, obj, cls)


def _find_in_module(r: Recorder, module: Value, cls: type, name: str) -> Any:
    lazy_imports.settle_attribute(r, module, name)
    if type(module) is Constant and callable(found := vars(module.real).get(name)):
        return Constant(found)
    if found := _find_on_instance(r, module, cls, name):
        return found
    hook = tables.find_name(r, tables.model(r, tables.attributes(r, module)), "__getattr__")
    return hook and _Getter(hook, [Constant(name)])


def _find_on_class(r: Recorder, obj: Value, metaclass: type, name: str) -> Any:
    from_metaclass = r.lookup(metaclass, name)
    if from_metaclass is not None and _is_data_descriptor(r, from_metaclass):
        return _describe(r, from_metaclass, obj, metaclass)
    if (inherited := r.lookup(obj.real, name)) is not None:
        return _describe(r, inherited, None, obj.real)
    return from_metaclass and _describe(r, from_metaclass, obj, metaclass)


def _find_by_super(r: Recorder, proxy: Value, cls: type, name: str) -> Any:
    if type(proxy) is not Made:
        raise Stop(stops.UNSUPPORTED, "a `super` object from outside")
    after, obj = proxy.args
    start = proxy.real.__self_class__
    inherited = None if name == "__class__" else r.lookup(start, name, after.real)
    if inherited is None:
        return _find_on_instance(r, proxy, super, name)
    return _describe(r, inherited, None if obj.real is start else obj, start)


def _is_data_descriptor(r: Recorder, attribute: Value) -> bool:
    kind = r.type_of(attribute)
    if kind in _NOT_DATA or r.lookup(kind, "__get__") is None:
        return False
    return bool(r.lookup(kind, "__set__") or r.lookup(kind, "__delete__"))


def describe(r: Recorder, attribute: Value, obj: Value | None, cls: type) -> Result:
    """What a class attribute gives when it is read through an instance, or through the class."""
    found = _describe(r, attribute, obj, cls)
    if found is None:
        r.fail(type(attribute.real).__get__, attribute, obj or NONE)
    return _resolve(r, found)


def _describe(r: Recorder, attribute: Value, obj: Value | None, cls: type) -> Any:
    kind = r.type_of(attribute)
    if kind is types.ClassMethodDescriptorType:
        _check_owner(attribute, cls)
        return bound(attribute, Constant(cls))
    if obj is not None and (kind in C_METHOD_TYPES or kind in _FIELD_TYPES):
        _check_owner(attribute, type(obj.real))
    if kind is types.FunctionType or kind in C_METHOD_TYPES or kind is CachedFunction:
        return attribute if obj is None else bound(attribute, obj)
    if kind is InstanceMethod:  # pybind11's methods
        inner = Constant(r.pin(attribute).__func__)
        return inner if obj is None else bound(inner, obj)
    if kind is staticmethod:
        return fields.read(r, attribute, kind, "__func__")
    if kind is classmethod:
        function = fields.read(r, attribute, kind, "__func__")
        if function and (
            r.type_of(function) in _BOUND_AS_IS or not r.lookup(type(function.real), "__get__")
        ):
            if callable(function.real):
                return bound(function, Constant(cls))
    elif obj is None and kind in (property, _TupleGetter, *_FIELD_TYPES):
        return attribute
    elif obj is not None and kind is property:
        getter = fields.read(r, attribute, property, "fget")
        if getter and not r.is_object(getter, None):
            return _Getter(getter, [obj])
    elif obj is not None and kind is _TupleGetter:
        index = r.read(field_index(attribute.real), steps.CALL, field_index, attribute.step)
        return sequences.item(r, obj, r.pin(index))
    elif obj is not None and kind in _FIELD_TYPES:
        return _read_field(r, attribute, obj)
    getter = r.lookup(kind, "__get__")
    return attribute if getter is None else _Getter(getter, [attribute, obj or NONE, Constant(cls)])


def _check_owner(descriptor: Value, cls: type) -> None:
    if not type.__subclasscheck__(descriptor.real.__objclass__, cls):
        raise Stop(stops.RAISES, "a descriptor of another class")


def _identify(r: Recorder, descriptor: Value) -> tuple[type, str]:
    real = descriptor.real
    if not descriptor.fixed:
        # Holding the descriptor itself would keep its class alive.
        for name in ("__objclass__", "__name__"):
            r.pin(r.read(getattr(real, name), steps.ATTRIBUTE, descriptor.step, steps.Name(name)))
        descriptor.fixed = True
    return real.__objclass__, real.__name__


def _read_field(r: Recorder, descriptor: Value, obj: Value) -> Any:
    owner, name = _identify(r, descriptor)
    if type(obj) is Bound and name == "__self__":
        return obj.args[1]
    if handler := GETTERS.get(id(descriptor.real)):
        return handler(r, obj)
    if name == "__dict__":
        if owner is object and not r.type_of(obj).__dictoffset__:  # 3.15 shares one descriptor
            raise Stop(stops.RAISES, "reading __dict__")
        return tables.attributes(r, obj)
    if issubclass(owner, tuple):
        names: Any = getattr(owner, "__match_args__", ())
        if name in names:
            return sequences.item(r, obj, names.index(name))
    elif pure.is_scalar(obj.real) and not issubclass(owner, type) and is_immutable_class(owner):
        return r.compute(getattr, obj, Constant(name))
    elif (
        type(descriptor.real) is types.MemberDescriptorType
        or (issubclass(owner, _PLAIN_OWNERS) and name != "__weakref__")
        or (owner is type and name in _PLAIN_CLASS_FIELDS)
    ):
        return fields.read(r, obj, owner, name)
    if obj.fixed and name in ("__name__", "__qualname__", "__doc__", "__self__", "__objclass__"):
        return Constant(descriptor.real.__get__(obj.real))
    raise Stop(stops.UNSUPPORTED, f"reading {owner.__name__}.{name}")


def instance_table(r: Recorder, obj: Value, cls: type, create: bool = True) -> tables.Table | None:
    """None if the object has no `__dict__`, or if it is new and unless `create`, an empty one."""
    if obj.attributes is not None:
        return tables.model(r, obj.attributes)
    if not cls.__dictoffset__ and not issubclass(cls, threading.local):
        return None
    if not create and type(obj) is not Input and type(obj) is not Constant:
        return None
    if obj.may_be_operand:
        raise Stop(stops.UNSUPPORTED, _OF_AN_OPERAND)
    descriptor = r.lookup(cls, "__dict__")
    if descriptor is not None and r.type_of(descriptor) not in _FIELD_TYPES:
        raise Stop(stops.UNSUPPORTED, f"the class {cls.__name__}, which overrides __dict__,")
    return tables.model(r, tables.attributes(r, obj))


def module_member(r: Recorder, module: Value, name: str) -> Value | None:
    """A parameter, buffer or submodule, found as `nn.Module.__getattr__` does."""
    namespace = tables.model(r, tables.attributes(r, module))
    for table_name in modules.TABLES:
        table = tables.find_name(r, namespace, table_name)
        if table is None:
            continue
        if r.type_of(table) not in (dict, collections.OrderedDict):
            raise Stop(stops.UNSUPPORTED, "a member of a TorchScript module")
        if found := tables.find_name(r, tables.model(r, table), name):
            return found
    return None


def bound(function: Value, obj: Value) -> Bound:
    if type(function.real) in C_METHOD_TYPES:
        return Bound(effects.bind(function.real, obj.real), effects.bind, function, obj)
    method = Bound(types.MethodType(function.real, obj.real), types.MethodType, function, obj)
    method.fields = {"__func__": function, "__self__": obj}
    return method


def method_parts(r: Recorder, method: Value) -> tuple[Value, Value]:
    if type(method) is Bound:
        return method.args[0], method.args[1]
    if method.fields is None:
        # A method is immutable, and made anew whenever it is looked up: its identity is no use.
        method.fields = {
            name: r.read(getattr(method.real, name), steps.ATTRIBUTE, method.step, steps.Name(name))
            for name in ("__func__", "__self__")
        }
    return method.fields["__func__"], method.fields["__self__"]


def call_special(
    r: Recorder, obj: Value, name: str, args: list[Value], kwargs: dict[str, Value] | None = None
) -> Result | None:
    """Calls a method that is looked up on the type alone; None if there is none."""
    cls = r.type_of(obj)
    method = r.lookup(cls, name)
    if method is None:
        return None
    if type(method.real) is types.FunctionType or type(method.real) in C_METHOD_TYPES:
        return r.call(method, [obj, *args], kwargs or {})
    rest = tables.packed(args, kwargs or {})
    return r.run(protocols.call_special, obj, Constant(name), *rest)


def assign(r: Recorder, obj: Value, name: str, value: Value | None) -> Result:
    """Sets the attribute or, given None, deletes it."""
    hook = "__delattr__" if value is None else "__setattr__"
    arguments = [Constant(name)] if value is None else [Constant(name), value]
    method = r.lookup(r.type_of(obj), hook)
    assert method is not None
    if _is_slot(method.real, hook):
        return assign_natively(r, method.real, obj, name, value)
    call = _special_getter(method, obj, hook, *arguments)
    return r.run(protocols.call_for_effect, call.callee, sequences.new_tuple(call.args))


def assign_natively(r: Recorder, method: Any, obj: Value, name: str, value: Value | None) -> Result:
    cls = r.type_of(obj)
    given = [obj] if value is None else [obj, value]
    on_class = method.__objclass__ is type
    if on_class != issubclass(cls, type) or not (on_class or _is_generic(method, _SET_SLOT)):
        raise Stop(stops.UNSUPPORTED, f"setting an attribute of a {cls.__name__}")
    inherited = r.lookup(cls, name)
    if inherited is not None:
        kind = r.type_of(inherited)
        if kind in _FIELD_TYPES:
            return write_field(r, inherited, obj, value)
        if kind not in _NOT_DATA and (r.lookup(kind, "__set__") or r.lookup(kind, "__delete__")):
            setter = r.lookup(kind, "__delete__" if value is None else "__set__")
            if setter is None:
                raise Stop(stops.RAISES, f"setting {name}")
            return r.run(
                protocols.call_for_effect, setter, sequences.new_tuple([inherited, *given])
            )
    if on_class:
        return _assign_to_class(r, obj, name, value)
    table = instance_table(r, obj, cls)
    if table is None or (value is None and tables.find_name(r, table, name) is None):
        r.fail(method, obj, Constant(name), *given[1:])
    if value is None:
        tables.remove(r, table, Constant(name))
    else:
        tables.store(r, table, Constant(name), value)
    return NONE


def write_field(r: Recorder, descriptor: Value, obj: Value, value: Value | None) -> Result:
    _check_owner(descriptor, type(obj.real))
    owner, name = _identify(r, descriptor)
    if (handler := SETTERS.get(id(descriptor.real))) and value is not None:
        r.before_write(obj.birth)
        return handler(r, obj, value)
    plain = type(descriptor.real) is types.MemberDescriptorType or issubclass(owner, _PLAIN_OWNERS)
    if (
        not plain
        or name in ("__dict__", "__code__")
        or (name == "args" and not _is_tuple(r, value))
    ):
        raise Stop(stops.UNSUPPORTED, f"setting {owner.__name__}.{name}")
    if is_immutable_class(owner):  # C fields check the type, and some come back when deleted
        if value is None and owner is not types.CellType:
            raise Stop(stops.UNSUPPORTED, f"deleting {owner.__name__}.{name}")
        if value is not None and owner is not types.CellType:
            r.type_of(value)
    if value is None and fields.read(r, obj, owner, name) is None and owner is not types.CellType:
        r.fail(descriptor.real.__delete__, obj)
    fields.write(r, obj, owner, name, value)
    return NONE


def _is_tuple(r: Recorder, value: Value | None) -> bool:
    return value is not None and r.type_of(value) is tuple


def _assign_to_class(r: Recorder, cls: Value, name: str, value: Value | None) -> Value:
    special = name.startswith("__") and name.endswith("__")  # it changes the class's behaviour
    if value is None or special or is_immutable_class(cls.real) or r.has_read_mappingproxy:
        raise Stop(stops.UNSUPPORTED, f"changing {cls.real.__name__}.{name}")
    r.effect(type.__setattr__, cls, Constant(name), value)
    r.class_writes.setdefault(name, {})[cls.real] = value
    type.__setattr__(cls.real, name, value.real)
    return NONE
