"""`itertools`. As in C, each iterator checks its arguments and calls `iter` when it is made."""

from __future__ import annotations

import itertools
import operator
import sys
from typing import Any

from magneto._bytecode.instructions import EXHAUSTED
from magneto._bytecode.primitives import advance
from magneto._record.polyfills.builtins import natively
from magneto._record.polyfills.iterators import Items, StandIn, plain_iterator
from magneto._record.registry import methods, replaces

_MISSING = object()


@replaces(itertools.chain)
def _chain(*iterables: Any) -> Items:
    return _Chain(iter(iterables))


@replaces(*methods("from_iterable", itertools.chain))
def _chain_from(cls: Any, iterables: Any, /) -> Items:
    if cls is not itertools.chain:
        return natively(cls.from_iterable, (iterables,), {})  # type: ignore[no-any-return]
    return _Chain(iter(iterables))


class _Chain(StandIn):
    def __init__(self, sources: Items) -> None:
        self.sources: Items | None = sources
        self.active: Items | None = None

    def __next__(self) -> Any:
        while (sources := self.sources) is not None:
            if (active := self.active) is None:
                self.sources = None  # it stays so if the next two lines raise
                active = self.active = iter(next(sources))
                self.sources = sources
            if (item := advance(active)) is not EXHAUSTED:
                return item
            self.active = None
        raise StopIteration


@replaces(itertools.count)
def _count(start: Any = 0, step: Any = 1) -> Items:
    if type(start) not in (int, float) or type(step) not in (int, float):
        return natively(itertools.count, (start, step), {})  # type: ignore[no-any-return]
    return _Count(start, step)


class _Count(StandIn):
    def __init__(self, value: Any, step: Any) -> None:
        self.value, self.step = value, step

    def __next__(self) -> Any:
        value = self.value
        self.value = value + self.step
        return value

    def __repr__(self) -> str:
        return repr(itertools.count(self.value, self.step))


@replaces(itertools.repeat)
def _repeat(object: Any, times: Any = _MISSING) -> Items:
    return _Repeat(object, None if times is _MISSING else len(range(times)))


class _Repeat(StandIn):
    def __init__(self, item: Any, left: int | None) -> None:
        self.item, self.left = item, left

    def __next__(self) -> Any:
        if self.left is not None:
            if self.left <= 0:
                raise StopIteration
            self.left -= 1
        return self.item

    def __length_hint__(self) -> int:
        if self.left is None:
            raise TypeError("len() of unsized object")
        return self.left


@replaces(itertools.cycle)
def _cycle(iterable: Any, /) -> Items:
    return _cycling(plain_iterator(iterable))


def _cycling(iterator: Items) -> Items:
    seen = []
    for item in iterator:
        seen.append(item)
        yield item
    while seen:
        yield from seen


@replaces(itertools.islice)
def _islice(iterable: Any, first: Any, /, *more: Any) -> Items:
    bounds = slice(first, *more)
    start, stop = 0 if bounds.start is None else bounds.start, bounds.stop
    step = 1 if bounds.step is None else bounds.step
    numbers = start, 0 if stop is None else stop, step
    if not all([type(n) is int and 0 <= n <= sys.maxsize for n in numbers]) or step == 0:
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
    return _accumulating(plain_iterator(iterable), operator.add if func is None else func, initial)


def _accumulating(iterator: Items, function: Any, initial: Any) -> Items:
    total = advance(iterator) if initial is None else initial
    if total is not EXHAUSTED:
        yield total
        for item in iterator:
            total = function(total, item)
            yield total


@replaces(itertools.pairwise)
def _pairwise(iterable: Any, /) -> Items:
    return _pairing(plain_iterator(iterable))


def _pairing(iterator: Items) -> Items:
    previous = advance(iterator)
    if previous is not EXHAUSTED:
        for item in iterator:
            yield previous, item
            previous = item


@replaces(itertools.starmap)
def _starmap(function: Any, iterable: Any, /) -> Items:
    return map(lambda args: function(*args), iterable)


@replaces(itertools.compress)
def _compress(data: Any, selectors: Any) -> Items:
    pairs = zip(data, selectors, strict=False)
    return map(operator.itemgetter(0), filter(operator.itemgetter(1), pairs))


@replaces(itertools.filterfalse)
def _filterfalse(test: Any, iterable: Any, /) -> Items:
    return filter(operator.not_ if test is None else lambda item: not test(item), iterable)


@replaces(itertools.takewhile)
def _takewhile(test: Any, iterable: Any, /) -> Items:
    return _taking(test, plain_iterator(iterable))


def _taking(test: Any, iterator: Items) -> Items:
    for item in iterator:
        if not test(item):
            return
        yield item


@replaces(itertools.dropwhile)
def _dropwhile(test: Any, iterable: Any, /) -> Items:
    return _dropping(test, plain_iterator(iterable))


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
    if not 0 <= repeat < 100 or _too_many([len(pool) for pool in pools] * repeat):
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
        length = len(pool) if r is None else r
        if type(length) is not int or length > 100 or _too_many([len(pool)] * length):
            return natively(function, (pool, r), {})  # type: ignore[no-any-return]
        rows = selections(function, len(pool), r)
        return iter([tuple([pool[index] for index in row]) for row in rows])

    replaces(function)(polyfill)


_combinatoric(itertools.permutations)
_combinatoric(itertools.combinations)
_combinatoric(itertools.combinations_with_replacement)


@replaces(itertools.tee)
def _tee(iterable: Any, n: int = 2, /) -> tuple[Items, ...]:
    if not 0 <= n < 100:
        return natively(itertools.tee, (iterable, n), {})  # type: ignore[no-any-return]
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


if sys.version_info >= (3, 12):

    @replaces(itertools.batched)
    def _batched(iterable: Any, n: int) -> Items:
        if type(n) is not int or n < 1:
            return natively(itertools.batched, (iterable, n), {})  # type: ignore[no-any-return]
        iterator = plain_iterator(iterable)
        return iter(lambda: tuple(itertools.islice(iterator, n)), ())
