"""The parts of `raise`, `with`, `yield from`, `import`, `match` and `except*` that have logic.

They are ordinary Python for a domain to interpret, so a graph break inside one is nothing special.
"""

from __future__ import annotations

import sys
from types import CoroutineType, GeneratorType, ModuleType
from typing import Any, Final

from magneto._bytecode.primitives import (
    MATCH_SELF_FLAG,
    claims_iteration,
    exception_matches,
    is_exception_class,
    qualified_name,
    report_unraisable,
    special_method,
    type_name,
)
from magneto._bytecode.versions import VERSION

_DETAILS_WITH_ERRORS: Final = VERSION >= (3, 14)
_MISSING: Final = object()


def make_exception(raised: Any) -> Any:
    if issubclass(type(raised), BaseException):
        return raised
    if not is_exception_class(raised):
        raise TypeError("exceptions must derive from BaseException")
    return _instantiate(raised)


def make_exception_from(raised: Any, cause: Any) -> Any:
    exception = make_exception(raised)
    if cause is not None and not issubclass(type(cause), BaseException):
        if not is_exception_class(cause):
            raise TypeError("exception causes must derive from BaseException")
        cause = _instantiate(cause)
    object.__setattr__(exception, "__cause__", cause)  # frozen exceptions take a cause too
    return exception


def _instantiate(cls: Any) -> Any:
    exception = cls()
    if not issubclass(type(exception), BaseException):
        raise TypeError(
            f"calling {cls!r} should have returned an instance of BaseException, "
            f"not {type(exception)!r}"
        )
    return exception


def context_methods(manager: Any) -> tuple[Any, Any]:
    return context_method(manager, "__enter__"), context_method(manager, "__exit__")


def context_method(manager: Any, name: str) -> Any:
    method = special_method(manager, name)
    if method is not None:
        return method
    cls = type(manager)
    shown = qualified_name(cls) if _DETAILS_WITH_ERRORS else type_name(cls)
    message = f"'{shown}' object does not support the context manager protocol"
    if _DETAILS_WITH_ERRORS or name == "__exit__":
        message += f" (missed {name} method)"
    if _DETAILS_WITH_ERRORS and hasattr(cls, "__aenter__") and hasattr(cls, "__aexit__"):
        message += (
            " but it supports the asynchronous context manager protocol."
            " Did you mean to use 'async with'?"
        )
    raise TypeError(message)


def exit_arguments(exception: BaseException) -> tuple[Any, Any, Any]:
    """The arguments of `__exit__`, last first, as SPREAD takes them."""
    return exception.__traceback__, exception, type(exception)


def require_starrable(value: Any) -> Any:
    if not claims_iteration(value):
        raise TypeError(f"Value after * must be an iterable, not {type_name(type(value))}")
    return value


def delegate_of(iterable: Any) -> Any:
    if type(iterable) is GeneratorType:
        return iterable
    if type(iterable) is CoroutineType:
        raise TypeError("cannot 'yield from' a coroutine object in a non-coroutine generator")
    return iter(iterable)


def send_to(delegate: Any, value: Any) -> tuple[bool, Any]:
    """Gives whether the delegate has ended, and what it returned or yielded."""
    try:
        return False, next(delegate) if value is None else delegate.send(value)
    except StopIteration as stop:
        return True, stop.value


def throw_into(delegate: Any, exception: BaseException) -> tuple[bool, Any]:
    """Like `send_to`, for an exception thrown into a generator that is in a `yield from`."""
    if isinstance(exception, GeneratorExit):
        try:
            close = getattr(delegate, "close", None)
        except Exception as error:
            close = None
            report_unraisable(error)
        if close is not None:
            close()
    elif hasattr(delegate, "throw"):
        try:
            return False, delegate.throw(exception)
        except StopIteration as stop:
            return True, stop.value
    raise exception


def import_from(module: Any, name: str) -> Any:
    value = getattr(module, name, _MISSING)
    if value is not _MISSING:
        return value
    package = getattr(module, "__name__", None)
    if not isinstance(package, str):
        package = None
    elif f"{package}.{name}" in sys.modules:  # a submodule in the middle of a circular import
        return sys.modules[f"{package}.{name}"]
    path = module.__dict__.get("__file__") if isinstance(module, ModuleType) else None
    source = repr("<unknown module name>" if package is None else package)
    if not isinstance(path, str):
        path = None
    elif getattr(getattr(module, "__spec__", None), "_initializing", False):
        source = f"partially initialized module {source} (most likely due to a circular import)"
    message = f"cannot import name {name!r} from {source} ({path or 'unknown location'})"
    raise ImportError(message, name=package, path=path)


def match_keys(subject: Any, keys: tuple[Any, ...]) -> tuple[Any, ...] | None:
    seen = set()
    values = []
    for key in keys:
        if key in seen:
            raise ValueError(f"mapping pattern checks duplicate key ({key!r})")
        seen.add(key)
        value = subject.get(key, _MISSING)
        if value is _MISSING:
            return None
        values.append(value)
    return tuple(values)


def match_class(
    subject: Any, cls: Any, keywords: tuple[str, ...], positionals: int
) -> tuple[Any, ...] | None:
    if not isinstance(cls, type):
        if VERSION >= (3, 15):
            raise TypeError("class pattern must refer to a class")
        noun = "a class" if VERSION >= (3, 12) else "a type"
        raise TypeError(f"called match pattern must be {noun}")
    if not isinstance(subject, cls):
        return None
    values = []
    names = keywords
    if positionals:
        declared = _positional_names(cls, positionals)
        if declared is None:
            values.append(subject)
        else:
            names = declared + keywords
    seen = set()
    for name in names:
        if type(name) is not str:
            kind = type_name(type(name))
            raise TypeError(f"__match_args__ elements must be strings (got {kind})")
        if name in seen:
            raise TypeError(f"{type_name(cls)}() got multiple sub-patterns for attribute {name!r}")
        seen.add(name)
        value = getattr(subject, name, _MISSING)
        if value is _MISSING:
            return None
        values.append(value)
    return tuple(values)


def _positional_names(cls: type, count: int) -> tuple[Any, ...] | None:
    """None for a class such as int, whose one sub-pattern matches the subject itself."""
    declared: Any = getattr(cls, "__match_args__", _MISSING)
    if declared is _MISSING:
        allowed = 1 if cls.__flags__ & MATCH_SELF_FLAG else 0
    elif type(declared) is tuple:
        allowed = len(declared)
    else:
        kind = type_name(type(declared))
        raise TypeError(f"{type_name(cls)}.__match_args__ must be a tuple (got {kind})")
    if count > allowed:
        noun = "sub-pattern" if allowed == 1 else "sub-patterns"
        raise TypeError(f"{type_name(cls)}() accepts {allowed} positional {noun} ({count} given)")
    return None if declared is _MISSING else declared[:count]


def split_group(exception: Any, classes: Any) -> tuple[Any, Any]:
    """What an `except*` clause handles and what it leaves; either may be None."""
    matches = exception_matches(exception, classes)
    for cls in classes if isinstance(classes, tuple) else (classes,):
        if issubclass(cls, BaseExceptionGroup):
            raise TypeError(
                "catching ExceptionGroups with except* is not allowed. Use except instead."
            )
    if not isinstance(exception, BaseExceptionGroup):
        return (BaseExceptionGroup("", (exception,)), None) if matches else (None, exception)
    if matches:
        return exception, None
    parts = exception.split(classes)
    if type(parts) is not tuple or len(parts) < 2:
        wanted = f"{type_name(type(exception))}.split must return a"
        if type(parts) is tuple:
            raise TypeError(f"{wanted} 2-tuple, got tuple of size {len(parts)}")
        raise TypeError(f"{wanted} tuple, not {type_name(type(parts))}")
    return parts[0], parts[1]


def regroup(original: Any, pending: list[Any]) -> Any:
    """What leaves a `try` after its `except*` clauses have raised, or left, `pending`."""
    if not isinstance(original, BaseExceptionGroup):
        return pending[0] if pending else None
    raised = []
    kept: set[int] = set()
    for exception in pending:
        if exception is None:
            continue
        if (
            exception.__traceback__ is original.__traceback__
            and exception.__cause__ is original.__cause__
            and exception.__context__ is original.__context__
        ):
            _add_leaves(kept, exception)
        else:
            raised.append(exception)
    remainder = BaseExceptionGroup.subgroup(original, lambda leaf: id(leaf) in kept)
    if remainder is not None:
        raised.append(remainder)
    if len(raised) > 1:
        return BaseExceptionGroup("", raised)
    return raised[0] if raised else None


def _add_leaves(leaves: set[int], exception: BaseException) -> None:
    if isinstance(exception, BaseExceptionGroup):
        for member in exception.exceptions:
            _add_leaves(leaves, member)
    else:
        leaves.add(id(exception))
