"""The methods of lists, tuples and deques.

Most are done twice: on the real sequence, and on its twin that holds the tracked values.
"""

from __future__ import annotations

import operator
import sys
from collections import deque
from typing import Any

import torch

from magneto._record import limits, pure, sequences, stops
from magneto._record.handlers.iteration import listed
from magneto._record.polyfills import protocols
from magneto._record.polyfills import sequences as polyfills
from magneto._record.recorder import Recorder
from magneto._record.registry import handles, methods
from magneto._record.stops import Stop
from magneto._record.tensors.sizes import as_size
from magneto._record.values import (
    NONE,
    NOT_IMPLEMENTED,
    Constant,
    Input,
    Made,
    Result,
    Value,
    reals,
)

_ALL = (list, tuple, deque, torch.Size)


def _like(owner: type, values: Any) -> Value:
    if owner is deque:
        raise Stop(stops.UNSUPPORTED, "this operation on a deque")
    if owner is torch.Size and all(type(value.real) is int for value in values):
        return as_size(values)
    return sequences.new_list(values) if owner is list else sequences.new_tuple(values)


def _position(r: Recorder, key: Value) -> Any:
    """An int or slice that is guarded in full."""
    if type(key.real) is not slice and not pure.is_scalar(key.real):
        kind = r.type_of(key)
        reason = stops.TENSOR_VALUE if issubclass(kind, torch.Tensor) else stops.UNSUPPORTED
        raise Stop(reason, f"a {kind.__name__} as an index")
    return pure.literal(r, key)


@handles(list)
def _list(r: Recorder, iterable: Value = Constant(()), /) -> Result:
    items = listed(r, iterable)
    return r.run(polyfills.collect, iterable) if items is None else sequences.new_list(items)


@handles(tuple)
def _tuple(r: Recorder, iterable: Value = Constant(()), /) -> Result:
    if r.type_of(iterable) is tuple:
        return iterable
    items = listed(r, iterable)
    if items is None:
        return r.run(protocols.call_with_list, Constant(tuple), iterable)
    return sequences.new_tuple(items)


@handles(torch.Size)
def _size(r: Recorder, iterable: Value = Constant(()), /) -> Result:
    if (items := listed(r, iterable)) is None:
        return r.run(protocols.call_with_list, Constant(torch.Size), iterable)
    if not all(r.type_of(item) is int for item in items):
        return r.compute(torch.Size, sequences.new_tuple(items))
    return as_size(items)


@handles(*methods("__len__", *_ALL))
def _len(r: Recorder, sequence: Value, /) -> Value:
    return sequences.length(r, sequence)


def _getitem(method: Any) -> Any:
    def handler(r: Recorder, sequence: Value, key: Value, /) -> Result:
        if type(key.real) is int:
            if type(key) is Input and r.is_varying(key):
                if found := sequences.item_at_varying(r, sequence, key):
                    return found
            return sequences.item(r, sequence, r.pin(key)) or r.fail(method, sequence, key)
        if not pure.is_plain(key.real):
            if type(key.real) is slice or r.lookup(r.type_of(key), "__index__"):
                return r.run(polyfills.with_index, Constant(method), sequence, key)
        position, values = _position(r, key), sequences.values(r, sequence)
        try:
            picked = values[position]
        except (TypeError, ValueError, IndexError):
            r.fail(method, sequence, key)
        return _like(method.__objclass__, picked) if type(position) is slice else picked

    return handler


def _change(r: Recorder, sequence: Value, name: str, args: list[Value], twins: list[Any]) -> Value:
    """Calls a method that changes the sequence. `twins` are its arguments for the twin."""
    values, base = sequences.values(r, sequence), sequences.model(r, sequence).base
    method = getattr(base, name)
    r.before_write(sequence.birth)
    try:
        result = method(values, *twins)
    except (TypeError, ValueError, IndexError, OverflowError):
        r.fail(method, sequence, *args)
    sequences.log_change(r, sequence, name, *args)
    method(sequence.real, *reals(args))
    return result or NONE


@handles(*methods("append", list, deque))
def _append(r: Recorder, sequence: Value, value: Value, /) -> Value:
    sequences.append(r, sequence, value)
    return NONE


@handles(*methods("extend", list, deque))
def _extend(r: Recorder, sequence: Value, iterable: Value, /) -> Result:
    if (items := listed(r, iterable)) is None:
        return r.run(
            polyfills.extend, Constant(sequences.model(r, sequence).base), sequence, iterable
        )
    for item in items:
        sequences.append(r, sequence, item)
    return NONE


@handles(*methods("__setitem__", list, deque))
def _setitem(r: Recorder, sequence: Value, key: Value, value: Value, /) -> Result:
    position = _position(r, key)
    if type(position) is not slice:
        return _change(r, sequence, "__setitem__", [key, value], [position, value])
    if (items := listed(r, value)) is None:
        return r.run(protocols.call_with_list, Constant(list.__setitem__), sequence, key, value)
    return _change(r, sequence, "__setitem__", [key, sequences.new_tuple(items)], [position, items])


def _by_position(name: str) -> Any:
    def handler(r: Recorder, sequence: Value, /, *args: Value) -> Value:
        return _change(r, sequence, name, list(args), [_position(r, arg) for arg in args])

    return handler


for _name in ("pop", "popleft", "reverse", "rotate", "clear", "__delitem__"):
    handles(*methods(_name, list, deque))(_by_position(_name))


@handles(*methods("insert", list, deque))
def _insert(r: Recorder, sequence: Value, index: Value, value: Value, /) -> Value:
    return _change(r, sequence, "insert", [index, value], [_position(r, index), value])


@handles(deque.appendleft)
def _appendleft(r: Recorder, queue: Value, value: Value, /) -> Value:
    return _change(r, queue, "appendleft", [value], [value])


@handles(list.copy)
def _copy(r: Recorder, sequence: Value, /) -> Value:
    return sequences.new_list(sequences.values(r, sequence))


@handles(polyfills.limit_deque)
def _limit_deque(r: Recorder, queue: Value, limit: Value, /) -> Value:
    if type(queue) is not Made or queue.content.values or type(limit.real) not in (int, type(None)):
        raise Stop(stops.UNSUPPORTED, "initialising a deque again")
    if not 0 <= (r.pin(limit) or 0) <= sys.maxsize:
        r.fail(deque, Constant(()), limit)
    queue.content.values = deque(maxlen=limit.real)
    queue.later += ((polyfills.limit_deque, (limit,), {}),)
    polyfills.limit_deque(queue.real, limit.real)
    return NONE


def _concatenation(method: Any) -> Any:
    owner = method.__objclass__

    def handler(r: Recorder, sequence: Value, other: Value, /) -> Value:
        if not issubclass(r.type_of(other), tuple if owner is torch.Size else owner):
            return NOT_IMPLEMENTED if owner is torch.Size else r.fail(method, sequence, other)
        pair = (other, sequence) if method.__name__ == "__radd__" else (sequence, other)
        return _like(owner, [*sequences.values(r, pair[0]), *sequences.values(r, pair[1])])

    return handler


def _repetition(method: Any) -> Any:
    def handler(r: Recorder, sequence: Value, count: Value, /) -> Value:
        if not hasattr(type(times := _position(r, count)), "__index__"):
            raise Stop(stops.RAISES, "repeating a sequence")
        if times == 1 and type(sequence.real) is tuple:
            return sequence
        values = list(sequences.values(r, sequence))
        if abs(times) * max(len(values), 1) > 10 * limits.CONTAINER_LENGTH:
            raise Stop(stops.LIMIT, f"a sequence of {len(values) * times} items is made")
        return _like(method.__objclass__, values * operator.index(times))

    return handler


def _comparison(method: Any) -> Any:
    owner = tuple if method.__objclass__ is torch.Size else method.__objclass__
    function = getattr(operator, method.__name__)

    def handler(r: Recorder, left: Value, right: Value, /) -> Result:
        if not issubclass(r.type_of(right), owner):
            return NOT_IMPLEMENTED
        pair = [sequences.new_tuple(sequences.values(r, side)) for side in (left, right)]
        if all(_is_settled(r, side) for side in pair):
            return r.compute(function, *pair)
        return r.run(polyfills.compare, Constant(function), *pair)

    return handler


def _is_settled(r: Recorder, value: Value) -> bool:
    """Whether guards by value decide what it equals. As an item, a NaN equals only itself."""
    return pure.is_plain(value.real) and not any(
        r.is_varying(leaf) or leaf.real != leaf.real for leaf in pure.leaves(r, value)
    )


def _search(method: Any, polyfill: Any) -> Any:
    def handler(r: Recorder, sequence: Value, /, *args: Value) -> Result:
        items = sequences.new_tuple(sequences.values(r, sequence))
        if type(sequence.real) in pure.SEQUENCE_TYPES:
            if all(_is_settled(r, value) for value in (items, *args)):
                return r.compute(method, sequence, *args)
        owner = [Constant(method.__objclass__)] if polyfill is polyfills.index_of else []
        return r.run(polyfill, *owner, items, *args)

    return handler


for _method in methods("__getitem__", *_ALL):
    handles(_method)(_getitem(_method))
for _method in methods("__add__ __radd__", *_ALL):
    handles(_method)(_concatenation(_method))
for _method in methods("__mul__ __rmul__", *_ALL):
    handles(_method)(_repetition(_method))
for _method in methods("__eq__ __ne__ __lt__ __le__ __gt__ __ge__", *_ALL):
    handles(_method)(_comparison(_method))
for _name, _polyfill in [
    ("__contains__", protocols.contains_by_iterating),
    ("index", polyfills.index_of),
    ("count", polyfills.count_of),
]:
    for _method in methods(_name, *_ALL):
        handles(_method)(_search(_method, _polyfill))
