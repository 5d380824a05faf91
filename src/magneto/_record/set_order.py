"""Notes where the order of a set can show. It follows from hashes, which differ by process."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from magneto._record.recorder import Recorder


def note(r: Recorder, members: Any) -> None:
    base: Any = set if issubclass(type(members), set) else frozenset
    if base.__len__(members) > 1 and not _is_lost(r, base.__iter__(members)):
        r.premises.note_order(members)


def _is_lost(r: Recorder, members: Any) -> bool:
    """Whether the running polyfill gives the same result for any order."""
    if not r.frames:
        return False
    frame = r.frames[-1]
    module = dict.get(frame.function.real.__globals__, "__name__")
    if module == "magneto._record.polyfills.builtins" and frame.routine.code.co_name == "_sorted":
        key = frame.locals[frame.routine.slot_names.index("key")]
        return key.real is None and all(type(member) is str for member in members)
    return module == "magneto._record.polyfills.sets"  # each gives a set or a truth value
