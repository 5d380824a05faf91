"""The methods of lists, tuples and deques that can be said in terms of simpler ones."""

from __future__ import annotations

import operator
import sys
from collections import deque
from typing import Any

import torch

from magneto._record.registry import replaces

_SHOWS_MISSING_ITEM = sys.version_info < (3, 14)


def collect(iterable: Any) -> list[Any]:
    items = []
    for item in iterable:
        items.append(item)
    return items


def extend(base: Any, sequence: Any, iterable: Any) -> None:
    for item in iterable:
        base.append(sequence, item)


def with_index(method: Any, sequence: Any, key: Any) -> Any:
    if type(key) is not slice:
        return method(sequence, operator.index(key))
    parts = (key.start, key.stop, key.step)
    return method(sequence, slice(*[p if p is None else operator.index(p) for p in parts]))


def compare(comparison: Any, left: tuple[Any, ...], right: tuple[Any, ...]) -> Any:
    if len(left) != len(right) and (comparison is operator.eq or comparison is operator.ne):
        return comparison is operator.ne
    for index in range(min(len(left), len(right))):
        one, other = left[index], right[index]
        if not ((type(one) is not int and one is other) or one == other):
            if comparison is operator.eq or comparison is operator.ne:
                return comparison is operator.ne
            return comparison(one, other)
    return comparison(len(left), len(right))


def index_of(
    owner: type, items: tuple[Any, ...], wanted: Any, start: Any = 0, stop: Any = sys.maxsize
) -> int:
    for index in range(len(items))[operator.index(start) : operator.index(stop)]:
        if items[index] is wanted or items[index] == wanted:
            return index
    name = owner.__name__
    if owner is not tuple and _SHOWS_MISSING_ITEM:
        raise ValueError(f"{wanted!r} is not in {name}")
    raise ValueError(f"{name}.index(x): x not in {name}")


def count_of(items: tuple[Any, ...], wanted: Any) -> int:
    return len([item for item in items if item is wanted or item == wanted])


@replaces(list.remove)
def _remove(items: list[Any], wanted: Any, /) -> None:
    for index, item in enumerate(list.copy(items)):
        if item is wanted or item == wanted:
            list.__delitem__(items, index)
            return
    raise ValueError("list.remove(x): x not in list")


@replaces(list.__init__)
def _init_list(items: list[Any], iterable: Any = (), /) -> None:
    list.clear(items)
    list.extend(items, iterable)


@replaces(list.__iadd__)
def _extend_in_place(items: list[Any], iterable: Any, /) -> list[Any]:
    list.extend(items, iterable)
    return items


@replaces(list.__imul__)
def _repeat_in_place(items: list[Any], count: int, /) -> list[Any]:
    list.__setitem__(items, slice(None), list.__mul__(items, count))
    return items


@replaces(torch.Size.numel)
def _size_product(size: torch.Size, /) -> int:
    count = 1
    for each in size:
        count = count * each
    return count


def limit_deque(queue: deque[Any], limit: int | None) -> None:
    deque.__init__(queue, (), limit)


@replaces(deque.__init__)
def _init_deque(queue: deque[Any], /, iterable: Any = (), maxlen: int | None = None) -> None:
    limit_deque(queue, maxlen)
    deque.extend(queue, iterable)


@replaces(deque.__iadd__)
def _extend_deque_in_place(queue: deque[Any], iterable: Any, /) -> deque[Any]:
    deque.extend(queue, iterable)
    return queue


@replaces(deque.remove)
def _remove_from_deque(queue: deque[Any], wanted: Any, /) -> None:
    for index, item in enumerate(deque.__iter__(queue)):
        if item is wanted or item == wanted:
            deque.__delitem__(queue, index)
            return
    deque.remove(deque(), wanted)  # for its error


@replaces(deque.extendleft)
def _extend_left(queue: deque[Any], iterable: Any, /) -> None:
    for item in list(iterable):
        deque.appendleft(queue, item)


@replaces(deque.copy, deque.__copy__)
def _copy_deque(queue: deque[Any], /) -> deque[Any]:
    return type(queue)(queue) if queue.maxlen is None else type(queue)(queue, queue.maxlen)
