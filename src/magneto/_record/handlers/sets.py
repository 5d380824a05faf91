"""The methods of sets that touch their storage. The others are polyfills over these."""

from __future__ import annotations

from magneto._record import sequences, stops, tables
from magneto._record.handlers.iteration import listed
from magneto._record.polyfills import protocols
from magneto._record.polyfills import sets as polyfills
from magneto._record.recorder import Recorder
from magneto._record.registry import handles
from magneto._record.stops import Stop
from magneto._record.values import NONE, Constant, Made, Result, Value, reals


@handles(set)
def _set(r: Recorder, iterable: Value = Constant(()), /) -> Result:
    return r.run(polyfills.fill_set, tables.new_table(set(), set), iterable)


@handles(frozenset)
def _frozenset(r: Recorder, iterable: Value = Constant(()), /) -> Result:
    if r.type_of(iterable) is frozenset:
        return iterable
    if (items := listed(r, iterable)) is None:
        return r.run(protocols.call_with_list, Constant(frozenset), iterable)
    for item in items:
        tables.admit(r, item)
    real = frozenset(reals(items))
    if all(type(item) is Constant for item in items):
        return Constant(real)
    made = Made(real, frozenset, sequences.new_tuple(items))
    made.content = table = tables.Table(real, None)
    table.values = dict.fromkeys(real, NONE)
    table.keys = {item.real: item for item in reversed(items)}
    return made


@handles(set.add)
def _add(r: Recorder, members: Value, item: Value, /) -> Value:
    tables.store(r, tables.model(r, members), item)
    return NONE


@handles(set.discard)
def _discard(r: Recorder, members: Value, item: Value, /) -> Value:
    if issubclass(type(item.real), set):
        raise Stop(stops.UNSUPPORTED, "a set as a key")
    table = tables.model(r, members)
    if tables.find(r, table, item):
        tables.remove(r, table, item)
    return NONE


@handles(protocols.vouch)
def _vouch(r: Recorder, key: Value, /) -> Value:
    r.vouched_keys[id(key.real)] = key
    return key
