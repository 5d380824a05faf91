"""The basic operations that APPLY names, for those that no builtin performs.

Each behaves as CPython's instruction does when called natively. A domain may know one by its
identity; if not it interprets the body, so a body never needs the operation that it defines.
"""

from __future__ import annotations

import builtins
import types
from collections.abc import Iterator
from types import CellType, CodeType, FunctionType
from typing import Any, Final

from magneto._bytecode.instructions import EXHAUSTED
from magneto._bytecode.versions import VERSION

SEQUENCE_FLAG: Final = 1 << 5
MAPPING_FLAG: Final = 1 << 6
IMMUTABLE_TYPE_FLAG: Final = 1 << 8
MATCH_SELF_FLAG: Final = 1 << 22
LIST_OR_TUPLE_FLAGS: Final = 1 << 25 | 1 << 26

# Both are None before 3.15.
FROZENDICT: Final[Any] = getattr(builtins, "frozendict", None) if VERSION >= (3, 15) else None
LAZY_IMPORT: Final[Any] = getattr(types, "LazyImportType", None)
ANY_DICT: Final[tuple[Any, ...]] = (dict, FROZENDICT) if FROZENDICT else (dict,)
FROZEN_TABLES: Final = (frozenset, *ANY_DICT[1:])

_COUNTS_EXCESS_VALUES: Final = VERSION >= (3, 14)
_BLAMES_ONLY_MISSING_KEYS: Final = VERSION >= (3, 15)


def build_tuple(*items: Any) -> tuple[Any, ...]:
    return items


def build_list(*items: Any) -> list[Any]:
    return list(items)


def build_set(*items: Any) -> set[Any]:
    return set(items)


def build_dict(*alternating_keys_and_values: Any) -> dict[Any, Any]:
    flat = alternating_keys_and_values
    return dict(zip(flat[::2], flat[1::2], strict=True))


def build_string(*parts: str) -> str:
    return "".join(parts)


def load_global(function: Any, name: str) -> Any:
    for scope in (function.__globals__, function.__builtins__):
        try:
            value = scope[name]
        except KeyError:
            continue
        if type(value) is LAZY_IMPORT:
            value = function.__globals__[name] = value.resolve()
        return value
    raise _undefined(name)


def store_global(value: Any, function: Any, name: str) -> None:
    dict.__setitem__(function.__globals__, name, value)


def delete_global(function: Any, name: str) -> None:
    if not dict.__contains__(function.__globals__, name):
        raise _undefined(name)
    dict.__delitem__(function.__globals__, name)


def _undefined(name: str) -> NameError:
    return NameError(f"name '{name}' is not defined", name=name)


def load_cell(cell: CellType, name: str, is_free: bool) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        pass
    unbound = f"variable '{name}' where it is not associated with a value"
    if is_free:
        raise NameError(f"cannot access free {unbound} in enclosing scope", name=name)
    raise UnboundLocalError(f"cannot access local {unbound}")


def store_cell(value: Any, cell: CellType) -> None:
    cell.cell_contents = value


def delete_cell(cell: CellType, name: str, is_free: bool) -> None:
    load_cell(cell, name, is_free)
    del cell.cell_contents


def advance(iterator: Iterator[Any]) -> Any:
    try:
        return next(iterator)
    except StopIteration:
        return EXHAUSTED


def unpack(iterable: Any, n: int) -> tuple[Any, ...]:
    iterator = _iterate_to_unpack(iterable)
    items = _take(iterator, n)
    if len(items) < n:
        raise ValueError(f"not enough values to unpack (expected {n}, got {len(items)})")
    if advance(iterator) is EXHAUSTED:
        return tuple(items)
    kind = type(iterable)
    if _COUNTS_EXCESS_VALUES and (kind is list or kind is tuple or kind is dict):
        raise ValueError(f"too many values to unpack (expected {n}, got {len(iterable)})")
    raise ValueError(f"too many values to unpack (expected {n})")


def unpack_starred(iterable: Any, before: int, after: int) -> tuple[Any, ...]:
    iterator = _iterate_to_unpack(iterable)
    items = _take(iterator, before)
    rest = list(iterator) if len(items) == before else []
    count = len(items) + len(rest)
    if count < before + after:
        raise ValueError(
            f"not enough values to unpack (expected at least {before + after}, got {count})"
        )
    split = len(rest) - after
    items.append(rest[:split])
    items.extend(rest[split:])
    return tuple(items)


def _iterate_to_unpack(iterable: Any) -> Any:
    try:
        return iter(iterable)
    except TypeError:
        if claims_iteration(iterable):
            raise
    raise TypeError(f"cannot unpack non-iterable {type_name(type(iterable))} object")


def _take(iterator: Iterator[Any], limit: int) -> list[Any]:
    items: list[Any] = []
    while len(items) < limit:
        item = advance(iterator)
        if item is EXHAUSTED:
            break
        items.append(item)
    return items


def call_with(callee: Any, args: Any, kwargs: Any = None) -> Any:
    return callee(*args) if kwargs is None else callee(*args, **kwargs)


def update_dict(target: dict[Any, Any], mapping: Any) -> None:
    if base := _storage_class(mapping):
        for key, value in base.items(mapping):
            target[key] = value
        return
    try:
        for key in _keys_of(mapping):
            target[key] = mapping[key]
        return
    except AttributeError:
        if _BLAMES_ONLY_MISSING_KEYS and hasattr(mapping, "keys"):
            raise
    raise TypeError(f"'{type_name(type(mapping))}' object is not a mapping")


def merge_keywords(target: dict[Any, Any], mapping: Any, callee: Any) -> None:
    if base := _storage_class(mapping):
        for key, value in base.items(mapping):
            if key in target:
                raise _repeated_keyword(callee, key)
            target[key] = value
        return
    try:
        for key in _keys_of(mapping):
            if key in target:
                raise _repeated_keyword(callee, key)
            target[key] = mapping[key]
        return
    except AttributeError:
        if _BLAMES_ONLY_MISSING_KEYS and hasattr(mapping, "keys"):
            raise
    culprit = "Value" if VERSION >= (3, 15) else f"{_callee_name(callee)} argument"
    raise TypeError(f"{culprit} after ** must be a mapping, not {type_name(type(mapping))}")


def _keys_of(mapping: Any) -> list[Any]:
    keys = mapping.keys()
    if claims_iteration(keys):
        return list(keys)
    if VERSION >= (3, 15):
        owner, found = qualified_name(type(mapping)), qualified_name(type(keys))
        raise TypeError(f"{owner}.keys() must return an iterable, not {found}")
    owner, found = type_name(type(mapping)), type_name(type(keys))
    raise TypeError(f"{owner}.keys() returned a non-iterable (type {found})")


def _storage_class(mapping: Any) -> Any:
    """The kind of dict whose storage CPython reads, whatever `keys` and `__getitem__` do."""
    kind = type(mapping)
    for base in ANY_DICT:
        if kind is base or (issubclass(kind, base) and kind.__iter__ is base.__iter__):
            return base
    return None


def _repeated_keyword(callee: Any, key: Any) -> TypeError:
    return TypeError(f"{_callee_name(callee)} got multiple values for keyword argument '{key}'")


def _callee_name(callee: Any) -> str:
    if not hasattr(callee, "__qualname__"):
        return str(callee)
    module = getattr(callee, "__module__", None)
    if module is None or module == "builtins":
        return f"{callee.__qualname__}()"
    return f"{module}.{callee.__qualname__}()"


def make_function(
    code: CodeType,
    enclosing_function: Any,
    defaults: tuple[Any, ...] | None,
    kwdefaults: dict[str, Any] | None,
    annotations: tuple[Any, ...] | None,
    closure: tuple[CellType, ...] | None,
    annotate: Any = None,
) -> Any:
    function: Any = FunctionType(code, enclosing_function.__globals__, None, defaults, closure)
    if kwdefaults is not None:
        function.__kwdefaults__ = kwdefaults
    if annotations is not None:
        function.__annotations__ = dict(zip(annotations[::2], annotations[1::2], strict=True))
    if annotate is not None:
        function.__annotate__ = annotate
        if _RENAMES_ANNOTATE:
            annotate.__qualname__ = f"{function.__qualname__}.__annotate__"
    return function


# Most releases of 3.14 do so as they attach it; from 3.15 the compiler gives it that name.
_SAMPLE: Final[Any] = getattr(make_function, "__annotate__", None)
_RENAMES_ANNOTATE: Final = bool(_SAMPLE and _SAMPLE.__qualname__ != _SAMPLE.__code__.co_qualname)


def exception_matches(exception: BaseException, classes: Any) -> bool:
    matched = False
    for cls in classes if isinstance(classes, tuple) else (classes,):
        if not is_exception_class(cls):
            raise TypeError(
                "catching classes that do not inherit from BaseException is not allowed"
            )
        # `except` ignores a metaclass's own idea of subclasses.
        matched = matched or type.__subclasscheck__(cls, type(exception))
    return matched


def is_exception_class(obj: Any) -> bool:
    return issubclass(type(obj), type) and issubclass(obj, BaseException)


def special_method(obj: Any, name: str) -> Any:
    """Looks `name` up on the object's type alone and binds it; None if it is missing."""
    for cls in type(obj).__mro__:
        if name in cls.__dict__:
            method = cls.__dict__[name]
            bind = getattr(type(method), "__get__", None)
            return method if bind is None else bind(method, obj, type(obj))
    return None


def import_name(level: int, fromlist: Any, function: Any, name: str) -> Any:
    if "__import__" not in function.__builtins__:
        raise ImportError("__import__ not found")
    return function.__builtins__["__import__"](name, function.__globals__, None, fromlist, level)


def has_type_flag(obj: Any, flag: int) -> bool:
    """Whether the object's type has any of the bits of `flag`."""
    return type(obj).__flags__ & flag != 0


def claims_iteration(obj: Any) -> bool:
    """Whether a TypeError from iterating the object is its own, which CPython does not reword."""
    for cls in type(obj).__mro__:
        if "__iter__" in cls.__dict__ or "__getitem__" in cls.__dict__:
            return True
    return False


def type_name(cls: type) -> str:
    """The name in CPython's messages, which has the module for types written in C."""
    if cls.__flags__ & IMMUTABLE_TYPE_FLAG and cls.__module__ != "builtins":
        return f"{cls.__module__}.{cls.__name__}"
    return cls.__name__


def qualified_name(cls: type) -> str:
    """The name in CPython's newer messages."""
    local = cls.__module__ in ("builtins", "__main__")
    return cls.__qualname__ if local else f"{cls.__module__}.{cls.__qualname__}"


def report_unraisable(error: Exception) -> None:
    """Has CPython pass the error to `sys.unraisablehook`."""

    def raising() -> Any:
        try:
            yield
        finally:
            raise error

    dropped = raising()
    next(dropped)
