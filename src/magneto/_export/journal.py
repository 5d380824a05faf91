"""Puts back all that a recording has changed."""

from __future__ import annotations

import contextlib
import random
import sys
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch

from magneto._record.sequences import Items
from magneto._record.tables import Table
from magneto._torch import ambient, export_state, tensors
from magneto._trace import checks, effects


class _Noting(list[Any]):
    def __init__(self, note: Callable[[Any], None]) -> None:
        self._note = note

    def append(self, item: Any) -> None:
        self._note(item)
        super().append(item)


class Journal:
    """The recorder keeps its lists of outside objects here, so each is seen before it changes."""

    def __init__(self) -> None:
        self._undoing: list[Callable[[], Any]] = []
        self._storages: dict[int, list[torch.Tensor]] = {}  # of tensors yet to be written
        self.entries: dict[Table, Any] = {}  # as they were
        self.asked_layouts: set[int] = set()  # storages, of tensors whose strides the code read
        self.tables = _Noting(self._note_table)
        self.sequences = _Noting(self._note_sequence)
        self.tensors = _Noting(self._note_tensor)

    @contextlib.contextmanager
    def undoing(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            stack.callback(ambient.save_generators())
            stack.callback(random.setstate, random.getstate())
            if numpy := sys.modules.get("numpy.random"):
                stack.callback(numpy.set_state, numpy.get_state())
            stack.enter_context(export_state.keeping_modes())
            try:
                yield
            finally:
                with tensors.no_overrides():
                    while self._undoing:
                        self._undoing.pop()()

    def add(self, function: Callable[..., Any], *args: Any) -> None:
        self._undoing.append(partial(function, *args))

    def note_generator(self, obj: Any) -> None:
        """Does nothing unless it is a source of random numbers."""
        cls, numpy = type(obj), sys.modules.get("numpy.random")
        if cls is random.Random:
            self.add(obj.setstate, obj.getstate())
        elif cls is torch.Generator or (numpy and cls is numpy.RandomState):
            self.add(obj.set_state, obj.get_state())
        elif numpy and cls is numpy.Generator:
            self.add(setattr, obj.bit_generator, "state", obj.bit_generator.state)

    def _note_table(self, table: Table) -> None:
        base = table.base
        before = list(
            base.items(table.real) if issubclass(base, dict) else base.__iter__(table.real)
        )
        self.entries[table] = before
        self.add(_restore_table, table, before)

    def _note_sequence(self, items: Items) -> None:
        if items.base is not tuple:
            self.add(_restore_sequence, items, list(items.base.__iter__(items.real)))

    def note_field(self, owner: type, name: str, obj: Any) -> None:
        self.add(effects.write_field, owner, name, obj, effects.read_field(owner, name, obj))

    def note_class(self, cls: type, name: str) -> None:
        if name in (namespace := checks.namespace_of(cls)):
            self.add(type.__setattr__, cls, name, namespace[name])
        else:
            self.add(type.__delattr__, cls, name)

    def _note_tensor(self, value: Any) -> None:
        alias = value.content.example
        self._storages.setdefault(tensors.storage_id(alias), []).append(alias)
        self.add(export_state.tensor_restorer(value.real, alias))

    def before_writing(self, tensor: torch.Tensor) -> None:
        for alias in self._storages.pop(tensors.storage_id(tensor), ()):
            self.add(export_state.contents_restorer(alias))


def _restore_table(table: Table, before: list[Any]) -> None:
    if not (table.written or table.cleared):
        return
    base, real = table.base, table.real
    if base is set:
        set.clear(real)
        return set.update(real, before)
    # What native code has added meanwhile, as an import does, stays.
    known = table.written.union(key for key, _ in before)
    added = [(key, item) for key, item in base.items(real) if key not in known]
    if (
        [key for key in base.keys(real) if key not in table.written]
        != [key for key, _ in before + added if key not in table.written]
        or table.removed
        or table.cleared
    ):
        base.clear(real)
    for key in table.written.difference(key for key, _ in before):
        base.pop(real, key, None)
    for key, item in before + added:
        base.__setitem__(real, key, item)


def _restore_sequence(items: Items, before: list[Any]) -> None:
    if items.written:
        items.base.clear(items.real)
        items.base.extend(items.real, before)
