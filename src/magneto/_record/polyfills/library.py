"""The C parts of `bisect`, `heapq`, `functools` and `operator`."""

from __future__ import annotations

import bisect
import functools
import heapq
import operator
import sys
from typing import Any

from magneto._record.polyfills.protocols import call_natively
from magneto._record.registry import replaces

_MISSING = object()


def _bisection(search: Any, insert: Any, to_the_right: bool) -> None:
    @replaces(search)
    def find(a: Any, x: Any, lo: Any = 0, hi: Any = None, *, key: Any = None) -> Any:
        low, high = operator.index(lo), -1 if hi is None else operator.index(hi)
        if low < 0:
            raise ValueError("lo must be non-negative")
        if high == -1:
            high = len(a)
        while low < high:
            middle = (low + high) // 2
            probe = a[middle] if key is None else key(a[middle])
            if (not x < probe) if to_the_right else probe < x:
                low = middle + 1
            else:
                high = middle
        return low

    @replaces(insert)
    def put(a: Any, x: Any, lo: Any = 0, hi: Any = None, *, key: Any = None) -> None:
        a.insert(find(a, x if key is None else key(x), lo, hi, key=key), x)


_bisection(bisect.bisect_left, bisect.insort_left, False)
_bisection(bisect.bisect_right, bisect.insort_right, True)


def _rise(heap: list[Any], top: int, index: int, greatest_first: bool) -> None:
    while index > top:
        parent = (index - 1) // 2
        item, above = heap[index], heap[parent]
        if not (above < item if greatest_first else item < above):
            return
        heap[index], heap[parent], index = above, item, parent


def _sink(heap: list[Any], top: int, greatest_first: bool) -> None:
    """Down to a leaf and up again, which decides where ties end up."""
    index, size = top, len(heap)
    while (child := 2 * index + 1) < size:
        if child + 1 < size:
            left, right = heap[child], heap[child + 1]
            if not (right < left if greatest_first else left < right):
                child += 1
        heap[index], heap[child], index = heap[child], heap[index], child
    _rise(heap, top, index, greatest_first)


def _heap_functions(greatest_first: bool) -> None:
    def stands_for(polyfill: Any) -> Any:
        name = polyfill.__name__ + ("_max" if greatest_first else "")
        function: Any = getattr(heapq, name, None) or getattr(heapq, f"_{name}", None)

        def checked(heap: Any, /, *args: Any) -> Any:
            if type(heap) is not list or len(args) != arity:
                return call_natively(function, heap, *args)
            return polyfill(heap, *args)

        arity = polyfill.__code__.co_argcount - 1
        if function is not None:
            replaces(function)(checked)
        return polyfill

    @stands_for
    def heappush(heap: list[Any], item: Any) -> None:
        heap.append(item)
        _rise(heap, 0, len(heap) - 1, greatest_first)

    @stands_for
    def heapreplace(heap: list[Any], item: Any) -> Any:
        if not heap:
            raise IndexError("index out of range")
        first, heap[0] = heap[0], item
        _sink(heap, 0, greatest_first)
        return first

    @stands_for
    def heappop(heap: list[Any]) -> Any:
        if not heap:
            raise IndexError("index out of range")
        last = heap.pop()
        return heapreplace(heap, last) if heap else last

    @stands_for
    def heappushpop(heap: list[Any], item: Any) -> Any:
        if heap and (item < heap[0] if greatest_first else heap[0] < item):
            return heapreplace(heap, item)
        return item

    @stands_for
    def heapify(heap: list[Any]) -> None:
        for index in range(len(heap) // 2 - 1, -1, -1):
            _sink(heap, index, greatest_first)


_heap_functions(False)
_heap_functions(True)


class _KeyWrapper:
    __slots__ = ("compare", "obj")
    __hash__ = None  # type: ignore[assignment]

    def __init__(self, compare: Any) -> None:
        self.compare = compare

    def __call__(self, obj: Any) -> _KeyWrapper:
        key = _KeyWrapper(self.compare)
        key.obj = obj  # type: ignore[attr-defined]
        return key


def _key_comparison(comparison: Any) -> Any:
    def method(key: Any, other: Any) -> Any:
        if type(other) is not _KeyWrapper:
            raise TypeError("other argument must be K instance")
        return comparison(key.compare(key.obj, other.obj), 0)  # type: ignore[attr-defined]

    return method


for _name in ("__lt__", "__le__", "__eq__", "__ne__", "__gt__", "__ge__"):
    setattr(_KeyWrapper, _name, _key_comparison(getattr(operator, _name)))


@replaces(functools.cmp_to_key)
def _cmp_to_key(mycmp: Any) -> _KeyWrapper:
    return _KeyWrapper(mycmp)


if sys.version_info < (3, 12):  # where the real method takes a lock

    @replaces(functools.cached_property.__get__)
    def _cached_property(self: Any, instance: Any, owner: Any = None) -> Any:
        if instance is None:
            return self
        cache = getattr(instance, "__dict__", None)
        if self.attrname is None or type(cache) is not dict:
            return call_natively(functools.cached_property.__get__, self, instance, owner)
        if (value := cache.get(self.attrname, _MISSING)) is _MISSING:
            value = cache[self.attrname] = self.func(instance)
        return value


@replaces(operator.countOf)
def _count_of(iterable: Any, wanted: Any, /) -> int:
    return len([item for item in iterable if item is wanted or item == wanted])


@replaces(operator.indexOf)
def _index_of(iterable: Any, wanted: Any, /) -> int:
    for index, item in enumerate(iterable):
        if item is wanted or item == wanted:
            return index
    raise ValueError("sequence.index(x): x not in sequence")


@replaces(operator.concat)
def _concatenate(left: Any, right: Any, /) -> Any:
    if type(left) is type(right) and type(left) in (list, tuple, str):
        return left + right
    return call_natively(operator.concat, left, right)
