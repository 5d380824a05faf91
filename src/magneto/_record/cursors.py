"""Iterators that run no code of the user's, so that their next item is known without a call."""

from __future__ import annotations

from collections import deque
from typing import TYPE_CHECKING, Any

from magneto._bytecode.instructions import EXHAUSTED
from magneto._record import aliasing, sequences, stops, tables
from magneto._record.stops import Abandon, Stop, Unbuildable
from magneto._record.values import Constant, Input, Made, Value
from magneto._trace import checks, effects, steps

if TYPE_CHECKING:
    from magneto._record.recorder import Recorder


class Cursor:
    """Follows a real iterator, which `advance` moves in step with it."""

    def check(self, r: Recorder) -> None:
        """Raises Stop if `next` cannot be recorded; `next` itself never does."""

    def next(self, r: Recorder) -> Value | None:
        raise NotImplementedError

    def recipe(self) -> tuple[Any, ...]:
        """A callable and the values that it makes the iterator from, as it stands now."""
        raise NotImplementedError


def advance(r: Recorder, iterator: Value, cursor: Cursor) -> Value | None:
    cursor.check(r)
    try:
        next(iterator.real, None)
    except RuntimeError as changed_size:
        raise r.raises(changed_size) from None
    return cursor.next(r)


def new_iterator(real: Any, cursor: Cursor) -> Made:
    made = Made(real, None)
    made.content = cursor
    return made


class OverSequence(Cursor):
    """`method` made the iterator. `items` is the live list of values, or a constant sequence."""

    def __init__(self, method: Any, sequence: Value, items: Any, backward: bool) -> None:
        self._start = Made(None, method, sequence)
        self._items = items
        self._backward = backward
        self._index = len(items) - 1 if backward else 0
        self._taken = 0
        self._ended = False
        self._witness = iter(items)  # a deque's notices any change

    def next(self, r: Recorder) -> Value | None:
        self._taken += not self._ended
        try:
            self._ended |= self._index < 0
            item = None if self._ended else self._items[self._index]
        except IndexError:
            self._ended, item = True, None
        if item is None:
            return None
        self._index += -1 if self._backward else 1
        return item if isinstance(item, Value) else Constant(item)

    def recipe(self) -> tuple[Any, ...]:
        if self._ended:
            return effects.exhausted, self._start
        if type(self._items) is deque:
            try:
                next(self._witness, None)
            except RuntimeError:
                raise Unbuildable from None
        if type(self._items) in (deque, range):
            return effects.skip, self._start, Constant(self._taken)
        if self._index > len(self._items) - self._backward:  # the list has shrunk
            raise Unbuildable
        return effects.positioned, self._start, Constant(self._index)


class OverTable(Cursor):
    def __init__(self, r: Recorder, start: Made, table: tables.Table, part: str, backward: bool):
        self._start = start
        self._table = table
        self._part = part
        self._keys = tables.keys(r, table)[:: -1 if backward else 1]
        self._version = table.version
        self._taken = 0

    def check(self, r: Recorder) -> None:
        table, count = self._table, len(self._keys)
        if table.version != self._version and self._taken <= count == len(table.real_keys()):
            raise Abandon  # what comes next depends on how the dict is laid out

    def next(self, r: Recorder) -> Value | None:
        self._taken += 1
        if self._taken > len(self._keys):
            return None
        return entry_part(r, self._table, self._keys[self._taken - 1], self._part)

    def recipe(self) -> tuple[Any, ...]:
        if self._taken > len(self._keys):
            return effects.exhausted, self._start
        if self._table.version != self._version:
            raise Unbuildable
        if self._table.base in (set, frozenset) and self._table.step is None:
            # Built anew, the set may have another order.
            return iter, sequences.new_list(self._keys[self._taken :])
        return effects.skip, self._start, Constant(self._taken)


def entry_part(r: Recorder, table: tables.Table, key: Value, part: str) -> Value:
    if part == "keys":
        return key
    value = tables.value_at(r, table, key)
    return value if part == "values" else sequences.new_tuple((key, value))


class Enumerating(Cursor):
    def __init__(self, inner: Value, cursor: Cursor, count: int) -> None:
        self._inner = inner
        self._cursor = cursor
        self._count = count

    def check(self, r: Recorder) -> None:
        self._cursor.check(r)

    def next(self, r: Recorder) -> Value | None:
        if (item := self._cursor.next(r)) is None:
            return None
        self._count += 1
        return sequences.new_tuple((Constant(self._count - 1), item))

    def recipe(self) -> tuple[Any, ...]:
        return enumerate, self._inner, Constant(self._count)


class Zipping(Cursor):
    def __init__(self, inner: list[Value], cursors: list[Cursor]) -> None:
        self._inner = inner
        self._cursors = cursors

    def check(self, r: Recorder) -> None:
        for cursor in self._cursors:
            cursor.check(r)

    def next(self, r: Recorder) -> Value | None:
        items = []
        for cursor in self._cursors:
            if (item := cursor.next(r)) is None:
                return None
            items.append(item)
        return sequences.new_tuple(items) if items else None

    def recipe(self) -> tuple[Any, ...]:
        return zip, *self._inner


class Peeking(Cursor):
    """An iterator from outside, such as that of a loop with a break in it.

    The guards read a copy, and an effect moves the original on. Nothing depends on how far it has
    come, so every round of the loop can use the same segment.
    """

    def __init__(self, iterator: Input) -> None:
        self._iterator = Input(iterator.real, iterator.step)
        self._copy = checks.copy_iterator(iterator.real)
        self._copy_step: steps.Step | None = None
        self._taken = Constant(0)

    def check(self, r: Recorder) -> None:
        iterators = {id(value.real): value.real for value in (*r.outside_iterators, self._iterator)}
        written = tuple(container.real for container in aliasing.written_containers(r))
        if not checks.independent(tuple(iterators.values()), written):
            raise Stop(stops.UNSUPPORTED, "iterating over something while changing it")

    def next(self, r: Recorder) -> Value | None:
        if self._copy_step is None:
            self._copy_step = r.read(
                None, steps.CALL, checks.copy_iterator, self._iterator.step
            ).step
            r.outside_iterators.append(self._iterator)
            r.effect(effects.skip, self._iterator, self._taken)
        self._taken.real += 1  # that one effect covers all the items
        real = next(self._copy, EXHAUSTED)
        item = r.read(real, steps.CALL, next, self._copy_step, EXHAUSTED)
        r.guard(steps.IS if real is EXHAUSTED else steps.IS_NOT, item.step, EXHAUSTED)
        return None if real is EXHAUSTED else item


def cursor_of(r: Recorder, iterator: Value) -> Cursor | None:
    iterator = r.own(iterator)
    if iterator.content is None and type(iterator) is Input:
        try:
            iterator.content = Peeking(iterator)
        except LookupError:
            return None
    return iterator.content if isinstance(iterator.content, Cursor) else None
