"""Builtins that take an iterable or a callback, and the methods of exceptions."""

from __future__ import annotations

import functools
import operator
from typing import Any

from magneto._bytecode.primitives import claims_iteration, exception_matches, is_exception_class
from magneto._record.registry import replaces

_MISSING = object()


@replaces(any)
def _any(iterable: Any, /) -> bool:
    for item in iterable:
        if item:
            return True
    return False


@replaces(all)
def _all(iterable: Any, /) -> bool:
    for item in iterable:
        if not item:
            return False
    return True


def range_of_indices(bounds: tuple[Any, ...]) -> range:
    return range(*[operator.index(bound) for bound in bounds])


def total(iterable: Any, /, start: Any = 0) -> Any:
    if isinstance(start, (str, bytes, bytearray)):
        return sum((), start)  # type: ignore[call-overload]
    floats: list[float] = []
    for item in iterable:
        if type(start) in (int, float) and (type(item) is float or (floats and type(item) is int)):
            floats.append(item)
            continue
        if floats:
            start, floats = sum_of_floats(floats, start), []
        start = start + item
    return sum_of_floats(floats, start) if floats else start


def sum_of_floats(floats: list[float], start: float) -> float:
    """From Python 3.12 on, this rounds less than adding them one by one."""
    return sum(floats, start)


def product(iterable: Any, /, *, start: Any = 1) -> Any:
    for item in iterable:
        start = start * item
    return start


def _extreme(builtin: Any, beats: Any, args: tuple[Any, ...], key: Any, default: Any) -> Any:
    if not args or (len(args) > 1 and default is not _MISSING):
        return _refuse(builtin, args, default)
    best = best_key = _MISSING
    for item in args[0] if len(args) == 1 else args:
        item_key = item if key is None else key(item)
        if best is _MISSING or beats(item_key, best_key):
            best, best_key = item, item_key
    if best is not _MISSING:
        return best
    return _refuse(builtin, ((),), default) if default is _MISSING else default


def _refuse(builtin: Any, args: tuple[Any, ...], default: Any) -> Any:
    return natively(builtin, args, {} if default is _MISSING else {"default": default})


def natively(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Has the real function raise its own error."""
    return function(*args, **kwargs)


def minimum(*args: Any, key: Any = None, default: Any = _MISSING) -> Any:
    return _extreme(min, operator.lt, args, key, default)


def maximum(*args: Any, key: Any = None, default: Any = _MISSING) -> Any:
    return _extreme(max, operator.gt, args, key, default)


@replaces(sorted)
def _sorted(iterable: Any, /, *, key: Any = None, reverse: Any = False) -> list[Any]:
    items = list(iterable)
    keys = items if key is None else [key(item) for item in items]
    return [items[index] for index in sort_order(keys, bool(reverse))]


@replaces(list.sort)
def _sort(items: list[Any], /, *, key: Any = None, reverse: Any = False) -> None:
    list.__setitem__(items, slice(None), sorted(list.copy(items), key=key, reverse=reverse))


def sort_order(keys: list[Any], reverse: bool) -> list[int]:
    return sorted(range(len(keys)), key=keys.__getitem__, reverse=reverse)


def sort_order_by_comparing(keys: list[Any], reverse: bool) -> list[int]:
    """Makes just the comparisons that CPython's sort makes, in its order."""
    answers = ""
    while type(step := sorting_step(len(keys), reverse, answers)) is tuple:
        answers += "y" if keys[step[0]] < keys[step[1]] else "n"
    return step  # type: ignore[return-value]


class _Unanswered(Exception):
    pass


def sorting_step(count: int, reverse: bool, answers: str) -> tuple[int, ...] | list[int]:
    """The next two positions to compare, given the answers so far; or else the final order."""
    remaining = iter(answers)

    def compare(left: int, right: int) -> int:
        if (answer := next(remaining, None)) is None:
            raise _Unanswered(left, right)
        return -1 if answer == "y" else 1

    try:
        return sorted(range(count), key=functools.cmp_to_key(compare), reverse=reverse)
    except _Unanswered as question:
        return question.args


@replaces(functools.reduce)
def _reduce(function: Any, iterable: Any, /, initial: Any = _MISSING) -> Any:
    if not claims_iteration(iterable):
        natively(functools.reduce, (function, iterable), {})
    for item in iterable:
        initial = item if initial is _MISSING else function(initial, item)
    if initial is _MISSING:
        raise TypeError("reduce() of empty iterable with no initial value")
    return initial


@replaces(BaseException.__str__)
def _exception_text(exception: BaseException, /) -> str:
    args = BaseException.args.__get__(exception)  # type: ignore[attr-defined]
    return "" if not args else str(args[0] if len(args) == 1 else args)


@replaces(KeyError.__str__)
def _key_error_text(error: KeyError, /) -> str:
    return repr(error.args[0]) if len(error.args) == 1 else BaseException.__str__(error)


@replaces(BaseException.__repr__)
def _exception_repr(exception: BaseException, /) -> str:
    args = BaseException.args.__get__(exception)  # type: ignore[attr-defined]
    return type(exception).__name__ + (f"({args[0]!r})" if len(args) == 1 else repr(args))


@replaces(BaseException.add_note)
def _add_note(exception: BaseException, note: str, /) -> None:
    if not isinstance(note, str) or not isinstance(getattr(exception, "__notes__", []), list):
        natively(BaseException.add_note, (exception, note), {})
    if not hasattr(exception, "__notes__"):
        exception.__notes__ = []
    exception.__notes__.append(note)


@replaces(BaseExceptionGroup.derive)
def _derive(group: Any, exceptions: Any, /) -> Any:
    return BaseExceptionGroup(group.message, exceptions)


@replaces(BaseExceptionGroup.split)
def _split(group: Any, condition: Any, /) -> tuple[Any, Any]:
    return _partition(group, condition, True)


@replaces(BaseExceptionGroup.subgroup)
def _subgroup(group: Any, condition: Any, /) -> Any:
    return _partition(group, condition, False)[0]


def _partition(exception: Any, condition: Any, with_rest: bool) -> tuple[Any, Any]:
    by_class = type(condition) is tuple or is_exception_class(condition)
    if by_class and not all(map(is_exception_class, condition if type(condition) is tuple else ())):
        return natively(BaseExceptionGroup.split, (exception, condition), {})  # type: ignore[no-any-return]
    if not by_class and type(condition) is not type(_partition):
        return natively(BaseExceptionGroup.split, (exception, condition), {})  # type: ignore[no-any-return]
    if exception_matches(exception, condition) if by_class else condition(exception):
        return exception, None
    if not isinstance(exception, BaseExceptionGroup):
        return None, exception
    parts = [_partition(member, condition, with_rest) for member in exception.exceptions]
    matched = _derived(exception, [part[0] for part in parts if part[0] is not None])
    rest = [part[1] for part in parts if with_rest and part[1] is not None]
    return matched, _derived(exception, rest)


def _derived(group: Any, members: list[Any]) -> Any:
    if not members:
        return None
    derived = group.derive(members)
    if not isinstance(derived, BaseExceptionGroup):
        raise TypeError("derive must return an instance of BaseExceptionGroup")
    for name in ("__traceback__", "__context__", "__cause__"):
        object.__setattr__(derived, name, getattr(group, name))
    if isinstance(getattr(group, "__notes__", None), (list, tuple)):
        derived.__notes__ = list(group.__notes__)
    return derived
