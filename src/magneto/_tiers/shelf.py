"""Built variants in the cache. A graph has a few slots, so that processes need no lock to add."""

from __future__ import annotations

import pickle
import zlib
from collections.abc import Sequence
from typing import Any

from magneto._backends.attempt import predicate
from magneto._backends.variants import MAX_VARIANTS
from magneto._store import folder
from magneto._tiers.built import KIND, Built, Failure

_MOST_UNSAVED = 256
_REFUSAL = "refusal"
_unsaved: dict[str, bytes] = {}  # what the disk did not take is still not compiled twice


def find(key: str, varies: bool, args: Sequence[Any]) -> Built | None:
    """The variant that suits these arguments. Raises NeedsConcreteValues if there can be none."""
    for slot in _slots(key, varies):
        if isinstance(built := _read(slot), Built):
            if (accepts := predicate(built.conditions)) is None or accepts(args):
                return built
    if isinstance(refusal := _read(f"{key} {_REFUSAL}"), Failure):
        raise refusal.error()
    return None


def is_proven(variant: str) -> bool:
    """Whether these kernels have been found no slower than the recorded graph."""
    return _read(f"{variant} proven") is True


def note_proven(variant: str) -> None:
    _write(f"{variant} proven", pickle.dumps(True))


def keep(key: str, varies: bool, reply: bytes) -> None:
    """Of failures, only one that the graph itself causes is kept."""
    found = pickle.loads(reply)
    if isinstance(found, Failure):
        if found.needs_values:
            _write(f"{key} {_REFUSAL}", reply)
        return
    if found.is_makeshift:
        return
    slots = _slots(key, varies)
    for slot in slots:
        held = _read(slot)
        if not isinstance(held, Built) or held.conditions == found.conditions:
            return _write(slot, reply)
    _write(slots[zlib.crc32(repr(found.conditions).encode()) % len(slots)], reply)


def forget(key: str, varies: bool) -> None:
    for slot in _slots(key, varies):
        folder.remove(KIND, slot)
        _unsaved.pop(slot, None)


def _slots(key: str, varies: bool) -> list[str]:
    return [f"{key} {slot}" for slot in range(MAX_VARIANTS if varies else 1)]


def _read(slot: str) -> object:
    data = folder.read(KIND, slot) or _unsaved.get(slot)
    return data and pickle.loads(data)


def _write(slot: str, data: bytes) -> None:
    if not folder.write(KIND, slot, data) and len(_unsaved) < _MOST_UNSAVED:
        _unsaved[slot] = data
