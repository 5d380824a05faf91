"""What generated guards call. Nothing here runs user code or changes anything."""

from __future__ import annotations

import functools
import gc
import struct
import types
import warnings
from collections import OrderedDict
from collections.abc import Iterator
from typing import Any, Generic, cast

from magneto._bytecode.instructions import Marker

MISS = Marker("MISS")
ABSENT = Marker("ABSENT")
NO_ATTRIBUTE = object()  # for the traced `hasattr`; a stored trace finds it without the recorder

# What a read raises when the thing is no longer there, or a computation on values that were read.
Unreadable = (LookupError, AttributeError, ArithmeticError, ValueError)

C_METHOD_TYPES = frozenset(
    {types.MethodDescriptorType, types.WrapperDescriptorType, types.ClassMethodDescriptorType}
)
_IMMUTABLE = 1 << 8
mro_of = type.__dict__["__mro__"].__get__
namespace_of = type.__dict__["__dict__"].__get__


def inherited(cls: type, name: str, after: type | None = None) -> Any:
    """The attribute as it lies in the first class of the MRO to have it, or ABSENT."""
    bases = mro_of(cls)
    if after is not None:
        bases = bases[bases.index(after) + 1 :]
    for base in bases:
        namespace = namespace_of(base)
        if name in namespace:
            return namespace[name]
    return ABSENT


def same_value(value: Any, literal: Any) -> bool:
    """Unlike `==`, tells 1 from True and 0.0 from -0.0, and matches nan."""
    kind = type(literal)
    if type(value) is not kind:
        return False
    if kind is float:
        return struct.pack("d", value) == struct.pack("d", literal)
    if kind is slice:
        value, literal = value.__reduce__()[1], literal.__reduce__()[1]
    if isinstance(literal, tuple):
        return len(value) == len(literal) and all(map(same_value, value, literal))
    if kind is complex or kind is range:
        return repr(value) == repr(literal)
    if hasattr(kind, "tobytes"):
        return bool(value.dtype == literal.dtype and value.tobytes() == literal.tobytes())
    return bool(value == literal)


def differs(value: Any, literal: Any) -> bool:
    return not same_value(value, literal)


def distinct(*objects: Any) -> bool:
    return len(set(map(id, objects))) == len(objects)


def dict_item(table: dict[Any, Any], key: Any) -> Any:
    """`table[key]` past any `__getitem__` or `__missing__` of a subclass."""
    value = dict.get(table, key, ABSENT)
    if value is ABSENT:
        raise KeyError(key)
    return value


def weak_target(ref: Any) -> Any:
    if (target := ref()) is None:
        raise LookupError("the object is gone")
    return target


_SAMPLES: list[Any] = [[], (), range(0), range(1 << 64), "", "\xe9", b"", set(), OrderedDict()]
_SAMPLES += {}, {}.values(), {}.items(), reversed([])
SIMPLE_ITERATORS = frozenset(type(iter(sample)) for sample in _SAMPLES)


def copy_iterator(iterator: Iterator[Any]) -> Iterator[Any]:
    """A second iterator that gives what the first one will."""
    kind = type(iterator)
    if kind not in SIMPLE_ITERATORS and kind not in (enumerate, zip, reversed):
        raise LookupError("advancing it may run user code")
    try:
        make, args, *state = cast(Any, iterator.__reduce__())
    except RuntimeError as changed_size:
        raise LookupError from changed_size
    if kind is enumerate:
        return enumerate(copy_iterator(args[0]), args[1])  # type: ignore[arg-type]
    if kind is zip:
        if state or not distinct(*iterator_parts(iterator)[0]):
            raise LookupError("it may raise, or its parts advance each other")
        return zip(*map(copy_iterator, args), strict=False)
    if type(args[0]) not in (list, tuple, range, str, bytes):
        raise LookupError("a subclass may override indexing")
    copy = make(*args)  # type: ignore[operator]
    if state and state[0] is not None:
        copy.__setstate__(*state)
        if type(args[0]) is list and copy.__reduce__()[2:] != tuple(state):
            raise LookupError("the list has shrunk under it")
    return copy  # type: ignore[no-any-return]


def iterator_parts(iterator: Iterator[Any]) -> tuple[list[Any], list[Any]]:
    """The iterators that advance with this one, itself included, and the containers under them."""
    if type(iterator) not in (enumerate, zip):
        under = gc.get_referents(iterator)
        return [iterator], [part for part in under if isinstance(part, (list, dict, set))]
    iterators, containers = [iterator], []
    for inner in iterator.__reduce__()[1]:
        if type(inner) is not int:
            more = iterator_parts(inner)  # type: ignore[arg-type]
            iterators += more[0]
            containers += more[1]
    return iterators, containers


def independent(iterators: tuple[Iterator[Any], ...], written: tuple[Any, ...]) -> bool:
    """No iterator advances another, or runs over a container that is written."""
    parts = [iterator_parts(iterator) for iterator in iterators]
    under = {id(container) for _, containers in parts for container in containers}
    return distinct(*(each for inner, _ in parts for each in inner)) and under.isdisjoint(
        map(id, written)
    )


def cached_result(cached: Any, /, *args: Any, **kwargs: Any) -> Any:
    """What an `lru_cache` function gives, if it can answer without calling the function."""
    typed = cached.cache_parameters()["typed"]
    key: Any = args
    if kwargs:
        key += (_keyword_mark(), *(part for item in kwargs.items() for part in item))
    if typed:
        key += tuple(map(type, (*args, *kwargs.values())))
    elif len(key) == 1 and type(key[0]) in (int, str):
        key = key[0]
    tables = (part for part in gc.get_referents(cached) if type(part) is dict)
    if not any(key in table for table in tables if table is not cached.__dict__):
        raise KeyError("not cached")
    return cached(*args, **kwargs)


@functools.cache
def _keyword_mark() -> Any:
    """The private object that `lru_cache` puts between positional and keyword arguments."""
    probe = functools.cache(lambda key: None)
    probe(key=0)
    tables = (part for part in gc.get_referents(probe) if type(part) is dict)
    return next(key[0] for table in tables for key in table if type(key) is tuple)


def warning_may_raise(category: type[Warning]) -> bool:
    for action, message, filtered, module, line in warnings.filters:
        if issubclass(category, filtered):
            if action == "error":
                return True
            if message is None and module is None and line == 0:
                break
    return False


def has_flag(cls: type, flag: int) -> bool:
    return bool(type.__dict__["__flags__"].__get__(cls) & flag)


def proxied(proxy: Any) -> Any:
    """The mapping behind a `mappingproxy`."""
    return gc.get_referents(proxy)[0]


def constructor_arguments(obj: Any) -> tuple[Any, ...]:
    """What a C object that pickles as a call, such as `map` or `itemgetter`, was made from."""
    return obj.__reduce__()[1:]  # type: ignore[no-any-return]


def slot_names(cls: type) -> tuple[str, ...] | None:
    """The slots that a copy takes along; None if instances may hold other state in C."""
    names = []
    for base in mro_of(cls):
        namespace = namespace_of(base)
        if base in (object, tuple, list, dict, Generic):
            continue
        if has_flag(base, _IMMUTABLE) or type(namespace.get("__new__")) is type(len):
            return None
        if "__slots__" in namespace:
            names += [
                name
                for name, member in namespace.items()
                if type(member) is types.MemberDescriptorType and member.__objclass__ is base
            ]
    declared = namespace_of(cls).get("__slotnames__")  # usually the cache of `copyreg`
    return tuple(declared if type(declared) is list else names)


def dispatched(dispatch: Any, cls: type) -> Any:
    """The implementation that `functools.singledispatch` picks."""
    try:
        return dispatch(cls)
    except RuntimeError as ambiguous:
        raise LookupError from ambiguous


def fit_64_bits(*numbers: int) -> bool:
    return max(map(abs, numbers), default=0) < 1 << 63


def printed(question: Any, /, *args: Any) -> str:
    """An answer that is not a scalar, in a form that can be guarded."""
    return repr(question(*args))


def unbound_method(function: Any) -> Any:
    """The descriptor that a bound C method came from, or None if it is a plain C function."""
    owner, name = function.__self__, function.__name__
    for cls in (*(mro_of(owner) if issubclass(type(owner), type) else ()), *mro_of(type(owner))):
        found = namespace_of(cls).get(name)
        if type(found) in C_METHOD_TYPES:
            by_class = type(found) is types.ClassMethodDescriptorType
            try:
                if function == (found.__get__(None, owner) if by_class else found.__get__(owner)):
                    return found
            except TypeError:
                continue
    return None


def or_unreadable(function: Any, /, *args: Any, **kwargs: Any) -> Any:
    try:
        return function(*args, **kwargs)
    except Exception as error:
        raise LookupError from error


def field_index(getter: Any) -> int:
    """Of a named tuple's field."""
    return getter.__reduce__()[1][0]  # type: ignore[no-any-return]
