"""For each kind of check, the memory that its outcome depends on.

A rule takes the watcher and the check's operands. It gives something that differs whenever that
memory does, or None if the check has to run on every call, as one with no rule does.
"""

from __future__ import annotations

import os
import types
from collections import OrderedDict
from collections.abc import Callable
from typing import Any

import torch

from magneto import _marks
from magneto._bytecode.instructions import Marker
from magneto._config import config
from magneto._guards.extension import native
from magneto._torch import function_marks, memory_layout, modules, tensors
from magneto._trace import checks, effects, steps
from magneto._trace.steps import Step, Weak

_NOTHING = 0  # the outcome follows from the operands' identities

_FROZEN_TYPES = frozenset(
    {types.NoneType, bool, int, float, complex, str, bytes, range, types.CodeType}
    | {Marker, torch.dtype, torch.device, types.MethodDescriptorType, types.WrapperDescriptorType}
)
_DICTS = (dict, OrderedDict)
_SEQUENCES = (list, tuple)


def is_frozen(value: Any) -> bool:
    """It cannot change, and holding it keeps nothing of the user's alive."""
    kind = type(value)
    if kind is tuple or kind is frozenset:
        return all(map(is_frozen, value))
    return type(kind) is type and kind in _FROZEN_TYPES


class Watcher:
    """Builds the snapshot for the checks that start from one object, its anchor."""

    def __init__(self, anchor: Any) -> None:
        self._kept: list[Any] = []
        self.snapshot = native.Snapshot(anchor, self._kept)
        self.found: dict[Step, Any] = {}
        self._frozen: set[int] = set()
        self._finalizers: dict[int, bool] = {}
        self._watch_life = _once(self.snapshot.watch_life)
        self._watch_type = _once(self.snapshot.watch_type)
        self.table = _once(self.snapshot.watch_dict)
        self.cls = _once(self.snapshot.watch_class)
        self.reach(anchor)

    def watch(self, step: Step, operands: list[Any], value: Any) -> bool:
        """Whether the snapshot can stand in for the check."""
        if step.expression == steps.CALL:
            rule, operands = _CALL_RULES.get(id(operands[0])), operands[1:]
        else:
            rule = _RULES.get(step.expression)
        if rule is None or step.keywords or (value is not None and self._has_finalizer(value)):
            return False
        for arg in step.args:
            if type(arg) is Weak:
                self._kept.append(arg.ref)
                self._watch_life(arg.ref)
        if (found := rule(self, *operands)) is None:
            return False
        if rule is _keys:
            self._freeze(value)  # the list is new, and only guards see it
        self.found[step] = found, _NOTHING if value is None else self.reach(value)
        return True

    def _has_finalizer(self, value: Any) -> bool:
        """While `__del__` runs, the object looks alive, and what held it may look unchanged."""
        kind = type(value)
        if id(kind) not in self._finalizers:
            self._finalizers[id(kind)] = checks.inherited(kind, "__del__") is not checks.ABSENT
        return self._finalizers[id(kind)]

    def reach(self, obj: Any) -> Any:
        """Another object may come to have the address of one that is not held."""
        if id(obj) in self._frozen or is_frozen(obj):
            self._freeze(obj)
            return _NOTHING
        return self._watch_type(obj)

    def _freeze(self, obj: Any) -> None:
        if id(obj) not in self._frozen:
            self._frozen.add(id(obj))
            self._kept.append(obj)

    def is_frozen(self, obj: Any) -> bool:
        return id(obj) in self._frozen or is_frozen(obj)

    def class_of(self, obj: Any) -> Any:
        self.reach(obj)  # only its type keeps the class alive
        return self.cls(type(obj))


def _once(watch: Callable[[Any], Any]) -> Callable[[Any], Any]:
    seen: dict[int, Any] = {}

    def watch_once(obj: Any) -> Any:
        key = id(obj)
        return seen[key] if key in seen else seen.setdefault(key, watch(obj))

    return watch_once


def _identities(w: Watcher, *operands: Any) -> Any:
    return _NOTHING


def _values(w: Watcher, value: Any, other: Any) -> Any:
    return _NOTHING if w.is_frozen(value) and w.is_frozen(other) else None


def _names(w: Watcher, listed: Any, names: list[str]) -> Any:
    return _NOTHING if w.is_frozen(listed) else None


def _entry(w: Watcher, table: Any, key: Any) -> Any:
    is_steady = type(key) is str or type(key) is type or w.is_frozen(key)
    return w.table(table) if is_steady else None


def _item(w: Watcher, container: Any, key: Any) -> Any:
    if type(container) in _DICTS:
        return _entry(w, container, key)
    if type(container) in _SEQUENCES and type(key) is int:
        return _NOTHING if w.is_frozen(container) else w.snapshot.watch_item(container, key)
    return None


def _membership(w: Watcher, container: Any, key: Any) -> Any:
    return _entry(w, container, key) if type(container) in _DICTS else _values(w, container, key)


def _length(w: Watcher, container: Any, *expected: Any) -> Any:
    if w.is_frozen(container):
        return _NOTHING
    if type(container) in _SEQUENCES:
        return w.snapshot.watch_length(container)
    return w.table(container) if type(container) in _DICTS else None


def _keys(w: Watcher, table: Any) -> Any:
    # An OrderedDict's order is no part of its version.
    return w.table(table) if type(table) is dict and all(map(is_frozen, table)) else None


def _namespace(w: Watcher, obj: Any) -> Any:
    getter = checks.inherited(type(obj), "__dict__")
    if type(getter) not in (types.GetSetDescriptorType, types.MemberDescriptorType):
        return None
    return _all(w.class_of(obj), w.snapshot.watch_namespace(obj))


def _attribute(w: Watcher, obj: Any, name: str) -> Any:
    kind, name = type(obj), str(name)
    if w.is_frozen(obj):
        is_stored = type(checks.inherited(kind, name)) is types.MemberDescriptorType
        return _NOTHING if is_stored else None
    if type(checks.inherited(kind, "__getattribute__")) is not types.WrapperDescriptorType:
        return None
    return _all(w.class_of(obj), w.snapshot.watch_field(obj, checks.inherited(kind, name)))


def _globals(w: Watcher, function: Any) -> Any:
    return _attribute(w, function, "__globals__")


def _field(w: Watcher, owner: type, name: str, obj: Any) -> Any:
    return _all(w.cls(owner), w.snapshot.watch_field(obj, checks.namespace_of(owner).get(name)))


def _tensor(w: Watcher, tensor: Any, spec: tensors.TensorSpec) -> Any:
    return w.snapshot.watch_tensor(tensor) if memory_layout.is_stored_plainly(spec) else None


def _class(w: Watcher, cls: Any, *details: Any) -> Any:
    return w.cls(cls)


def _subclass(w: Watcher, base: Any, cls: Any) -> Any:
    return w.cls(cls)


def _tables(w: Watcher, owner: dict[str, Any], read: Callable[[], list[Any]]) -> Any:
    version = w.table(owner)  # first, as another thread may replace a table
    tables = read()
    if not all(type(table) in _DICTS for table in tables):
        return None
    return _all(version, *map(w.table, tables))


def _hooks(w: Watcher, namespace: dict[str, Any]) -> Any:
    return _tables(w, namespace, lambda: modules.hook_tables(namespace))


def _global_hooks(w: Watcher, *operands: Any) -> Any:
    return _tables(w, modules.GLOBALS, modules.global_hook_tables)


def _mark(w: Watcher, function: Any, *expected: Any) -> Any:
    if "_dynamo" not in function_marks.TORCH_GLOBALS:
        w.table(function_marks.TORCH_GLOBALS)  # only imports change it, so it is never to blame
    found = [w.table(_marks.table), w.table(function_marks.dynamo_changes)]
    if type(function) is types.FunctionType:
        attributes = function.__dict__  # made on first use
        found += w.snapshot.watch_namespace(function), w.table(attributes)
    return _all(*found)


def _setting(w: Watcher) -> Any:
    variables = getattr(os.environ, "_data", None)
    return _all(w.table(config._chosen), w.table(variables)) if type(variables) is dict else None


def _all(*found: Any) -> Any:
    return None if None in found else found


_RULES: dict[str, Callable[..., Any]] = {
    steps.IS: _identities,
    steps.IS_NOT: _identities,
    steps.TYPE_IS: _identities,  # `reach` has seen to it
    steps.SAME_VALUE: _values,
    steps.EQUALS: _values,
    steps.NAMES_ARE: _names,
    steps.ITEM: _item,
    steps.HAS: _membership,
    steps.LACKS: _membership,
    steps.LENGTH: _length,
    steps.LENGTH_IS: _length,
    steps.TRUE: _length,
    steps.FALSE: _length,
    steps.NAMESPACE: _namespace,
    steps.ATTRIBUTE: _attribute,
    steps.GLOBALS: _globals,
    steps.TENSOR_IS: _tensor,
}

_CALL_RULES: dict[int, Callable[..., Any]] = {
    id(checks.distinct): _identities,
    id(checks.inherited): _class,
    id(checks.has_flag): _class,
    id(type.__subclasscheck__): _subclass,
    id(checks.dict_item): _entry,
    id(dict.__contains__): _entry,
    id(list): _keys,
    id(effects.instance_dict): _namespace,
    id(effects.read_field): _field,
    id(function_marks.has_kind): _mark,
    id(function_marks.substitute_of): _mark,
    id(function_marks.wants_compliant_operators): _setting,
    id(modules.has_no_hooks): _hooks,
    id(modules.has_no_global_hooks): _global_hooks,
}
