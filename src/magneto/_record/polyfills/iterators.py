"""Lazy iterators. As in C, each checks its arguments and calls `iter` when it is made."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Iterator
from typing import Any

from magneto._bytecode.instructions import EXHAUSTED
from magneto._bytecode.primitives import advance
from magneto._record.polyfills.builtins import natively
from magneto._record.registry import methods, replaces

_MISSING = object()
Items = Iterator[Any]


def by_index(sequence: Any) -> Items:
    index = 0
    while True:
        try:
            item = sequence[index]
        except (IndexError, StopIteration):
            return
        yield item
        index += 1


def backward_by_index(sequence: Any) -> Items:
    return (sequence[index] for index in range(len(sequence) - 1, -1, -1))


def call_until(function: Any, sentinel: Any) -> Items:
    if not callable(function):
        natively(iter, (function, sentinel), {})
    return _calling(function, sentinel)


def _calling(function: Any, sentinel: Any) -> Items:
    while True:
        try:
            item = function()
        except StopIteration:
            return
        if item is sentinel or sentinel == item:
            return
        yield item


def is_c_iterator(iterator: Any) -> bool:
    return True


def _c_iterator(iterable: Any) -> Items:
    """A real `zip` or `map` calls `__iter__` on it, which must not run the program's code again."""
    iterator = iter(iterable)
    return iterator if is_c_iterator(iterator) else _rest(iterator)


def _rest(iterator: Items) -> Items:
    while (item := advance(iterator)) is not EXHAUSTED:
        yield item


def lazy(cls: Any, parts: tuple[Any, ...]) -> Any:
    return cls(*parts)


@replaces(zip)
def _zip(*iterables: Any, strict: Any = False) -> Any:
    iterators = []
    for iterable in iterables:
        iterators.append(_c_iterator(iterable))
    return _zip_strictly(iterators) if strict else lazy(zip, tuple(iterators))


def _zip_strictly(iterators: list[Items]) -> Items:
    while iterators:
        row = []
        ended = False
        for index, iterator in enumerate(iterators):
            item = advance(iterator)
            ended = item is EXHAUSTED if index == 0 else ended
            if (item is EXHAUSTED) != ended:
                others = "argument 1" if index == 1 else f"arguments 1-{index}"
                length = "longer" if ended else "shorter"
                raise ValueError(f"zip() argument {index + 1} is {length} than {others}")
            row.append(item)
        if ended:
            return
        yield tuple(row)


def next_of_zip(iterators: tuple[Items, ...]) -> tuple[Any, ...]:
    row = []
    for iterator in iterators:
        row.append(next(iterator))
    if not row:
        raise StopIteration
    return tuple(row)


@replaces(map)
def _map(function: Any, first: Any, /, *more: Any) -> Any:
    parts = [function, _c_iterator(first)]
    for iterable in more:
        parts.append(_c_iterator(iterable))
    return lazy(map, tuple(parts))


def next_of_map(parts: tuple[Any, ...]) -> Any:
    return parts[0](*next_of_zip(parts[1:]))


@replaces(filter)
def _filter(test: Any, iterable: Any, /) -> Any:
    return lazy(filter, (test, _c_iterator(iterable)))


def next_of_filter(parts: tuple[Any, ...]) -> Any:
    test, iterator = parts
    while True:
        item = next(iterator)
        if item if test is None else test(item):
            return item


@replaces(enumerate)
def _enumerate(iterable: Any, start: Any = 0) -> Any:
    return counted(_c_iterator(iterable), operator.index(start) + 0)


def counted(iterator: Items, start: int) -> Any:
    return enumerate(iterator, start)


def counting(iterator: Items, count: int) -> Items:
    for item in iterator:
        yield count, item
        count += 1


@replaces(itertools.chain)
def _chain(*iterables: Any) -> Items:
    return (item for iterable in iterables for item in iterable)


@replaces(*methods("from_iterable", itertools.chain))
def _chain_from(cls: Any, iterables: Any, /) -> Items:
    return (item for iterable in iterables for item in iterable)


@replaces(itertools.count)
def _count(start: Any = 0, step: Any = 1) -> Items:
    if type(start) not in (int, float) or type(step) not in (int, float):
        return natively(itertools.count, (start, step), {})  # type: ignore[no-any-return]
    return _counting_up(start, step)


def _counting_up(value: Any, step: Any) -> Items:
    while True:
        yield value
        value = value + step


@replaces(itertools.repeat)
def _repeat(object: Any, times: Any = _MISSING) -> Items:
    rounds = _counting_up(0, 0) if times is _MISSING else range(times)
    return (object for _ in rounds)


@replaces(itertools.cycle)
def _cycle(iterable: Any, /) -> Items:
    return _cycling(iter(iterable))


def _cycling(iterator: Items) -> Items:
    seen = []
    for item in _rest(iterator):
        seen.append(item)
        yield item
    while seen:
        yield from seen


@replaces(itertools.islice)
def _islice(iterable: Any, first: Any, /, *more: Any) -> Items:
    bounds = slice(first, *more)
    start, stop, step = bounds.start or 0, bounds.stop, 1 if bounds.step is None else bounds.step
    if not all(type(n) is int and n >= 0 for n in (start, stop or 0, step - 1)):
        return natively(itertools.islice, (iterable, first, *more), {})  # type: ignore[no-any-return]
    return _slicing(iter(iterable), start, stop, step)


def _slicing(iterator: Items, wanted: int, stop: int | None, step: int) -> Items:
    limit = None if stop is None else max(wanted, stop)
    index = 0
    while (limit is None or index < limit) and (item := advance(iterator)) is not EXHAUSTED:
        if index == wanted:
            wanted += step
            yield item
        index += 1


@replaces(itertools.accumulate)
def _accumulate(iterable: Any, func: Any = None, *, initial: Any = None) -> Items:
    return _accumulating(_c_iterator(iterable), operator.add if func is None else func, initial)


def _accumulating(iterator: Items, function: Any, initial: Any) -> Items:
    total = advance(iterator) if initial is None else initial
    if total is not EXHAUSTED:
        yield total
        for item in iterator:
            total = function(total, item)
            yield total


@replaces(itertools.pairwise)
def _pairwise(iterable: Any, /) -> Items:
    return _pairing(_c_iterator(iterable))


def _pairing(iterator: Items) -> Items:
    previous = advance(iterator)
    if previous is not EXHAUSTED:
        for item in iterator:
            yield previous, item
            previous = item


@replaces(itertools.starmap)
def _starmap(function: Any, iterable: Any, /) -> Items:
    return (function(*args) for args in iterable)


@replaces(itertools.compress)
def _compress(data: Any, selectors: Any) -> Items:
    return (item for item, wanted in zip(data, selectors, strict=False) if wanted)


@replaces(itertools.filterfalse)
def _filterfalse(test: Any, iterable: Any, /) -> Items:
    return (item for item in iterable if not (item if test is None else test(item)))


@replaces(itertools.takewhile)
def _takewhile(test: Any, iterable: Any, /) -> Items:
    return _taking(test, _c_iterator(iterable))


def _taking(test: Any, iterator: Items) -> Items:
    for item in iterator:
        if not test(item):
            return
        yield item


@replaces(itertools.dropwhile)
def _dropwhile(test: Any, iterable: Any, /) -> Items:
    return _dropping(test, _c_iterator(iterable))


def _dropping(test: Any, iterator: Items) -> Items:
    dropping = True
    for item in iterator:
        dropping = dropping and bool(test(item))
        if not dropping:
            yield item


@replaces(itertools.zip_longest)
def _zip_longest(*iterables: Any, fillvalue: Any = None) -> Items:
    return _zipping_longest([iter(iterable) for iterable in iterables], fillvalue)


def _zipping_longest(iterators: list[Any], fill: Any) -> Items:
    active = len(iterators)
    while active:
        row = []
        for index, iterator in enumerate(iterators):
            item = fill if iterator is None else advance(iterator)
            if item is EXHAUSTED:
                iterators[index], item, active = None, fill, active - 1
                if not active:
                    return
            row.append(item)
        yield tuple(row)


@replaces(itertools.product)
def _product(*iterables: Any, repeat: int = 1) -> Items:
    pools = [tuple(iterable) for iterable in iterables]
    if repeat < 0 or _too_many([len(pool) for pool in pools] * repeat):
        return natively(itertools.product, tuple(pools), {"repeat": repeat})  # type: ignore[no-any-return]
    rows: list[tuple[Any, ...]] = [()]
    for pool in pools * repeat:
        rows = [(*row, item) for row in rows for item in pool]
    return iter(rows)


def _too_many(sizes: list[int]) -> bool:
    count = 1
    for size in sizes:
        count *= size
    return count > 1000


def selections(function: Any, count: int, length: Any) -> list[tuple[int, ...]]:
    """The indices that a combinatoric function picks."""
    return list(function(range(count), length))


def _combinatoric(function: Any) -> None:
    def polyfill(iterable: Any, r: Any = None) -> Items:
        pool = tuple(iterable)
        if _too_many([len(pool)] * (len(pool) if r is None else r)):
            return natively(function, (pool, r), {})  # type: ignore[no-any-return]
        rows = selections(function, len(pool), r)
        return iter([tuple([pool[index] for index in row]) for row in rows])

    replaces(function)(polyfill)


_combinatoric(itertools.permutations)
_combinatoric(itertools.combinations)
_combinatoric(itertools.combinations_with_replacement)


@replaces(itertools.tee)
def _tee(iterable: Any, n: int = 2, /) -> tuple[Items, ...]:
    if n < 0:
        raise ValueError("n must be >= 0")
    iterator, first = iter(iterable), [None, None]
    return tuple([_following(iterator, first) for _ in range(n)])


def _following(iterator: Items, link: list[Any]) -> Items:
    while True:
        if link[1] is None:
            if (item := advance(iterator)) is EXHAUSTED:
                return
            link[0], link[1] = item, [None, None]
        item, link = link
        yield item


@replaces(itertools.groupby)
def _groupby(iterable: Any, key: Any = None) -> Items:
    return _grouping(iter(iterable), key)


def _grouping(iterator: Items, key: Any) -> Items:
    ahead: list[Any] = []  # the key and item that have been read and not yet given out
    current: list[Any] = [None]  # a token of the group that may still give items

    def look_ahead() -> bool:
        if not ahead and (item := advance(iterator)) is not EXHAUSTED:
            ahead.extend((item if key is None else key(item), item))
        return bool(ahead)

    def group(wanted: Any, token: object) -> Items:
        while current[0] is token and look_ahead() and (wanted is ahead[0] or wanted == ahead[0]):
            item = ahead[1]
            ahead.clear()
            yield item

    wanted = _MISSING
    while True:
        current[0] = token = object()
        while (
            look_ahead() and wanted is not _MISSING and (wanted is ahead[0] or wanted == ahead[0])
        ):
            ahead.clear()
        if not ahead:
            return
        wanted = ahead[0]
        yield wanted, group(wanted, token)


if hasattr(itertools, "batched"):

    @replaces(itertools.batched)
    def _batched(iterable: Any, n: int) -> Items:
        if n < 1:
            raise ValueError("n must be at least one")
        iterator = _c_iterator(iterable)
        return _calling(lambda: tuple(itertools.islice(iterator, n)), ())
