"""The methods of dicts that touch their storage. The others are polyfills over these."""

from __future__ import annotations

import types
from collections import OrderedDict
from typing import Any

from magneto._record import attributes, pure, stops, tables
from magneto._record.handlers.iteration import PARTS, VIEW_TYPES, View
from magneto._record.polyfills import dicts as polyfills
from magneto._record.polyfills.sets import viewed
from magneto._record.recorder import Recorder
from magneto._record.registry import handles, methods
from magneto._record.stops import Stop
from magneto._record.values import NONE, TRUE, Constant, Made, Result, Value, boolean
from magneto._trace import checks, steps

_DICTS = (dict, OrderedDict)


def _missing(r: Recorder, key: Value, table: tables.Table | None = None) -> Any:
    if table and table.base is OrderedDict and issubclass(type(key.real), tuple):
        raise Stop(stops.RAISES, "a missing key")  # it spreads a tuple over the error's arguments
    return r.raises(KeyError(key.real), key)


def _writable(r: Recorder, mapping: Value, method: Any) -> tables.Table:
    table = tables.model(r, mapping)
    if table.base is not method.__objclass__:
        raise Stop(stops.UNSUPPORTED, "changing an OrderedDict as a dict")
    return table


@handles(dict)
def _dict(r: Recorder, /, *args: Value, **kwargs: Value) -> Result:
    if args:
        return r.enter(Constant(polyfills.new_dict), list(args), kwargs)
    return tables.new_namespace(kwargs)


@handles(dict.__getitem__)
def _getitem(r: Recorder, mapping: Value, key: Value, /) -> Result:
    if found := tables.find(r, tables.model(r, mapping), key):
        return found
    if type(mapping.real) is not dict:
        if result := attributes.call_special(r, mapping, "__missing__", [key]):
            return result
    raise _missing(r, key)


@handles(dict.get)
def _get(r: Recorder, mapping: Value, key: Value, default: Value = NONE, /) -> Value:
    return tables.find(r, tables.model(r, mapping), key) or default


@handles(*methods("__contains__", dict, set, frozenset))
def _contains(r: Recorder, container: Value, key: Value, /) -> Value:
    if issubclass(type(key.real), set):
        raise Stop(stops.UNSUPPORTED, "a set as a key")
    return boolean(tables.find(r, tables.model(r, container), key))


@handles(*methods("__len__", dict, set, frozenset))
def _len(r: Recorder, container: Value, /) -> Value:
    return tables.length(r, tables.model(r, container))


def _setitem(method: Any) -> Any:
    def handler(r: Recorder, mapping: Value, key: Value, value: Value, /) -> Value:
        tables.store(r, _writable(r, mapping, method), key, value)
        return NONE

    return handler


def _delitem(method: Any) -> Any:
    def handler(r: Recorder, mapping: Value, key: Value, /) -> Value:
        table = _writable(r, mapping, method)
        if tables.find(r, table, key) is None:
            raise _missing(r, key, table)
        tables.remove(r, table, key)
        return NONE

    return handler


def _view(method: Any) -> Any:
    def handler(r: Recorder, mapping: Value, /) -> Value:
        if tables.model(r, mapping).base is not method.__objclass__:
            raise Stop(stops.UNSUPPORTED, "viewing an OrderedDict as a dict")
        return View(method(mapping.real), method, mapping)

    return handler


for _cls in _DICTS:
    handles(_cls.__setitem__)(_setitem(_cls.__setitem__))
    handles(_cls.__delitem__)(_delitem(_cls.__delitem__))
    for _method in methods(" ".join(PARTS), _cls):
        handles(_method)(_view(_method))


@handles(*methods("pop", *_DICTS))
def _pop(r: Recorder, mapping: Value, key: Value, default: Value | None = None, /) -> Value:
    table = tables.model(r, mapping)
    if found := tables.find(r, table, key):
        tables.remove(r, table, key)
    elif default is None:
        raise _missing(r, key, table)
    return found or default  # type: ignore[return-value]


@handles(*methods("clear", *_DICTS, set))
def _clear(r: Recorder, container: Value, /) -> Value:
    table = tables.model(r, container)
    r.before_write(table.birth)
    if table.step is None:
        table.values.clear()
    else:
        table.values = dict.fromkeys(table.values)
    tables.change(r, table, None, table.base.clear)
    table.keys.clear()
    table.complete = table.cleared = True
    table.version += 1
    return NONE


@handles(OrderedDict.move_to_end)
def _move_to_end(r: Recorder, mapping: Value, key: Value, /, last: Value = TRUE) -> Value:
    table = tables.model(r, mapping)
    if tables.find(r, table, key) is None:
        raise _missing(r, key, table)
    tables.change(r, table, key.real, OrderedDict.move_to_end, key, Constant(pure.literal(r, last)))
    table.version += 1
    return NONE


def _viewed(view: Value) -> Value:
    if type(view) is not View:
        raise Stop(stops.UNSUPPORTED, "a view of a dict from outside")
    return view.args[0]


@handles(*methods("__len__", *VIEW_TYPES))
def _view_length(r: Recorder, view: Value, /) -> Value:
    return tables.length(r, tables.model(r, _viewed(view)))


@handles(*methods("__contains__", VIEW_TYPES[0]))
def _has_key(r: Recorder, view: Value, key: Value, /) -> Result:
    return r.call(Constant(dict.__contains__), [_viewed(view), key], {})


@handles(viewed)
def _dict_of_view(r: Recorder, view: Value, /) -> Value:
    return _viewed(view)


@handles(types.MappingProxyType)
def _new_proxy(r: Recorder, mapping: Value, /) -> Value:
    if not issubclass(r.type_of(mapping), dict):
        raise Stop(stops.UNSUPPORTED, "a mappingproxy of something other than a dict")
    return Made(types.MappingProxyType(mapping.real), types.MappingProxyType, mapping)


@handles(polyfills.behind_proxy)
def _behind_proxy(r: Recorder, proxy: Value, /) -> Value:
    if isinstance(proxy, Made):
        return proxy.args[0]
    if r.class_writes:
        raise Stop(stops.UNSUPPORTED, "reading a mappingproxy after a class has changed")
    r.has_read_mappingproxy = True
    r.type_of(proxy)
    return r.read(checks.proxied(proxy.real), steps.CALL, checks.proxied, proxy.step)
