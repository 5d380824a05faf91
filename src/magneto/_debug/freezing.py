"""Pickles a call for a debug folder, so that it can be made again without the user's files.

The user's functions and classes go in by value. None of their code runs, not even a `__reduce__`.
Unless `real`, tensors, arrays and text are left out, and `thawing` makes up others like them.
"""

from __future__ import annotations

import enum
import io
import logging
import marshal
import pickle
import re
import sys
import threading
import weakref
from collections import OrderedDict
from types import (
    BuiltinFunctionType,
    CellType,
    CodeType,
    FunctionType,
    GetSetDescriptorType,
    MappingProxyType,
    MemberDescriptorType,
    MethodType,
    ModuleType,
)
from typing import Any, NamedTuple

import torch

from magneto._debug import thawing
from magneto._debug.origins import global_names, is_users
from magneto._tiers import names
from magneto._torch import dispatch, tensors
from magneto._torch.storages import storage_id

_MOST_OBJECTS = 500_000
_MOST_BYTES, _MOST_REAL_BYTES = 16 << 20, 1 << 30
_MOST_NUMBERS = 32  # in a list; more are data, such as tokens
# Or the subscripts of `einsum` and its like.
_NAME = re.compile(r"[\w.,<>:-]{0,64}|[\w.,() ]{1,64}->[\w.,() ]{0,64}", re.ASCII)
_MOST_DIGITS_IN_A_NAME = 4
_ON_THE_HEAP, _SEALED = 1 << 9, 3 << 7  # flags of a class; only an extension can seal one
_CONTAINERS = (OrderedDict, dict, list, set, frozenset, tuple)
_LOCKS = (type(threading.Lock()), type(threading.RLock()))
_SCALARS = (str, bytes, int, float, complex)
_NOT_A_CLASSES_OWN = ("__dict__", "__weakref__", "__slots__", "_abc_impl", "__annotate_func__")

Reduction = tuple[Any, ...]


class TooLarge(Exception):
    """There is no room for the call in a debug folder."""


def freeze(call: Any, real: bool) -> tuple[bytes, list[str]]:
    """Also gives the kinds of objects that could not be kept."""
    file = _Bounded(_MOST_REAL_BYTES if real else _MOST_BYTES)
    freezer = _Freezer(file, real)
    with tensors.no_overrides():
        freezer.dump(_Whole(call))
    return file.getvalue(), sorted(freezer.missing)


class _Whole(NamedTuple):
    call: Any


class _Bounded(io.BytesIO):
    def __init__(self, room: int) -> None:
        self._room = room

    def write(self, data: Any, /) -> int:
        if self.tell() + memoryview(data).nbytes > self._room:
            raise TooLarge(f"it takes over {self._room >> 20} MB")
        return super().write(data)


def _attribute(cls: type, name: str) -> Any:
    """As `getattr`, past any metaclass."""
    return type.__dict__[name].__get__(cls)


def _users_module(name: Any) -> bool:
    return name not in sys.modules or is_users(sys.modules[name])


def _is_importable(value: Any, module: Any, qualname: str) -> bool:
    if type(module) is not str or _users_module(module):
        return False
    found = sys.modules[module]
    for part in qualname.split("."):
        if not issubclass(type(found), type | ModuleType) or part not in vars(found):
            return False
        found = vars(found)[part]
    return found is value


def _is_importable_class(cls: type) -> bool:
    return _is_importable(cls, _attribute(cls, "__module__"), _attribute(cls, "__qualname__"))


def _is_plain(cls: type) -> bool:
    """Whether its instances hold nothing that Python cannot see."""
    flags, new = _attribute(cls, "__flags__"), _attribute(cls, "__dict__").get("__new__")
    return flags & (_ON_THE_HEAP | _SEALED) == _ON_THE_HEAP and type(new) is not BuiltinFunctionType


def _is_named(cls: type, module: str, name: str) -> bool:
    return (_attribute(cls, "__module__"), _attribute(cls, "__name__")) == (module, name)


def _instance_dict(value: Any) -> dict[str, Any]:
    for cls in _attribute(type(value), "__mro__"):
        reader = _attribute(cls, "__dict__").get("__dict__")
        if type(reader) in (GetSetDescriptorType, MemberDescriptorType):
            return dict(reader.__get__(value))
    return {}


class _Freezer(pickle.Pickler):
    def __init__(self, file: io.BytesIO, real: bool) -> None:
        super().__init__(file)
        self._real, self._room = real, _MOST_OBJECTS
        self._own: dict[int, Any] = {}  # text and bytes that are no data of the user's
        self._texts: dict[str | bytes, int] = {}
        self._modules: dict[int, ModuleType] = {}  # stand-ins, by the id of a function's globals
        self._places: list[tuple[torch.Tensor, int | None, int]] = []  # with storage and offset
        self.missing: set[str] = set()

    def _as_it_is(self, value: Any) -> Any:
        self._own[id(value)] = value
        return value

    def persistent_id(self, obj: Any) -> Any:
        self._room -= 1
        if self._room < 0:
            raise TooLarge(f"it has over {_MOST_OBJECTS} objects")
        kind = type(obj)
        if self._real or id(obj) in self._own:
            return None
        if kind is str and _NAME.fullmatch(obj):
            if sum(map(str.isdigit, obj)) <= _MOST_DIGITS_IN_A_NAME:
                return None
        if kind is str or kind is bytes:
            return kind.__name__, len(obj), self._texts.setdefault(obj, len(self._texts))
        if kind is bytearray:
            return kind.__name__, len(obj), 0
        if kind in (list, tuple) and len(obj) > _MOST_NUMBERS:
            if type(obj[0]) in (int, float) and all(type(each) is type(obj[0]) for each in obj):
                return kind.__name__, len(obj), type(obj[0])()
        return None

    def reducer_override(self, obj: Any) -> Any:
        try:
            return self._reduce(obj)
        except (TooLarge, RecursionError):
            raise
        except Exception:
            kind = _attribute(type(obj), "__qualname__")
            self.missing.add(kind)
            return thawing.Missing, (self._as_it_is(kind),)

    def _reduce(self, value: Any) -> Any:
        kind = type(value)
        if kind is _Whole:  # the list fills while the call is pickled
            return thawing.with_aliases, (value.call, self._places)
        if issubclass(kind, type):
            return self._class(value)
        if kind is FunctionType:
            return self._function(value)
        if issubclass(kind, ModuleType):
            return self._module(value)
        if issubclass(kind, torch.Tensor):
            return self._tensor(value)
        if kind is CodeType:
            return marshal.loads, (self._as_it_is(marshal.dumps(value)),)
        if kind is CellType:
            return _with_state(thawing.new_cell, (), _contents(value), thawing.fill_cell)
        if kind is MethodType:
            return thawing.bind, (value.__func__, value.__self__)
        if kind is staticmethod or kind is classmethod:
            return kind, (value.__func__,)
        if kind is property:
            return kind, (value.fget, value.fset, value.fdel)
        if kind is MappingProxyType:
            return thawing.read_only, (dict(value),)
        if issubclass(kind, enum.Enum):
            return getattr, (kind, self._as_it_is(vars(value)["_name_"]))
        if dispatch.is_operator(value):
            return thawing.operator_named, (self._as_it_is(str(value)),)
        if _is_named(kind, "numpy", "ndarray") and not self._real:
            return thawing.array_like, (value.shape, self._as_it_is(value.dtype.str))
        if kind in _LOCKS:
            return thawing.new_lock, ()
        if issubclass(kind, logging.Logger):
            return logging.getLogger, (self._as_it_is(_instance_dict(value)["name"]),)
        # Traced code steps past a compiled callable, so its traces can stay behind.
        if _is_named(kind, "magneto._api.request", "Compilation"):
            return thawing.Uncompiled, ()
        if "_magneto_base" in _attribute(kind, "__dict__"):
            return thawing.itself, (object.__getattribute__(value, "_orig_mod"),)
        bases = _attribute(kind, "__mro__")
        native = next(each for each in bases if each is object or not _is_plain(each))
        if native in (object, weakref.ref, *_CONTAINERS, *_SCALARS):
            return self._instance(value, native)
        if any(_is_plain(each) and _users_module(each.__module__) for each in bases):
            raise TypeError  # only its own code knows how to save it
        if callable(value):
            try:
                return names.find, (self._as_it_is(names.name_of(value)),)
            except names.NotPortable:
                pass
        reduction = value.__reduce_ex__(pickle.DEFAULT_PROTOCOL)
        if type(reduction) is not str:
            return self._foreign(kind, *reduction)
        if _users_module(getattr(value, "__module__", None) or "builtins"):
            return thawing.itself, (value.__wrapped__,)  # as `functools.cache` has it
        return NotImplemented

    def _foreign(self, kind: type, make: Any, arguments: tuple[Any, ...], *rest: Any) -> Reduction:
        """A library's own recipe may refuse made-up data. That must not cost the whole call."""
        if any(_is_named(each, "numpy", "number") for each in _attribute(kind, "__mro__")):
            self._as_it_is(arguments[-1])  # the bytes of the number
        state, items, pairs, fill = (*rest, None, None, None, None)[:4]
        made = self._as_it_is(_attribute(kind, "__qualname__")), make, arguments
        state = None if state is None else (state, fill)
        return thawing.new_foreign, made, state, items, pairs, thawing.fill_foreign

    def _instance(self, value: Any, native: Any) -> Reduction:
        kind = type(value)
        slots = {}
        for cls in _attribute(kind, "__mro__"):
            for name, reader in _attribute(cls, "__dict__").items() if _is_plain(cls) else ():
                if type(reader) is MemberDescriptorType:
                    try:
                        slots[name] = reader.__get__(value)
                    except AttributeError:
                        continue
        fixed: tuple[Any, ...] = ()
        items = None
        if native in (OrderedDict, dict):
            items = list(native.items(value))
        elif native in (list, set):
            items = list(native.__iter__(value))
        elif native in _CONTAINERS:
            fixed = (list(native.__iter__(value)),)
        elif native is weakref.ref:
            fixed = (native.__call__(value),)
        elif native is not object:
            fixed = native.__getnewargs__(value)
        attributes = _instance_dict(value)
        for name in attributes:
            self._as_it_is(name)
        state = native, attributes, slots, items
        return _with_state(
            thawing.new_instance, (native, kind, *fixed), state, thawing.fill_instance
        )

    def _class(self, cls: Any) -> Any:
        if _is_importable_class(cls) or cls in (type(None), type(...), type(NotImplemented)):
            return NotImplemented
        name, bases = self._as_it_is(_attribute(cls, "__name__")), _attribute(cls, "__bases__")
        if not _is_plain(cls):
            return thawing.native_type, (name,)
        own = dict(_attribute(cls, "__dict__"))
        slots = [key for key, each in own.items() if type(each) is MemberDescriptorType]
        if issubclass(cls, enum.Enum):
            members = {key: vars(each)["_value_"] for key, each in own["_member_map_"].items()}
            kept = {
                k: v for k, v in own.items() if type(v) in (FunctionType, property) and k[0] != "_"
            }
            return _with_state(thawing.new_enum, (name, bases, members), kept, thawing.fill_class)
        if issubclass(cls, tuple) and "_fields" in own:
            return thawing.new_named_tuple, (name, own["_fields"], own["_field_defaults"])
        kept = {k: v for k, v in own.items() if k not in (*slots, *_NOT_A_CLASSES_OWN)}
        kept["__qualname__"] = _attribute(cls, "__qualname__")
        for key in kept:
            self._as_it_is(key)
        extras = [key for key in ("__dict__", "__weakref__") if key in own]
        layout = (*slots, *extras) if "__slots__" in own else None
        made = type(cls), name, bases, layout
        return _with_state(thawing.new_class, made, kept, thawing.fill_class)

    def _function(self, function: FunctionType) -> Any:
        if _is_importable(function, function.__module__, function.__qualname__):
            return NotImplemented
        space, code = function.__globals__, function.__code__
        home = sys.modules.get(space.get("__name__", ""))
        used = global_names(code)
        writes: list[tuple[Any, str, Any]] = []
        if home is None or vars(home) is not space:
            home = self._modules.setdefault(id(space), ModuleType("<no module>"))
        if vars(home) is not space or is_users(home):
            self._gather(home, space, used, writes, set())
        for cell in function.__closure__ or ():
            for held in _contents(cell):
                if type(held) is ModuleType and is_users(held):
                    self._gather(held, vars(held), used, writes, set())
        fields = ("__defaults__", "__kwdefaults__", "__dict__", "__qualname__", "__module__")
        state = writes, {name: getattr(function, name) for name in fields}
        made = code, home, function.__closure__
        return _with_state(thawing.new_function, made, state, thawing.fill_function)

    def _gather(
        self, home: Any, space: dict[str, Any], used: set[str], writes: list[Any], seen: set[int]
    ) -> None:
        """Only what the code names is taken from a module of the user's."""
        seen.add(id(space))
        for name in sorted(used.intersection(space) - {"__builtins__"}):
            writes.append((home, self._as_it_is(name), held := space[name]))
            if type(held) is ModuleType and is_users(held) and id(vars(held)) not in seen:
                self._gather(held, vars(held), used, writes, seen)

    def _module(self, module: ModuleType) -> Reduction:
        name = self._as_it_is(_instance_dict(module)["__name__"])
        if sys.modules.get(name) is module and not is_users(module):
            return thawing.import_module, (name,)
        return thawing.new_module, (name,)

    def _tensor(self, tensor: torch.Tensor) -> Reduction:
        if dispatch.is_wrapper_subclass(tensor) or not tensors.is_ordinary(tensor):
            raise TypeError
        values = None
        if self._real and not tensor.is_meta:
            if tensor.nbytes > _MOST_REAL_BYTES:
                raise TooLarge(f"a tensor takes over {_MOST_REAL_BYTES >> 20} MB")
            torch.save(tensor.detach().to("cpu", copy=True), file := io.BytesIO())
            values = file.getvalue()
        if not tensor.is_meta and tensor.numel():
            self._places.append((tensor, storage_id(tensor), int(tensor.storage_offset())))
        layout = tuple(tensor.shape), tensor.stride(), tensor.dtype, str(tensor.device)
        made = type(tensor), *layout, tensor.requires_grad, tensor.is_leaf, values
        state = (tensor.grad if tensor.is_leaf else None), _instance_dict(tensor)
        return _with_state(thawing.new_tensor, made, state, thawing.fill_tensor)


def _with_state(make: Any, arguments: tuple[Any, ...], state: Any, fill: Any) -> Reduction:
    """The object exists before its state is read, so that the state may refer to it."""
    return make, arguments, state, None, None, fill


def _contents(cell: CellType) -> list[Any]:
    try:
        return [cell.cell_contents]
    except ValueError:
        return []
