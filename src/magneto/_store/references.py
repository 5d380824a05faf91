"""The objects that a stored segment knows by identity, and their counterparts in a new process.

The pairing is one to one, keeps fingerprints, and keeps the links between objects: a class's bases,
an object's class, a code object's constants. So the recorder could not tell the two sets apart.
"""

from __future__ import annotations

import enum
import re
import types
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple, TypeVar

from torch.jit import ScriptFunction

from magneto._store import fingerprints, paths
from magneto._store.fingerprints import Unsavable, fingerprint, is_alias, is_class, title
from magneto._store.paths import Move
from magneto._torch import tensors
from magneto._trace.checks import mro_of


class Reference(NamedTuple):
    title: str
    fingerprint: bytes
    path: tuple[str | int, tuple[Move, ...]] | None  # from a module, or from another reference
    by_guard: bool  # it may be whatever its first guard finds
    is_class: bool
    links: list[tuple[Move, int]]


class Mismatch(LookupError):
    """The segment is not for this call."""


class References:
    """The table, as it is written."""

    def __init__(self) -> None:
        self.table: list[Reference] = []
        self.codes: list[types.CodeType] = []
        self._indices: dict[int, int] = {}
        self._objects: list[Any] = []  # so that no id is used twice
        self._constants: dict[int, tuple[types.CodeType, int]] = {}

    def note_code(self, code: types.CodeType) -> None:
        """From now on, its constants can be referred to."""
        self.codes.append(code)
        for position, constant in enumerate(code.co_consts):
            if id(constant) not in self._constants:
                self._constants[id(constant)] = code, position
                if type(constant) is types.CodeType:
                    self.note_code(constant)

    def is_constant_of_code(self, obj: Any) -> bool:
        return id(obj) in self._constants

    def index(self, obj: Any, is_linked: bool = False) -> int:
        if id(obj) in self._indices:
            return self._indices[id(obj)]
        holder = self._constants.get(id(obj))
        path = paths.Path(holder[0], (("constant", holder[1]),)) if holder else paths.path_to(obj)
        by_guard = _may_be_found_by_guard(obj, path is not None)
        if path is None and not (by_guard or is_linked):
            raise Unsavable(f"it holds {title(obj)}, which has no name")
        reference = Reference(title(obj), fingerprint(obj), None, by_guard, is_class(obj), [])
        index = self._indices[id(obj)] = len(self.table)
        self._objects.append(obj)
        self.table.append(reference)
        if path is not None:
            start = path.start if type(path.start) is str else self.index(path.start)
            self.table[index] = reference._replace(path=(start, path.moves))
        if holder:
            self.table[self.index(holder[0])].links.append((("constant", holder[1]), index))
        if is_class(obj):
            for position, base in enumerate(mro_of(obj)):
                if base is not obj:
                    reference.links.append((("base", position), self.index(base)))
        if type(obj) is ScriptFunction and (source := tensors.script_source(obj)):
            reference.links.append((("script source", None), self.index(source, is_linked=True)))
        if is_alias(obj):
            for position, argument in enumerate(obj.__args__):
                reference.links.append((("argument", position), self.index(argument)))
            if hasattr(obj, "__origin__"):
                reference.links.append((("field", "__origin__"), self.index(obj.__origin__)))
        if is_class(obj) or issubclass(type(obj), enum.Enum):
            reference.links.append((("type", None), self.index(type(obj))))
        return index

    def check_order(self, uses: Iterable[tuple[int, bool]]) -> None:
        """Each use says whether a guard finds the object there. All must be found in time."""
        found: set[int] = set()

        def find(index: int, is_given: bool) -> None:
            if index in found:
                return
            reference = self.table[index]
            if not is_given:
                if reference.path is None:
                    raise Unsavable(f"it holds {reference.title}, which has no name")
                if type(start := reference.path[0]) is int:
                    find(start, False)
            found.add(index)
            for _, linked in reference.links:
                find(linked, True)

        for index, is_guarded in uses:
            find(index, is_guarded and self.table[index].by_guard)


def _may_be_found_by_guard(obj: Any, has_path: bool) -> bool:
    kind = type(obj)
    if is_class(obj):  # those that the recorder knows by identity are only ever found by name
        return not (has_path and fingerprints.is_known_package(fingerprints.module_name(obj)))
    if is_alias(obj) or kind is TypeVar:
        return not has_path
    return kind in (types.CodeType, re.Pattern, ScriptFunction) or issubclass(kind, enum.Enum)


class Pairing:
    """The table, as it is read."""

    def __init__(self, table: Sequence[Reference]) -> None:
        self.table = table
        self.found: dict[int, Any] = {}
        self._taken: set[int] = set()

    def offer(self, index: int, obj: Any) -> None:
        """A guard has found this where the referent was."""
        if index not in self.found and self.table[index].by_guard:
            self._pair(index, obj)

    def get(self, index: int) -> Any:
        if index not in self.found:
            if (path := self.table[index].path) is None:
                raise Mismatch(self.table[index].title)
            start = paths.module_named(path[0]) if isinstance(path[0], str) else self.get(path[0])
            self._pair(index, paths.follow(start, path[1]))
        return self.found[index]

    def _pair(self, index: int, obj: Any) -> None:
        reference = self.table[index]
        if index in self.found:
            if self.found[index] is not obj:
                raise Mismatch(reference.title)
            return
        if id(obj) in self._taken or title(obj) != reference.title:
            raise Mismatch(f"it found {title(obj)} for {reference.title}")
        if fingerprint(obj) != reference.fingerprint:
            raise Mismatch(f"{reference.title} has been edited")
        self.found[index] = obj
        self._taken.add(id(obj))
        for move, linked in reference.links:
            self._pair(linked, paths.follow(obj, (move,)))
