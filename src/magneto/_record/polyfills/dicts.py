"""The methods of dicts and their kin that can be said in terms of simpler ones."""

from __future__ import annotations

import collections
import gc
import types
from collections import OrderedDict, defaultdict
from typing import Any

from magneto._bytecode.primitives import ANY_DICT, claims_iteration
from magneto._record.polyfills.protocols import call_natively
from magneto._record.registry import methods, replaces

_MISSING = object()


def _pairs(source: Any) -> Any:
    if isinstance(source, dict) and type(source).__iter__ is dict.__iter__:
        return list(dict.items(source))
    if hasattr(source, "keys"):
        return ((key, source[key]) for key in list(source.keys()))
    return map(_pair, enumerate(source))


def _pair(numbered: tuple[int, Any]) -> Any:
    index, item = numbered
    if claims_iteration(item) and len(item := tuple(item)) == 2:
        return item
    call_natively(dict, [(None, None)] * index + [item])  # for its error


def new_dict(source: Any, /, **keywords: Any) -> dict[Any, Any]:
    made: dict[Any, Any] = {}
    _update(made, source, **keywords)
    return made


@replaces(dict.update, dict.__init__)
def _update(mapping: dict[Any, Any], source: Any = _MISSING, /, **keywords: Any) -> None:
    if source is not _MISSING:
        for key, value in _pairs(source):
            dict.__setitem__(mapping, key, value)
    for key, value in keywords.items():
        dict.__setitem__(mapping, key, value)


@replaces(OrderedDict.update, OrderedDict.__init__)
def _update_ordered(mapping: Any, source: Any = _MISSING, /, **keywords: Any) -> None:
    if source is not _MISSING:
        if type(source) is not dict and hasattr(source, "keys"):
            source = _by_keys(source)
        for key, value in _pairs(source):
            mapping[key] = value
    for key, value in keywords.items():
        mapping[key] = value


def _by_keys(source: Any) -> list[Any]:
    return [(key, source[key]) for key in source.keys()]


@replaces(defaultdict.__init__)
def _init_default(mapping: Any, factory: Any = None, /, *args: Any, **keywords: Any) -> None:
    if factory is not None and not callable(factory):
        raise TypeError("first argument must be callable or None")
    defaultdict.default_factory.__set__(mapping, factory)  # type: ignore[misc,union-attr]
    dict.update(mapping, *args, **keywords)


@replaces(defaultdict.__missing__)
def _default(mapping: Any, key: Any, /) -> Any:
    if mapping.default_factory is None:
        raise KeyError(key)
    mapping[key] = value = mapping.default_factory()
    return value


@replaces(dict.setdefault)
def _setdefault(mapping: dict[Any, Any], key: Any, default: Any = None, /) -> Any:
    if not dict.__contains__(mapping, key):
        dict.__setitem__(mapping, key, default)
    return dict.get(mapping, key)


@replaces(OrderedDict.setdefault)
def _setdefault_ordered(mapping: Any, /, key: Any, default: Any = None) -> Any:
    if key in mapping:
        return mapping[key]
    mapping[key] = default
    return default


@replaces(dict.popitem)
def _popitem(mapping: dict[Any, Any], /) -> tuple[Any, Any]:
    for key in dict.__reversed__(mapping):
        return key, dict.pop(mapping, key)
    raise KeyError("popitem(): dictionary is empty")


@replaces(OrderedDict.popitem)
def _popitem_ordered(mapping: Any, /, last: bool = True) -> tuple[Any, Any]:
    for key in OrderedDict.__reversed__(mapping) if last else OrderedDict.__iter__(mapping):
        return key, OrderedDict.pop(mapping, key)
    raise KeyError("dictionary is empty")


@replaces(dict.copy)
def _copy(mapping: dict[Any, Any], /) -> dict[Any, Any]:
    return {**mapping}


@replaces(OrderedDict.copy)
def _copy_ordered(mapping: Any, /) -> Any:
    made = type(mapping)()
    for key in OrderedDict.__iter__(mapping):
        made[key] = mapping[key]
    return made


@replaces(defaultdict.copy, defaultdict.__copy__)
def _copy_default(mapping: Any, /) -> Any:
    return type(mapping)(mapping.default_factory, mapping)


@replaces(*methods("fromkeys", dict, OrderedDict))
def _fromkeys(cls: Any, keys: Any, value: Any = None, /) -> Any:
    made = cls()
    for key in keys:
        made[key] = value
    return made


@replaces(dict.__or__)
def _merged(left: dict[Any, Any], right: Any, /) -> Any:
    return {**left, **right} if isinstance(right, ANY_DICT) else NotImplemented


@replaces(dict.__ror__)
def _merged_reflected(right: dict[Any, Any], left: Any, /) -> Any:
    return {**left, **right} if isinstance(left, dict) else NotImplemented


@replaces(dict.__ior__)
def _merge(mapping: dict[Any, Any], source: Any, /) -> Any:
    dict.update(mapping, source)
    return mapping


@replaces(dict.__eq__)
def _dicts_equal(left: Any, right: Any, /) -> Any:
    if not issubclass(type(right), dict):
        return NotImplemented
    if dict.__len__(left) != dict.__len__(right):
        return False
    for key, one in list(
        (OrderedDict if issubclass(type(left), OrderedDict) else dict).items(left)
    ):
        other = dict.get(right, key, _MISSING)
        if other is _MISSING or not (one is other or one == other):
            return False
    return True


@replaces(OrderedDict.__eq__)
def _ordered_equal(left: Any, right: Any, /) -> Any:
    equal = dict.__eq__(left, right)
    if equal is True and isinstance(right, OrderedDict):
        return list(OrderedDict.__iter__(left)) == list(OrderedDict.__iter__(right))
    return equal


@replaces(dict.__ne__)
def _dicts_unequal(left: Any, right: Any, /) -> Any:
    equal = dict.__eq__(left, right)
    return equal if equal is NotImplemented else not equal


@replaces(OrderedDict.__ne__)
def _ordered_unequal(left: Any, right: Any, /) -> Any:
    equal = OrderedDict.__eq__(left, right)
    return equal if equal is NotImplemented else not equal


@replaces(OrderedDict.__or__)
def _merged_ordered(left: Any, right: Any, /) -> Any:
    if not isinstance(right, ANY_DICT):
        return NotImplemented
    return OrderedDict.__ior__(type(left)(left), right)


@replaces(OrderedDict.__ior__)
def _merge_ordered(mapping: Any, source: Any, /) -> Any:
    OrderedDict.update(mapping, source)
    return mapping


@replaces(collections._count_elements)  # type: ignore[attr-defined]
def _count_elements(counts: Any, iterable: Any, /) -> None:
    for item in iterable:
        counts[item] = counts.get(item, 0) + 1


@replaces(types.SimpleNamespace.__init__)
def _init_namespace(namespace: Any, /, **attributes: Any) -> None:
    namespace.__dict__.update(attributes)


@replaces(types.SimpleNamespace.__eq__)
def _namespaces_equal(left: Any, right: Any, /) -> Any:
    return vars(left) == vars(right) if isinstance(right, types.SimpleNamespace) else NotImplemented


def behind_proxy(proxy: Any) -> Any:
    return gc.get_referents(proxy)[0]


def _forward(name: str) -> None:
    def forwarded(proxy: Any, /, *args: Any) -> Any:
        return getattr(behind_proxy(proxy), name)(*args)

    replaces(*methods(name, types.MappingProxyType))(forwarded)


_FORWARDED = "__getitem__ __contains__ __len__ __iter__ __reversed__ get keys values items copy"
for _name in _FORWARDED.split():
    _forward(_name)
