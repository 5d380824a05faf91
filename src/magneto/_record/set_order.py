"""Notes where the order of a set can show. It follows from hashes, which differ by process."""

from __future__ import annotations

from types import CellType
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from magneto._record.recorder import Recorder

_POLYFILLS = "magneto._record.polyfills."


def note(r: Recorder, members: Any) -> None:
    if len(items := _items(members)) > 1 and not _is_lost(r, members, items):
        r.premises.note_order(members)


def _items(members: Any) -> list[Any]:
    base: Any = set if issubclass(type(members), set) else frozenset
    return list(base.__iter__(members))


def _is_lost(r: Recorder, members: Any, items: list[Any]) -> bool:
    """Whether the running polyfill gives the same result for any order."""
    for frame in reversed(r.frames):
        module = dict.get(frame.function.real.__globals__, "__name__")
        if module == f"{_POLYFILLS}sets" and frame is r.frames[-1]:
            return True  # each gives a set or a truth value
        if module == f"{_POLYFILLS}builtins" and frame.routine.code.co_name == "_sorted":
            iterable, key = (each.real for each in frame.locals[:2])
            key = key.cell_contents if type(key) is CellType else key
            return iterable is members and key is None and {*map(type, items)} == {str}
        if not (type(module) is str and module.startswith(_POLYFILLS)):
            break
    return False
