"""What the objects that a segment has made hold."""

from __future__ import annotations

from collections.abc import Iterable, Set
from typing import Any

from magneto._record.sequences import Items
from magneto._record.tables import Table
from magneto._record.values import Made, Produced, Value, reals
from magneto._trace.checks import ABSENT, inherited


def reachable(roots: Iterable[Value]) -> list[Value]:
    """The roots, and all that they hold by way of values from this segment."""
    found = dict.fromkeys(roots)
    pending = list(found)
    while pending:
        for part in _parts(pending.pop()):
            if part not in found:
                found[part] = None
                pending.append(part)
    return list(found)


def _parts(value: Value) -> list[Value]:
    if not isinstance(value, (Made, Produced)):
        return []
    parts: list[Any] = [value.attributes, *(value.fields or {}).values(), *_contents(value)]
    if isinstance(value, Made):
        parts += value.args
    return [part for part in parts if isinstance(part, Value)]


def _contents(value: Value | None) -> list[Any]:
    content = value and value.content
    if type(content) is Items:
        return list(content.values)
    if type(content) is Table:
        stored = [(key, item) for key, item in content.values.items() if item is not None]
        return [*content.keys.values(), *(part for pair in stored for part in pair)]
    return []


def is_iterator(value: Value) -> bool:
    """What one holds, and where it stands, is not listed here."""
    return isinstance(value, Made) and inherited(type(value.real), "__next__") is not ABSENT


def state_of(value: Value) -> list[Any]:
    """It differs once the object has been changed."""
    if not isinstance(value, (Made, Produced)):
        return []  # a change to it is an effect
    fields = [(name, (value.fields or {})[name]) for name in getattr(value, "written", None) or ()]
    size = len(value.content.real) if type(value.content) is Table else None
    return [
        size,
        fields,
        _contents(value),
        _contents(value.attributes),
        getattr(value, "later", ()),
    ]


def can_follow(value: Value, tensors: Set[Value]) -> bool:
    """Whether `follow` can bring the object up to date, once these have other real tensors."""
    if tensors.isdisjoint(reachable([value])) or value in tensors:
        return True
    if not tensors.isdisjoint(reachable(v for v in (value.fields or {}).values() if v)):
        return False
    if type(value.content) is Table:
        return value.content.base not in (set, frozenset) and not value.content.keys
    if type(value.content) is Items:
        return value.content.base is list or (value.content.base is tuple and not value.attributes)
    return isinstance(value, Made) and tensors.isdisjoint(reachable(value.args))


def follow(value: Value, seen: set[Value]) -> None:
    """Makes the real containers under `value` hold the real objects of their items."""
    if value in seen or not isinstance(value, Made):
        return
    seen.add(value)
    for part in _parts(value):
        follow(part, seen)
    content = value.content
    if type(content) is Table and content.base not in (set, frozenset):
        for key, item in content.values.items():
            if item is not None and content.base.__getitem__(value.real, key) is not item.real:
                content.base.__setitem__(value.real, key, item.real)
    elif type(content) is Items and content.base is list:
        list.__setitem__(value.real, slice(None), reals(content.values))
    elif type(content) is Items and content.base is tuple:
        items = tuple(reals(content.values))
        if any(new is not old for new, old in zip(items, value.real, strict=True)):
            is_plain = type(value.real) is tuple
            value.real = content.real = items if is_plain else value.maker(*reals(value.args))
