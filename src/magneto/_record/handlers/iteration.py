"""Making iterators and advancing them, generators included."""

from __future__ import annotations

import collections
import functools
import sys
import types
from typing import Any

from magneto._bytecode import primitives
from magneto._bytecode.instructions import EXHAUSTED
from magneto._interp import generators as proxies
from magneto._record import attributes, cursors, fields, generators, pure, sequences, stops, tables
from magneto._record.polyfills import iterators as polyfills
from magneto._record.polyfills import itertools as combinatorics
from magneto._record.polyfills import protocols
from magneto._record.recorder import Recorder
from magneto._record.registry import gets, handles, methods
from magneto._record.stops import Stop, name_of
from magneto._record.values import NONE, Constant, Made, Result, Value, reals
from magneto._trace import checks

_SEQUENCES = (tuple, list, collections.deque)
_CONSTANT_SEQUENCES = (range, str, bytes)
_TABLES = (dict, collections.OrderedDict, set, frozenset)
PARTS = ("keys", "values", "items")
VIEW_TYPES = [type(getattr(cls(), part)()) for cls in _TABLES[:2] for part in PARTS]


class View(Made):
    """A dict's keys, values or items. Its maker is the method of that name."""


def listed(r: Recorder, iterable: Value) -> list[Value] | None:
    """The items of a builtin container, without running any code or using anything up."""
    if type(iterable) is View:
        table = tables.model(r, iterable.args[0])
        part = iterable.maker.__name__
        return [cursors.entry_part(r, table, key, part) for key in tables.keys(r, table)]
    method = r.lookup(r.type_of(iterable), "__iter__")
    if method is None or type(method.real) is not types.WrapperDescriptorType:
        return None
    owner = method.real.__objclass__
    if owner in _SEQUENCES:
        return list(sequences.values(r, iterable))
    if owner in _TABLES:
        return tables.keys(r, tables.model(r, iterable))
    if type(iterable.real) in _CONSTANT_SEQUENCES and len(iterable.real[:1001]) <= 1000:
        return list(map(Constant, r.pin(iterable)))
    return None


def _over_container(method: Any) -> Any:
    backward, owner = method.__name__ == "__reversed__", method.__objclass__

    def handler(r: Recorder, container: Value, /) -> Value:
        cursor: cursors.Cursor
        start = Made(None, method, container)
        if owner in _SEQUENCES:
            items = sequences.values(r, container)
            cursor = cursors.OverSequence(method, container, items, backward)
        elif owner in _CONSTANT_SEQUENCES:
            cursor = cursors.OverSequence(method, container, pure.literal(r, container), backward)
        elif owner in _TABLES:
            table = tables.model(r, container)
            if table.base is not owner:
                raise Stop(stops.UNSUPPORTED, "iterating over an OrderedDict as a dict")
            cursor = cursors.OverTable(r, start, table, "keys", backward)
        elif type(container) is View:
            table = tables.model(r, container.args[0])
            cursor = cursors.OverTable(r, start, table, container.maker.__name__, backward)
        else:
            raise Stop(stops.UNSUPPORTED, "a view of a dict from outside")
        return cursors.new_iterator(method(container.real), cursor)

    return handler


for _method in methods(
    "__iter__ __reversed__", *_SEQUENCES, *_CONSTANT_SEQUENCES, *_TABLES, *VIEW_TYPES
):
    handles(_method)(_over_container(_method))

_REVERSIBLE: list[Any] = [collections.deque(), {}, {}.values(), {}.items()]
_SELF_ITERATING: set[type] = {types.GeneratorType, zip, map, filter, enumerate, reversed}
_SELF_ITERATING |= {*checks.SIMPLE_ITERATORS, type(iter(collections.deque()))}
_SELF_ITERATING |= {type(reversed(container)) for container in _REVERSIBLE}


@handles(*methods("__iter__", *_SELF_ITERATING))
def _itself(r: Recorder, iterator: Value, /) -> Value:
    return iterator


@handles(iter)
def _iter(r: Recorder, iterable: Value, sentinel: Value | None = None, /) -> Result:
    if sentinel is not None:
        return r.run(polyfills.call_until, iterable, sentinel)
    cls = r.type_of(iterable)
    method = r.lookup(cls, "__iter__")
    if method is None and r.lookup(cls, "__getitem__") and not issubclass(cls, dict):
        return r.call(Constant(polyfills.ByIndex), [iterable], {})
    if method is None or (method.real is None and r.is_object(method, None)):
        r.fail(iter, iterable)
    if type(method.real) is types.WrapperDescriptorType:
        return r.call(method, [iterable], {})
    return r.run(protocols.iterate, iterable)


@handles(reversed)
def _reversed(r: Recorder, sequence: Value, /) -> Result:
    cls = r.type_of(sequence)
    method = r.lookup(cls, "__reversed__")
    if method is not None and not r.is_object(method, None):
        return attributes.call_special(r, sequence, "__reversed__", [])  # type: ignore[return-value]
    if (method is None and pure.is_plain(sequence.real)) or cls is tuple:
        if issubclass(cls, (tuple, str, bytes)):
            items = sequences.values(r, sequence) if issubclass(cls, tuple) else r.pin(sequence)
            cursor = cursors.OverSequence(reversed, sequence, items, True)
            return cursors.new_iterator(reversed(sequence.real), cursor)
    if method is not None or not (r.lookup(cls, "__getitem__") and r.lookup(cls, "__len__")):
        raise Stop(stops.RAISES, "reversed()")
    return r.call(Constant(polyfills.BackwardByIndex), [sequence], {})


@handles(primitives.advance)
def _advance(r: Recorder, iterator: Value, /) -> Result:
    if cursor := cursors.cursor_of(r, iterator):
        return cursors.advance(r, iterator, cursor) or Constant(EXHAUSTED)
    cls = r.type_of(iterator)
    if cls is types.GeneratorType:
        generators.activity(r, iterator)  # one from outside is a stop here, not a frame deeper
    elif cls not in _LAZY and (method := r.lookup(cls, "__next__")):
        if type(method.real) is types.WrapperDescriptorType:
            raise Stop(stops.UNKNOWN_CALL, f"advancing {name_of(iterator.real)}")
    return r.run(primitives.advance, iterator)


@handles(next)
def _next(r: Recorder, iterator: Value, default: Value | None = None, /) -> Result:
    if default is not None:
        return r.run(protocols.next_or, iterator, default)
    return attributes.call_special(r, iterator, "__next__", []) or r.fail(next, iterator)


@handles(*methods("__next__", *_SELF_ITERATING))
def _next_method(r: Recorder, iterator: Value, /) -> Result:
    if cursor := cursors.cursor_of(r, iterator):
        if item := cursors.advance(r, iterator, cursor):
            return item
        raise r.raises(StopIteration())
    cls = type(iterator.real)
    if cls is types.GeneratorType:
        return generators.resume(r, iterator)
    if cls not in _LAZY:
        raise Stop(stops.UNKNOWN_CALL, f"advancing {name_of(iterator.real)}")
    return r.run(_LAZY[cls], sequences.new_tuple(fields.made_from(r, iterator)))


# These keep no state of their own, so the real object stays right while its parts are traced.
_LAZY: dict[type, Any] = {
    zip: polyfills.next_of_zip,
    map: polyfills.next_of_map,
    filter: polyfills.next_of_filter,
}


@handles(polyfills.is_c_iterator)
def _is_c_iterator(r: Recorder, iterator: Value, /) -> Value:
    kind = r.type_of(iterator)
    return Constant(kind in _SELF_ITERATING or issubclass(kind, polyfills.StandIn))


@handles(polyfills.lazy)
def _lazy(r: Recorder, cls: Value, parts: Value, /) -> Value:
    """All the iterables among the parts are C iterators by now."""
    args = list(sequences.values(r, parts))
    inner = args if r.pin(cls) is zip else args[1:]
    real = cls.real(*reals(args))
    found = [cursors.cursor_of(r, iterator) for iterator in inner]
    if cls.real is zip and all(found):
        return cursors.new_iterator(real, cursors.Zipping(args, found))  # type: ignore[arg-type]
    return Made(real, cls.real, *args)


@handles(polyfills.counted)
def _counted(r: Recorder, iterator: Value, start: Value, /) -> Result:
    cursor = cursors.cursor_of(r, iterator)
    if cursor is None or r.is_varying(start):
        return r.call(Constant(polyfills.Counting), [iterator, start], {})
    counting = cursors.Enumerating(iterator, cursor, r.pin(start))
    return cursors.new_iterator(enumerate(iterator.real, start.real), counting)


@handles(types.GeneratorType.send)
def _send(r: Recorder, generator: Value, value: Value, /) -> Result:
    return generators.resume(r, generator, sent=value)


@handles(types.GeneratorType.throw)
def _throw(r: Recorder, generator: Value, /, *exception: Value) -> Result:
    generators.activity(r, generator)
    if len(exception) > 1 and sys.version_info >= (3, 12):
        raise Stop(stops.UNSUPPORTED, "the deprecated form of throw()")
    if len(exception) == 1 and issubclass(r.type_of(exception[0]), BaseException):
        return generators.resume(r, generator, thrown=exception[0])
    return r.run(protocols.throw_normalised, generator, *exception)


@handles(types.GeneratorType.close)
def _close(r: Recorder, generator: Value, /) -> Result:
    activity = generators.activity(r, generator)
    if activity.frame is generators.RUNNING or activity.has_cleanup():
        return r.run(protocols.close_generator, generator)
    activity.frame = generators.FINISHED
    return NONE


@handles(combinatorics.selections)
def _selections(r: Recorder, function: Value, count: Value, length: Value, /) -> Value:
    return r.compute(functools.partial(combinatorics.selections, r.pin(function)), count, length)


def _generator_getter(name: str) -> Any:
    return lambda r, generator: r.run(protocols.generator_attribute, generator, Constant(name))


for _name, _getter in vars(types.GeneratorType).items():
    if _name.startswith("gi_"):
        gets(_getter)(_generator_getter(_name))


@handles(proxies.attribute)
def _generator_attribute(r: Recorder, generator: Value, name: Value, /) -> Value:
    raise Stop(stops.UNSUPPORTED, f"reading a generator's {name.real}")
