"""The methods of builtin containers that can be said in terms of simpler ones."""

from __future__ import annotations

import collections
import gc
import operator
import types
from collections import OrderedDict, defaultdict, deque
from typing import Any

import torch

from magneto._record.registry import methods, replaces

_MISSING = object()
_KEYS, _ITEMS = type({}.keys()), type({}.items())
_SETS = (set, frozenset)

# Sequences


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


def index_of(items: tuple[Any, ...], wanted: Any, start: Any = 0, stop: Any = None) -> int:
    for index in range(len(items))[start:stop]:
        if items[index] is wanted or items[index] == wanted:
            return index
    raise ValueError("sequence.index(x): x not in sequence")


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


@replaces(deque.extendleft)
def _extend_left(queue: deque[Any], iterable: Any, /) -> None:
    for item in list(iterable):
        deque.appendleft(queue, item)


@replaces(deque.copy, deque.__copy__)
def _copy_deque(queue: deque[Any], /) -> deque[Any]:
    return type(queue)(queue) if queue.maxlen is None else type(queue)(queue, queue.maxlen)


# Dicts


def _pairs(source: Any) -> Any:
    if isinstance(source, dict) and type(source).__iter__ is dict.__iter__:
        return list(dict.items(source))
    if hasattr(source, "keys"):
        return ((key, source[key]) for key in list(source.keys()))
    return (_pair(index, tuple(item)) for index, item in enumerate(source))


def _pair(index: int, item: tuple[Any, ...]) -> tuple[Any, ...]:
    if len(item) != 2:
        sequence = f"dictionary update sequence element #{index}"
        raise ValueError(f"{sequence} has length {len(item)}; 2 is required")
    return item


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
    defaultdict.default_factory.__set__(mapping, factory)  # type: ignore[union-attr]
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
    return {**left, **right} if isinstance(right, dict) else NotImplemented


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
    for key in (OrderedDict if isinstance(left, OrderedDict) else dict).__iter__(left):
        one, other = dict.get(left, key), dict.get(right, key, _MISSING)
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


@replaces(collections._count_elements)  # type: ignore[attr-defined]
def _count_elements(counts: Any, iterable: Any, /) -> None:
    for item in iterable:
        counts[item] = counts.get(item, 0) + 1


@replaces(types.SimpleNamespace.__init__)
def _init_namespace(namespace: Any, /, **attributes: Any) -> None:
    namespace.__dict__.update(attributes)


def behind_proxy(proxy: Any) -> Any:
    return gc.get_referents(proxy)[0]


def _forward(name: str) -> None:
    def forwarded(proxy: Any, /, *args: Any) -> Any:
        return getattr(behind_proxy(proxy), name)(*args)

    replaces(*methods(name, types.MappingProxyType))(forwarded)


for _name in [
    "__getitem__",
    "__contains__",
    "__len__",
    "__iter__",
    "__reversed__",
    "get",
    "keys",
    "values",
    "items",
    "copy",
]:
    _forward(_name)

# Sets


def fill_set(members: set[Any], iterable: Any) -> set[Any]:
    for item in iterable:
        set.add(members, item)
    return members


def _like(model: Any, members: set[Any]) -> Any:
    return frozenset(members) if isinstance(model, frozenset) else members


@replaces(set.update)
def _update_set(members: set[Any], /, *others: Any) -> None:
    for other in others:
        fill_set(members, list(other) if other is members else other)


@replaces(set.__init__)
def _init_set(members: set[Any], iterable: Any = (), /) -> None:
    set.clear(members)
    fill_set(members, iterable)


@replaces(set.remove)
def _remove_member(members: set[Any], item: Any, /) -> None:
    if not set.__contains__(members, item):
        raise KeyError(item)
    set.discard(members, item)


@replaces(*methods("union copy", *_SETS))
def _union(members: Any, /, *others: Any) -> Any:
    made = set(members)
    made.update(*others)
    return _like(members, made)


@replaces(*methods("intersection", *_SETS))
def _intersection(members: Any, /, *others: Any) -> Any:
    made = set(members)
    for other in others:
        if isinstance(other, _SETS) and len(other) > len(made):
            made = {item for item in made if item in other}
        else:
            made = {item for item in other if item in made}
    return _like(members, made)


@replaces(*methods("difference", *_SETS))
def _difference(members: Any, /, *others: Any) -> Any:
    made = set(members)
    made.difference_update(*others)
    return _like(members, made)


@replaces(*methods("symmetric_difference", *_SETS))
def _symmetric_difference(members: Any, other: Any, /) -> Any:
    made = set(members)
    made.symmetric_difference_update(other)
    return _like(members, made)


@replaces(set.difference_update)
def _difference_update(members: set[Any], /, *others: Any) -> None:
    for other in others:
        for item in list(other):
            set.discard(members, item)


@replaces(set.intersection_update)
def _intersection_update(members: set[Any], /, *others: Any) -> None:
    set.difference_update(members, set.difference(members, set.intersection(members, *others)))


@replaces(set.symmetric_difference_update)
def _symmetric_difference_update(members: set[Any], other: Any, /) -> None:
    for item in set(other):
        (set.discard if set.__contains__(members, item) else set.add)(members, item)


@replaces(*methods("issubset", *_SETS))
def _issubset(members: Any, other: Any, /) -> bool:
    other = other if isinstance(other, (*_SETS, _KEYS, _ITEMS)) else set(other)
    return all([item in other for item in members])


@replaces(*methods("issuperset", *_SETS))
def _issuperset(members: Any, other: Any, /) -> bool:
    return all(item in members for item in other)


@replaces(*methods("isdisjoint", *_SETS, _KEYS))
def _isdisjoint(members: Any, other: Any, /) -> bool:
    return not any(item in members for item in other)


def _set_operator(name: str, operation: Any, update: Any) -> None:
    def forward(left: Any, right: Any, /) -> Any:
        return operation(left, right) if isinstance(right, _SETS) else NotImplemented

    def reflected(right: Any, left: Any, /) -> Any:
        return operation(left, right) if isinstance(left, _SETS) else NotImplemented

    def in_place(left: Any, right: Any, /) -> Any:
        if not isinstance(right, _SETS):
            return NotImplemented
        update(left, right)
        return left

    def of_keys(keys: Any, other: Any, /) -> Any:
        return operation(set(keys), other)

    def of_keys_reflected(keys: Any, other: Any, /) -> Any:
        return operation(set(other), keys)

    replaces(*methods(f"__{name}__", *_SETS))(forward)
    replaces(*methods(f"__r{name}__", *_SETS))(reflected)
    replaces(*methods(f"__i{name}__", set))(in_place)
    replaces(*methods(f"__{name}__", _KEYS))(of_keys)
    replaces(*methods(f"__r{name}__", _KEYS))(of_keys_reflected)


_set_operator("or", _union, set.update)
_set_operator("and", _intersection, set.intersection_update)
_set_operator("sub", _difference, set.difference_update)
_set_operator("xor", _symmetric_difference, set.symmetric_difference_update)


def _set_comparison(name: str) -> None:
    by_size = getattr(operator, "eq" if name == "ne" else name)

    def comparison(left: Any, right: Any, /) -> Any:
        if not isinstance(right, _SETS if isinstance(left, _SETS) else (*_SETS, _KEYS, _ITEMS)):
            return NotImplemented
        small, large = (right, left) if name[0] == "g" else (left, right)
        holds = by_size(len(left), len(right)) and _issubset(small, large)
        return not holds if name == "ne" else holds

    replaces(*methods(f"__{name}__", *_SETS, _KEYS))(comparison)


for _name in ("eq", "ne", "lt", "le", "gt", "ge"):
    _set_comparison(_name)
