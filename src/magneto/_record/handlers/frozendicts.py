"""Python 3.15's frozendict, which is read through a dict of its entries that nothing else sees."""

from __future__ import annotations

from typing import Any

from magneto._bytecode.primitives import ANY_DICT, FROZENDICT
from magneto._record import sequences, stops, tables
from magneto._record.recorder import Recorder
from magneto._record.registry import handles, replaces
from magneto._record.stops import Stop
from magneto._record.values import Constant, Made, Result, Value
from magneto._trace import steps

_READERS = "__contains__ __getitem__ __iter__ __len__ __reversed__ get items keys values"


def _entries(r: Recorder, frozen: Value, /) -> Value:
    if r.type_of(frozen) is not FROZENDICT:
        raise Stop(stops.UNSUPPORTED, "a subclass of frozendict")
    frozen = r.own(frozen)
    if frozen.content is None:
        frozen.content = r.read(dict(frozen.real), steps.CALL, dict, r.entry_operand(frozen))
    return frozen.content  # type: ignore[no-any-return]


def _reader(method: Any) -> Any:
    return lambda r, frozen, /, *args: r.call(Constant(method), [_entries(r, frozen), *args], {})


def _freeze(entries: dict[Any, Any], /) -> Any:
    """Takes a dict that nothing else refers to."""
    return FROZENDICT(entries)


def _record_freeze(r: Recorder, entries: Value, /) -> Result:
    pairs = map(sequences.new_tuple, tables.entries_of(r, entries))
    made = Made(FROZENDICT(entries.real), FROZENDICT, sequences.new_tuple(pairs))
    made.content = entries
    return made


def _new(source: Any = (), /, **keywords: Any) -> Any:
    if type(source) is FROZENDICT and not keywords:
        return source
    return _freeze(dict(source, **keywords))


def _copy(frozen: Any, /) -> Any:
    return frozen if type(frozen) is FROZENDICT else _freeze({**frozen})


def _merged(left: Any, right: Any, /) -> Any:
    if not issubclass(type(right), ANY_DICT):
        return NotImplemented
    if type(left) is FROZENDICT:
        if type(right) is FROZENDICT and not left:
            return right
        if type(right) in ANY_DICT and not right:
            return left
    return _freeze({**left, **right})


def _comparison(method: Any) -> Any:
    def handler(r: Recorder, left: Value, right: Value, /) -> Result:
        other = _entries(r, right) if issubclass(r.type_of(right), FROZENDICT) else right
        return r.call(Constant(method), [_entries(r, left), other], {})

    return handler


if FROZENDICT is not None:
    handles(_freeze)(_record_freeze)
    replaces(FROZENDICT)(_new)
    replaces(FROZENDICT.copy)(_copy)
    replaces(FROZENDICT.__or__)(_merged)
    for _name in _READERS.split():
        handles(getattr(FROZENDICT, _name))(_reader(getattr(dict, _name)))
    for _name in ("__eq__", "__ne__"):
        handles(getattr(FROZENDICT, _name))(_comparison(getattr(dict, _name)))
