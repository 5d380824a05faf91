"""Arguments and results as nests of plain containers, and the way back.

A namedtuple becomes a tuple. A dict of any class, a dataclass, a module and any other object that
holds tensors become a dict.
"""

from __future__ import annotations

import copy
import dataclasses
import enum
import types
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch

from magneto._errors import ExportError
from magneto._export.fingerprints import fingerprint

_SCALARS = (type(None), bool, int, float, str)
_NEVER_OPENED = (type, types.ModuleType, types.FunctionType, types.MethodType, enum.Enum)


class Kind(enum.Enum):
    LEAF = enum.auto()  # a tensor, a number, a string or None
    OPAQUE = enum.auto()  # any other constant. Its plain form is None.
    SEQUENCE = enum.auto()
    MAPPING = enum.auto()
    OBJECT = enum.auto()
    MODULE = enum.auto()


class Leaf(NamedTuple):
    path: str
    route: tuple[tuple[Kind, Any], ...]  # each container's kind, and the key in it
    value: Any


@dataclasses.dataclass(eq=False)
class Form:
    """It holds none of the tensors, unless through a module."""

    kind: Kind
    cls: Any
    parts: dict[Any, Form] = dataclasses.field(default_factory=dict)
    attributes: dict[str, Any] = dataclasses.field(default_factory=dict)  # other than the parts
    settings: dict[str, Any] = dataclasses.field(default_factory=dict)  # as fingerprints
    constant: Any = None  # an opaque object, a string, a module or a dict's factory

    @staticmethod
    def of(value: Any, path: str = "", within: tuple[int, ...] = ()) -> Form:
        if id(value) in within:
            raise ExportError(f"{path} contains itself. Pass or return the tensors in it instead.")
        kind = _kind_of(value)
        form = Form(kind, type(value))
        for key, part in _parts(kind, value).items():
            form.parts[key] = Form.of(part, join(path, kind, key), (*within, id(value)))
        if kind in (Kind.OPAQUE, Kind.MODULE) or type(value) is str:
            form.constant = value
        elif isinstance(value, defaultdict):
            form.constant = value.default_factory
        elif kind is not Kind.LEAF:
            others = getattr(value, "__dict__", {}).items()
            form.attributes = {name: each for name, each in others if name not in form.parts}
        if kind is not Kind.LEAF:
            form.settings = form._settings_of(value)
        return form

    def leaf_forms(self) -> Iterator[Form]:
        if self.kind in (Kind.LEAF, Kind.OPAQUE):
            yield self
        for part in self.parts.values():
            yield from part.leaf_forms()

    def hide_text(self) -> None:
        """torch cannot load a program that gives a string."""
        for form in self.leaf_forms():
            if form.cls is str:
                form.kind = Kind.OPAQUE

    def leaves(self, value: Any, path: str = "", route: Any = ()) -> Iterator[Leaf]:
        """`value` is like the one that the form was made of, or is its plain form."""
        if self.kind in (Kind.LEAF, Kind.OPAQUE):
            if self.kind is Kind.OPAQUE and value is not None:
                self._check_settings(value, path)
            yield Leaf(path, route, value if self.kind is Kind.LEAF else None)
            return
        parts = self._parts_of(value, path)
        for key, form in self.parts.items():
            yield from form.leaves(
                parts[key], join(path, self.kind, key), (*route, (self.kind, key))
            )

    def _parts_of(self, value: Any, path: str) -> dict[Any, Any]:
        if type(value) is self.cls or getattr(value, "__class__", None) is self.cls:
            parts = _parts(self.kind, value)
            self._check_settings(value, path)
        elif isinstance(value, tuple | list if self.kind is Kind.SEQUENCE else dict):
            parts = _parts(Kind.SEQUENCE if self.kind is Kind.SEQUENCE else Kind.MAPPING, value)
        else:
            raise mismatch(path, f"a {self.cls.__name__}", f"a {type(value).__name__}")
        if parts.keys() != self.parts.keys() or (path and self._is_reordered(parts)):
            if self.kind is Kind.SEQUENCE:
                raise mismatch(path, f"{len(self.parts)} items", str(len(parts)))
            raise mismatch(path, f"the entries {list(self.parts)}", str(list(parts)))
        return parts

    def _is_reordered(self, parts: dict[Any, Any]) -> bool:
        return self.kind is Kind.MAPPING and list(parts) != list(self.parts)

    def _settings_of(self, value: Any) -> dict[str, Any]:
        """All that the program takes for constant about it."""
        if self.kind in (Kind.OPAQUE, Kind.MODULE):
            return {"": fingerprint(value, with_tensors=self.kind is Kind.OPAQUE)}
        every = getattr(value, "__dict__", {}).items()
        return {name: fingerprint(each) for name, each in every if name not in self.parts}

    def _check_settings(self, value: Any, path: str) -> None:
        found = self._settings_of(value)
        for name in self.settings | found:
            if self.settings.get(name) == found.get(name):
                continue
            if not name:
                same = f"a {self.cls.__name__} as it was in the export"
                raise mismatch(path, same, f"a {type(value).__name__} that differs")
            expected = f"{self.attributes.get(name)!r}, as in the export"
            raise mismatch(f"{path}.{name}", expected, repr(getattr(value, name, None)))

    def plain(self, leaves: Iterator[Any]) -> Any:
        if self.kind in (Kind.LEAF, Kind.OPAQUE):
            return next(leaves)
        parts = {key: form.plain(leaves) for key, form in self.parts.items()}
        if self.kind is not Kind.SEQUENCE:
            return parts
        return (list if issubclass(self.cls, list) else tuple)(parts.values())

    def rebuilt(self, leaves: Iterator[Any]) -> Any:
        """An object of the original class, with these leaves. None of its own code runs."""
        if self.kind in (Kind.LEAF, Kind.OPAQUE):
            leaf = next(leaves)
            if self.cls in (float, bool) and isinstance(leaf, torch.Tensor):
                return leaf.item()
            return leaf if self.kind is Kind.LEAF else self.constant
        parts = {key: form.rebuilt(leaves) for key, form in self.parts.items()}
        if self.kind is Kind.MODULE:
            return _module_with(self.constant, parts)
        made = _NEW[self.kind](self.cls, parts)
        if isinstance(made, defaultdict):
            made.default_factory = self.constant
        if self.attributes or (self.kind is Kind.MAPPING and dataclasses.is_dataclass(self.cls)):
            vars(made).update(self.attributes)
            if self.kind is Kind.MAPPING:  # such a dict has its entries as attributes too
                vars(made).update({key: parts[key] for key in parts if type(key) is str})
        return made


def mismatch(path: str, expected: str, found: str) -> ValueError:
    return ValueError(f"Wrong input for {path}: expected {expected}, but got {found}.")


def join(path: str, kind: Kind, key: Any) -> str:
    if not path:
        return str(key)
    return f"{path}.{key}" if kind in (Kind.OBJECT, Kind.MODULE) else f"{path}[{key!r}]"


def _kind_of(value: Any) -> Kind:
    if isinstance(value, torch.Tensor) or type(value) in _SCALARS:
        return Kind.LEAF
    if isinstance(value, tuple | list):
        return Kind.SEQUENCE
    if isinstance(value, dict):
        return Kind.MAPPING
    if isinstance(value, torch.nn.Module):
        return Kind.MODULE
    is_open = holds_tensors(value) and not isinstance(value, deque)
    return Kind.OBJECT if is_open else Kind.OPAQUE


def holds_tensors(value: Any, seen: set[int] | None = None) -> bool:
    seen = set() if seen is None else seen
    if isinstance(value, torch.Tensor):
        return True
    if type(value) in _SCALARS or isinstance(value, _NEVER_OPENED) or id(value) in seen:
        return False
    seen.add(id(value))
    if isinstance(value, tuple | list | dict | deque):
        parts = value.values() if isinstance(value, dict) else value
    else:
        parts = _attributes(value).values()
    return any(holds_tensors(part, seen) for part in parts)


def _attributes(value: Any) -> dict[str, Any]:
    found = dict(getattr(value, "__dict__", {}))
    for cls in type(value).__mro__:
        for name, slot in vars(cls).items() if "__slots__" in vars(cls) else ():
            if type(slot) is types.MemberDescriptorType and hasattr(value, name):
                found[name] = slot.__get__(value)
    return found


def _parts(kind: Kind, value: Any) -> dict[Any, Any]:
    if kind is Kind.SEQUENCE:
        return dict(enumerate(value))
    if kind is Kind.MAPPING:
        return dict(value.items())
    if kind is Kind.MODULE:
        return {name: table[key] for name, table, key in tensor_slots(value)}
    if kind is not Kind.OBJECT:
        return {}
    fields = [each.name for each in dataclasses.fields(value)] if _is_record(value) else ()
    attributes = _attributes(value)
    every = {name: attributes[name] for name in fields if name in attributes} | attributes
    # A number may count what the tensors hold, as a cache's length does.
    return {
        name: part
        for name, part in every.items()
        if name in fields
        or type(part) in (int, float)
        or holds_tensors(part)
        or name not in getattr(value, "__dict__", ())
    }


def _is_record(value: Any) -> bool:
    return dataclasses.is_dataclass(type(value))


def tensor_slots(module: torch.nn.Module) -> Iterator[tuple[str, dict[str, Any], str]]:
    """The full name of each parameter, buffer and plain tensor, with the dict and key for it."""
    for prefix, owner in module.named_modules(remove_duplicate=False):
        for table in (owner._parameters, owner._buffers, vars(owner)):
            for key, tensor in list(table.items()):
                if isinstance(tensor, torch.Tensor):
                    yield f"{prefix}.{key}" if prefix else key, table, key


def _module_with(module: torch.nn.Module, tensors: dict[str, Any]) -> torch.nn.Module:
    own = (table[key] for _, table, key in tensor_slots(module))
    made = copy.deepcopy(module, {id(tensor): tensor for tensor in own})
    for name, table, key in tensor_slots(made):
        table[key] = tensors[name]
    return made


def _new_sequence(cls: Any, parts: dict[Any, Any]) -> Any:
    if issubclass(cls, list):
        list.extend(made := list.__new__(cls), parts.values())
        return made
    if cls is torch.Size or hasattr(cls, "n_fields"):  # which C defines
        return cls(parts.values())
    return tuple.__new__(cls, parts.values())


def _new_mapping(cls: Any, parts: dict[Any, Any]) -> Any:
    base: Any = OrderedDict if issubclass(cls, OrderedDict) else dict
    made = base.__new__(cls)
    for key, part in parts.items():
        base.__setitem__(made, key, part)
    return made


def _new_object(cls: Any, parts: dict[Any, Any]) -> Any:
    made = types.SimpleNamespace() if cls is types.SimpleNamespace else object.__new__(cls)
    for name, part in parts.items():
        object.__setattr__(made, name, part)
    return made


_NEW: dict[Kind, Callable[[Any, dict[Any, Any]], Any]] = {
    Kind.SEQUENCE: _new_sequence,
    Kind.MAPPING: _new_mapping,
    Kind.OBJECT: _new_object,
}
