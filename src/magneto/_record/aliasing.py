"""Guards that what a segment writes is not also something else that it reads or writes."""

from __future__ import annotations

from collections import defaultdict
from typing import TYPE_CHECKING, Any

from magneto._record.values import Input
from magneto._trace import checks, effects, steps
from magneto._trace.checks import ABSENT

if TYPE_CHECKING:
    from magneto._record.recorder import Recorder
    from magneto._record.tables import Table


def guard_aliases(r: Recorder) -> None:
    """Objects that were one during the recording are already guarded to be one."""
    _guard_distinct(r, [value.step for value in r.identities.values()])
    for field in r.written_fields:
        _guard_distinct(r, [value.step for value in r.field_users[field]])
    for kind in {type(items.real) for items in r.sequences if items.written}:
        _guard_distinct(r, [items.step for items in r.sequences if type(items.real) is kind])
    written_tables: dict[type, list[Table]] = defaultdict(list)
    for table in r.tables:
        if table.written:
            written_tables[type(table.real)].append(table)
    for kind, group in written_tables.items():
        touched = set().union(*(table.written for table in group))
        cleared = any(table.cleared for table in group)
        suspects = [
            table.step
            for table in r.tables
            if type(table.real) is kind
            and (cleared or table.measured or not touched.isdisjoint(table.values))
        ]
        _guard_distinct(r, suspects)
    # A container that was changed only after the last item was taken from it does no harm.
    under = {id(c) for it in r.outside_iterators for c in checks.iterator_parts(it.real)[1]}
    written = [each for each in written_containers(r) if id(each.real) not in under]
    if r.outside_iterators and (written or len(r.outside_iterators) > 1):
        iterators = r.read(None, steps.TUPLE, *(value.step for value in r.outside_iterators))
        containers = r.read(None, steps.TUPLE, *(container.step for container in written))
        r.guard(steps.CALL, checks.independent, iterators.step, containers.step)


def written_containers(r: Recorder) -> list[Any]:
    return [each for each in (*r.sequences, *r.tables) if each.written]


def _guard_distinct(r: Recorder, objects: list[Any]) -> None:
    if len(objects) == 2:
        r.guard(steps.IS_NOT, *objects)
    elif len(objects) > 2:
        r.guard(steps.CALL, checks.distinct, *objects)


def heap_is_as_recorded(r: Recorder) -> bool:
    """Whether all that was read still holds, after native code has run in mid-segment."""
    for table in r.tables:
        for key, value in table.values.items():
            if table.has_real(key) != (value is not None):
                return False
            if value and isinstance(table.real, dict):
                if dict.__getitem__(table.real, key) is not value.real:
                    return False
    for items in r.sequences:
        known = items.values if items.values is not None else None
        count = items.entry_length + len(items.appended) if known is None else len(known)
        if items.base.__len__(items.real) != count:
            return False
        pairs = enumerate(known) if known is not None else items.read.items()
        if not items.written and any(items.real[i] is not value.real for i, value in pairs):
            return False
    for (owner, name), users in r.field_users.items():
        for user in users:
            value = (user.fields or {})[name]
            if type(value) is Input and not isinstance(value.real, (str, int, tuple)):
                if effects.read_field(owner, name, user.real) is not value.real:
                    return False
            elif value is None and effects.read_field(owner, name, user.real) is not ABSENT:
                return False
    return r.classes_are_unchanged()
