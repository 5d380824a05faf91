"""Loads the call in a debug folder. It is the other half of `freezing`."""

from __future__ import annotations

import collections
import contextlib
import functools
import io
import pickle
import threading
import types
import weakref
from importlib import import_module
from pathlib import Path
from typing import Any

import torch

from magneto._torch import tensors
from magneto._torch.storages import span

__all__ = ["import_module"]

CALL_FILE = "call.pickle"
_WIDEST_ITEM = 16  # bytes
_weakly_held: list[Any] = []  # something of the program's held each of these


def thaw(folder: Path) -> Any:
    with open(folder / CALL_FILE, "rb") as file:
        return _Thawer(file).load()


class Missing:
    """Stands for an object that could not be saved."""

    def __init__(self, kind: str) -> None:
        self.kind = kind

    def __repr__(self) -> str:
        return f"<a {self.kind} that the debug folder lacks>"


class Uncompiled:
    """Stands for what a compiled callable holds."""

    def call(self, fn: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return fn(*args, **kwargs)


def itself(value: Any) -> Any:
    return value


def new_lock() -> Any:
    return threading.RLock()


class _Thawer(pickle.Unpickler):
    def persistent_load(self, pid: Any) -> Any:
        kind, length, number = pid
        if kind in ("list", "tuple"):
            return [number] * length if kind == "list" else (number,) * length
        text = f"{number:x}".rjust(length, "x")  # texts that differed still do
        return text if kind == "str" else (bytes if kind == "bytes" else bytearray)(text.encode())


def new_tensor(
    cls: type,
    shape: tuple[int, ...],
    strides: tuple[int, ...],
    dtype: torch.dtype,
    device: str,
    requires_grad: bool,
    is_leaf: bool,
    values: bytes | None,
) -> torch.Tensor:
    """Made-up numbers suit most uses: floats are small and positive, and indices are 0."""
    count = span(shape, strides)
    if dtype.is_floating_point or dtype.is_complex:
        memory = torch.empty(count, device=device).uniform_(0.01, 0.1).to(dtype)
    else:
        memory = torch.full((count,), dtype is torch.bool, dtype=dtype, device=device)
    tensor = memory.new_empty(0).set_(memory.untyped_storage(), 0, shape, strides)
    if values is not None:
        _write(tensor, torch.load(io.BytesIO(values), weights_only=True))
    made: torch.Tensor = tensors.make_subclass(cls, tensor, requires_grad)
    return made if is_leaf else made.clone()


def _write(tensor: torch.Tensor, values: torch.Tensor) -> None:
    once = tuple(slice(1 if stride == 0 else None) for stride in tensor.stride())
    tensor[once] = values[once]


def with_aliases(call: Any, places: list[tuple[torch.Tensor, int, int]]) -> Any:
    """Tensors that lay in one storage do so again, as far apart as they were."""
    groups = collections.defaultdict(list)
    with tensors.no_overrides():
        for tensor, storage, offset in places:
            groups[storage].append((tensor, offset * tensor.itemsize))
        for group in (each for each in groups.values() if len(each) > 1):
            start = min(at for _, at in group) // _WIDEST_ITEM * _WIDEST_ITEM
            end = max(at + span(x.shape, x.stride()) * x.itemsize for x, at in group)
            memory = torch.empty(end - start, dtype=torch.uint8, device=group[0][0].device)
            for tensor, at in group:
                layout = (at - start) // tensor.itemsize, tensor.shape, tensor.stride()
                moved = tensor.new_empty(0).set_(memory.untyped_storage(), *layout)
                _write(moved, tensor.detach())
                tensor.data = moved
    return call


def fill_tensor(tensor: torch.Tensor, state: Any) -> None:
    gradient, attributes = state
    with tensors.no_overrides():
        if gradient is not None:
            tensor.grad = gradient
    vars(tensor).update(attributes)


def array_like(shape: tuple[int, ...], dtype: str) -> Any:
    return import_module("numpy").zeros(shape, dtype)


def new_instance(native: Any, cls: type, *contents: Any) -> Any:
    if native is weakref.ref:
        _weakly_held.extend(contents)
        if contents[0] is None:
            contents = (Missing("dead object"),)
    return native.__new__(cls, *contents)


def new_foreign(kind: str, make: Any, arguments: tuple[Any, ...]) -> Any:
    try:
        return make(*arguments)
    except Exception:
        return Missing(kind)


def fill_foreign(instance: Any, recipe: tuple[Any, Any]) -> None:
    """As pickle would. A state that is refused, such as a generator's, leaves it as new."""
    state, fill = recipe
    with contextlib.suppress(Exception):
        if fill := fill or getattr(type(instance), "__setstate__", None):
            fill(instance, state)
        else:
            attributes, slots = state if type(state) is tuple else (state, {})
            fill_instance(instance, (object, attributes, slots, None))


def fill_instance(instance: Any, state: Any) -> None:
    native, attributes, slots, items = state
    if attributes:
        object.__getattribute__(instance, "__dict__").update(attributes)
    for name, value in slots.items():
        object.__setattr__(instance, name, value)
    if native is list or native is set:
        native.__init__(instance, items)
    else:
        for key, item in items or ():
            native.__setitem__(instance, key, item)


def new_class(
    metaclass: type, name: str, bases: tuple[type, ...], slots: tuple[str, ...] | None
) -> type:
    body = {} if slots is None else {"__slots__": slots}
    keywords = {"metaclass": metaclass}
    try:
        return types.new_class(name, bases, keywords, lambda space: space.update(body))
    except Exception:  # an `__init_subclass__` misses keywords, or attributes that come later

        class Undemanding:
            __slots__ = ()

            def __init_subclass__(cls) -> None: ...

        bases = Undemanding, *bases
        return types.new_class(name, bases, keywords, lambda space: space.update(body))


def new_enum(name: str, bases: tuple[type, ...], members: dict[str, Any]) -> type:
    return types.new_class(name, bases, None, lambda space: space.update(members))


def new_named_tuple(name: str, fields: tuple[str, ...], defaults: dict[str, Any]) -> type:
    return collections.namedtuple(name, fields, defaults=defaults.values())


def fill_class(cls: type, attributes: dict[str, Any]) -> None:
    for name, value in attributes.items():
        type.__setattr__(cls, name, value)


def native_type(name: str) -> Any:
    known = (each for each in vars(types).values() if isinstance(each, type))
    return next((each for each in known if each.__name__ == name), Missing(name))


def new_module(name: str) -> types.ModuleType:
    return types.ModuleType(name)


def new_function(code: types.CodeType, home: types.ModuleType, cells: Any) -> types.FunctionType:
    return types.FunctionType(code, vars(home), None, None, cells)


def fill_function(function: types.FunctionType, state: Any) -> None:
    writes, fields = state
    for module, name, value in writes:
        vars(module)[name] = value
    for name, value in fields.items():
        setattr(function, name, value)


def new_cell() -> types.CellType:
    return types.CellType()


def fill_cell(cell: types.CellType, contents: list[Any]) -> None:
    if contents:
        cell.cell_contents = contents[0]


def bind(function: Any, instance: Any) -> types.MethodType:
    return types.MethodType(function, instance)


def read_only(items: dict[Any, Any]) -> types.MappingProxyType[Any, Any]:
    return types.MappingProxyType(items)


def operator_named(name: str) -> Any:
    try:
        return functools.reduce(getattr, name.split("."), torch.ops)
    except AttributeError:
        return Missing(f"operator {name}")
