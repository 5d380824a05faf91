"""Guards that what a segment writes is not also something else that it reads or writes."""

from __future__ import annotations

from collections import defaultdict
from typing import TYPE_CHECKING, Any

from magneto._record.values import Input
from magneto._trace import checks, effects, steps
from magneto._trace.checks import ABSENT

if TYPE_CHECKING:
    from magneto._record.recorder import Recorder
    from magneto._record.sequences import Items
    from magneto._record.tables import Table


def guard_aliases(r: Recorder) -> None:
    """Objects that were one during the recording are already guarded to be one."""
    _guard_distinct(r, [value.step for value in r.identities.values()])
    if r.has_address_like_key:
        for address, value in r.addresses.items():
            r.guard_answer(address, id, value.step)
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


def written_containers(r: Recorder) -> list[Items | Table]:
    containers: list[Items | Table] = [*r.sequences, *r.tables]
    return [each for each in containers if each.written]


def _guard_distinct(r: Recorder, objects: list[Any]) -> None:
    if len(objects) == 2:
        r.guard(steps.IS_NOT, *objects)
    elif len(objects) > 2:
        r.guard(steps.CALL, checks.distinct, *objects)


def heap_is_as_recorded(r: Recorder) -> bool:
    """Whether all that was read still holds, after native code has run in mid-segment."""
    return (
        all(map(_table_is_as_recorded, r.tables))
        and all(map(_sequence_is_as_recorded, r.sequences))
        and all(
            _field_is_as_recorded(user, *field)
            for field, users in r.field_users.items()
            for user in users
        )
        and r.classes_are_unchanged()
    )


def _table_is_as_recorded(table: Table) -> bool:
    for key, value in table.values.items():
        if table.has_real(key) != (value is not None):
            return False
        if value and table.base not in (set, frozenset):
            if dict.__getitem__(table.real, key) is not value.real:
                return False
    return True


def _sequence_is_as_recorded(items: Items) -> bool:
    now = list(items.base.__iter__(items.real))
    if items.values is not None:
        known, count = dict(enumerate(items.values)), len(items.values)
    else:
        count = items.entry_length + len(items.appended)
        known = {index % items.entry_length: value for index, value in items.read.items()}
        known.update(enumerate(items.appended, items.entry_length))
    return len(now) == count and all(now[index] is value.real for index, value in known.items())


def _field_is_as_recorded(user: Input, owner: type, name: str) -> bool:
    value, now = (user.fields or {})[name], effects.read_field(owner, name, user.real)
    if value is None:
        return now is ABSENT
    # A C getter may make a new number, string or tuple each time.
    return now is value.real or (type(now) is type(value.real) and _is_equal_data(now, value.real))


def _is_equal_data(now: Any, before: Any) -> bool:
    if type(now) is tuple:
        return list(map(id, now)) == list(map(id, before))
    return type(now) in (int, str) and bool(now == before)
