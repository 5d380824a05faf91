"""The lazy builtins. As in C, each checks its arguments and calls `iter` when it is made."""

from __future__ import annotations

import operator
import sys
from collections.abc import Iterator
from typing import Any

from magneto._bytecode.instructions import EXHAUSTED
from magneto._bytecode.primitives import advance
from magneto._record.polyfills.builtins import natively
from magneto._record.registry import replaces

Items = Iterator[Any]


class StandIn:
    """Takes the place of a C iterator whose state cannot be set from outside."""

    def __iter__(self) -> Any:
        return self


class ByIndex(StandIn):
    def __init__(self, sequence: Any) -> None:
        self.sequence, self.index = sequence, 0

    def __next__(self) -> Any:
        if self.sequence is not None:
            if self.index == sys.maxsize:
                raise OverflowError("iter index too large")
            try:
                item = self.sequence[self.index]
            except (IndexError, StopIteration):
                self.sequence = None
            else:
                self.index += 1
                return item
        raise StopIteration

    def __length_hint__(self) -> Any:
        if self.sequence is None:
            return 0
        if not hasattr(type(self.sequence), "__len__"):
            return NotImplemented
        return max(len(self.sequence) - self.index, 0)

    def __reduce__(self) -> tuple[Any, ...]:
        return (iter, ((),)) if self.sequence is None else (iter, (self.sequence,), self.index)

    def __setstate__(self, index: int) -> None:
        self.index = max(index, 0)


class BackwardByIndex(StandIn):
    def __init__(self, sequence: Any) -> None:
        self.sequence, self.index = sequence, len(sequence) - 1

    def __next__(self) -> Any:
        index, self.index = self.index, -1  # it stays so if the lookup raises
        if index >= 0:
            try:
                item = self.sequence[index]
            except IndexError:
                pass
            else:
                self.index = index - 1
                return item
        self.sequence = ()
        raise StopIteration

    def __length_hint__(self) -> int:
        return self.index + 1 if len(self.sequence) > self.index else 0

    def __reduce__(self) -> tuple[Any, ...]:
        return reversed, (self.sequence,), self.index


def call_until(function: Any, sentinel: Any) -> Items:
    if not callable(function):
        natively(iter, (function, sentinel), {})
    return _Calling(function, sentinel)


class _Calling(StandIn):
    def __init__(self, function: Any, sentinel: Any) -> None:
        self.function, self.sentinel = function, sentinel

    def __next__(self) -> Any:
        if self.function is not None:
            try:
                item = self.function()
            except StopIteration:
                item = self.sentinel
            # The call itself may have used this iterator up.
            if self.function is not None and not (item is self.sentinel or self.sentinel == item):
                return item
            self.function = None
        raise StopIteration

    def __reduce__(self) -> tuple[Any, ...]:
        return iter, ((),) if self.function is None else (self.function, self.sentinel)


def is_c_iterator(iterator: Any) -> bool:
    return True


def plain_iterator(iterable: Any) -> Items:
    """A real `zip` or `map` calls `__iter__` on it, which must not run the program's code again."""
    iterator = iter(iterable)
    return iterator if is_c_iterator(iterator) else _Wrapped(iterator)


class _Wrapped(StandIn):
    def __init__(self, iterator: Items) -> None:
        self.iterator = iterator

    def __next__(self) -> Any:
        return next(self.iterator)


def lazy(cls: Any, parts: tuple[Any, ...]) -> Any:
    return cls(*parts)


@replaces(zip)
def _zip(*iterables: Any, strict: Any = False) -> Any:
    iterators = []
    for iterable in iterables:
        iterators.append(plain_iterator(iterable))
    return _StrictZip(iterators) if strict else lazy(zip, tuple(iterators))


class _StrictZip(StandIn):
    def __init__(self, iterators: list[Items]) -> None:
        self.iterators = iterators

    def __next__(self) -> tuple[Any, ...]:
        row = []
        ended = True
        for index, iterator in enumerate(self.iterators):
            item = advance(iterator)
            ended = item is EXHAUSTED if index == 0 else ended
            if (item is EXHAUSTED) != ended:
                others = "argument 1" if index == 1 else f"arguments 1-{index}"
                length = "longer" if ended else "shorter"
                raise ValueError(f"zip() argument {index + 1} is {length} than {others}")
            row.append(item)
        if ended:
            raise StopIteration
        return tuple(row)

    def __reduce__(self) -> tuple[Any, ...]:
        return zip, tuple(self.iterators), True


def next_of_zip(iterators: tuple[Items, ...]) -> tuple[Any, ...]:
    row = []
    for iterator in iterators:
        row.append(next(iterator))
    if not row:
        raise StopIteration
    return tuple(row)


@replaces(map)
def _map(function: Any, first: Any, /, *more: Any) -> Any:
    parts = [function, plain_iterator(first)]
    for iterable in more:
        parts.append(plain_iterator(iterable))
    return lazy(map, tuple(parts))


def next_of_map(parts: tuple[Any, ...]) -> Any:
    return parts[0](*next_of_zip(parts[1:]))


@replaces(filter)
def _filter(test: Any, iterable: Any, /) -> Any:
    return lazy(filter, (test, plain_iterator(iterable)))


def next_of_filter(parts: tuple[Any, ...]) -> Any:
    test, iterator = parts
    while True:
        item = next(iterator)
        if item if test is None else test(item):
            return item


@replaces(enumerate)
def _enumerate(iterable: Any, start: Any = 0) -> Any:
    return counted(plain_iterator(iterable), operator.index(start) + 0)


def counted(iterator: Items, start: int) -> Any:
    return enumerate(iterator, start)


class Counting(StandIn):
    def __init__(self, iterator: Items, count: int) -> None:
        self.iterator, self.count = iterator, count

    def __next__(self) -> tuple[int, Any]:
        item, count = next(self.iterator), self.count
        self.count = count + 1
        return count, item

    def __reduce__(self) -> tuple[Any, ...]:
        return enumerate, (self.iterator, self.count)
