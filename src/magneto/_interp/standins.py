"""Tiny real frames that show interpreted ones to native code and to tracebacks.

A function here hides itself from a traceback by dropping its entry in an `except` block and
using a bare `raise`, which adds none.
"""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache
from types import CodeType, FunctionType, TracebackType
from typing import Any, Final, NamedTuple, NoReturn

from magneto._bytecode import primitives
from magneto._bytecode.instructions import Routine
from magneto._bytecode.resume import rethrow, span_of
from magneto._bytecode.tables import relocate


class Place(NamedTuple):
    filename: str
    name: str
    qualname: str
    line: int
    first_line: int = 0  # of the function
    span: tuple[int, int, int] | None = None  # the part of the line that a traceback marks


def _call_template(fn: Any, args: Any, kwargs: Any) -> Any:
    return fn(*args, **kwargs)


def _frame_template() -> Iterator[None]:
    yield


_BYTECODE_DIRECTORY: Final = os.path.dirname(relocate.__code__.co_filename) + os.sep
_PACKAGE_DIRECTORY: Final = os.path.dirname(_BYTECODE_DIRECTORY[:-1]) + os.sep
_NO_KEYWORDS: Final[dict[str, Any]] = {}


def is_hidden(code: CodeType) -> bool:
    """Users do not see the frames of Magneto's own code."""
    return code.co_filename.startswith(_PACKAGE_DIRECTORY)


def place_of(routine: Routine, pc: int) -> Place | None:
    code = routine.code
    if is_hidden(code):
        return None
    line = routine.instructions[pc].line
    return Place(code.co_filename, code.co_name, code.co_qualname, line, code.co_firstlineno)


def exact_place_of(routine: Routine, pc: int) -> Place | None:
    """For a traceback."""
    place = place_of(routine, pc) if pc >= routine.first_visible else None
    return place and place._replace(span=span_of(routine, pc))


@lru_cache(maxsize=4096)
def _calling_code(place: Place) -> CodeType:
    return relocate(_call_template.__code__, *place)


@lru_cache(maxsize=4096)
def _frame_code(place: Place) -> CodeType:
    return relocate(_frame_template.__code__, *place)


def call_from(
    places: Sequence[tuple[Place, dict[str, Any]]],
    handled: BaseException | None,
    fn: Callable[..., Any],
    args: Sequence[Any],
    kwargs: dict[str, Any],
) -> Any:
    """Calls `fn` as if from `places`, outermost first, while `handled` is being handled."""
    if fn is primitives.call_with:  # its own frame would come between the user's and the callee
        fn, args, kwargs = args[0], args[1], args[2] if len(args) > 2 else _NO_KEYWORDS
    for place, namespace in reversed(places):
        args, kwargs = (fn, args, kwargs), _NO_KEYWORDS
        fn = FunctionType(_calling_code(place), namespace)
    try:
        if handled is None:
            return fn(*args, **kwargs)
        try:
            rethrow(handled)
        except BaseException:
            drop_entries(handled, 1)
            return fn(*args, **kwargs)
    except BaseException as error:
        drop_entries(error, 1 + len(places))
        while outermost_filename(error).startswith(_BYTECODE_DIRECTORY):
            drop_entries(error, 1)
        raise
    finally:
        # A traceback reaches this frame through `f_back`, and must not keep the operands alive.
        del fn, args, kwargs, handled


def outermost_filename(exception: BaseException) -> str:
    """A function of its own, as a caller that held the traceback would form a cycle with it."""
    entry = exception.__traceback__
    return "" if entry is None else entry.tb_frame.f_code.co_filename


def drop_entries(exception: BaseException, count: int) -> None:
    """Removes the outermost entries of the exception's traceback."""
    traceback = exception.__traceback__
    while count and traceback is not None:
        traceback = traceback.tb_next
        count -= 1
    BaseException.with_traceback(exception, traceback)


def drop_hidden_entries(exception: BaseException) -> None:
    while exception.__traceback__ and is_hidden(exception.__traceback__.tb_frame.f_code):
        drop_entries(exception, 1)


def add_frame(
    traceback: TracebackType | None, place: Place, namespace: dict[str, Any] | None = None
) -> TracebackType:
    """A new outermost entry. Its frame has never run, so it keeps no caller alive."""
    frame = FunctionType(_frame_code(place), namespace or {})().gi_frame
    return TracebackType(traceback, frame, 0, place.line)


def raise_unchanged(exception: BaseException) -> NoReturn:  # type: ignore[misc]
    """Raises the exception, keeping its context if it has one, and adding no traceback entry."""
    try:
        if exception.__context__ is None:
            raise exception
        rethrow(exception)
    except BaseException:
        drop_entries(exception, 1)
        raise
    finally:
        del exception


def set_context(exception: BaseException, context: BaseException) -> None:
    """Chains the exceptions as `raise` does, cutting any cycle that this would make."""
    if exception is context:
        return
    link: BaseException | None = context
    seen = set()
    while link is not None and id(link) not in seen:
        seen.add(id(link))
        if link.__context__ is exception:
            object.__setattr__(link, "__context__", None)
        link = link.__context__
    object.__setattr__(exception, "__context__", context)
