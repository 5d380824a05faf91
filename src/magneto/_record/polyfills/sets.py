"""The methods of sets and of set-like views that can be said in terms of simpler ones."""

from __future__ import annotations

import gc
import operator
from typing import Any

from magneto._record.registry import methods, replaces

_KEYS: Any = type({}.keys())
_ITEMS: Any = type({}.items())
_MISSING = object()
_SETS = (set, frozenset)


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
    if not others and type(members) is frozenset:
        return members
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


@replaces(_ITEMS.__contains__)
def _has_entry(entries: Any, entry: Any, /) -> bool:
    if not issubclass(type(entry), tuple) or tuple.__len__(entry) != 2:
        return False
    key, wanted = tuple.__iter__(entry)
    found = dict.get(viewed(entries), key, _MISSING)
    return found is not _MISSING and (found is wanted or bool(found == wanted))


def viewed(view: Any) -> Any:
    return gc.get_referents(view)[0]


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
