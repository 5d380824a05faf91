"""Runs a callable to its end from inside a handler, above the frames that wait for the handler."""

from __future__ import annotations

import traceback
from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple

from magneto._bytecode.instructions import NULL, RETURN
from magneto._interp.frames import Frame
from magneto._interp.machine import Escaped, HandBack, Machine, Raised
from magneto._interp.standins import Place, place_of
from magneto._record import stops
from magneto._record.stops import Abandon, Leaving, Stop
from magneto._record.values import Result, Value
from magneto._trace.origins import is_library

if TYPE_CHECKING:
    from magneto._record.recorder import Recorder


class Returned(NamedTuple):
    value: Value
    place: Place | None  # of the `return`, if that is in the user's code


class Failed(Stop):
    """The callable raised."""

    def __init__(self, error: BaseException) -> None:
        super().__init__(stops.INNER_ERROR, type(error).__name__)
        self.error = error


def call(r: Recorder, callee: Value, *args: Value, **kwargs: Value) -> Value:
    return finish(r, lambda: r.call(callee, list(args), kwargs)).value


def finish(r: Recorder, begin: Callable[[], Result]) -> Returned:
    """Runs the frame that `begin` gives, if it gives one.

    The segment cannot end in there, so whatever would end it becomes a Stop of the handler's whole
    operation. That is right only if nothing has happened so far: see `speculation`.
    """
    floor = len(r.frames)
    machine, place = Machine(r, r.frames, floor), None
    try:
        first = begin()
        if not isinstance(first, Frame):
            return Returned(first, None)
        machine.enter(first)
        return _run(machine)
    except (Raised, Escaped) as raised:
        stop: Stop = Failed(raised.exception.real)
        place = _raised_at(raised.exception.real)
    except (Stop, Leaving) as inner:
        stop, place = Stop(inner.reason, inner.detail), getattr(inner, "place", None)
    except HandBack as handing:
        stop = Stop(stops.NATIVE_FRAME, str(handing))
    except Abandon as abandon:
        if abandon.fault or abandon.error:
            raise Abandon(fault=abandon.fault, error=abandon.error) from None
        if abandon.thrown is not NULL:
            stop = Failed(abandon.thrown)
        else:
            stop = Stop(stops.LIMIT, abandon.limit or "the recording cannot follow this")
    finally:
        innermost = stops.user_place((frame.routine, frame.pc) for frame in r.frames)
        del r.frames[floor:]
    stop.place = place or innermost
    raise stop


def _run(machine: Machine[Value]) -> Returned:
    """The place is that of the first of the user's functions to pass the result up."""
    frames, latest = machine.frames, Returned(NULL, None)
    while (depth := len(frames)) > machine.floor:
        top = frames[-1]
        machine.advance()
        if len(frames) == depth - 1 and top.routine.instructions[top.pc].op == RETURN:
            value = frames[-1].stack[-1] if len(frames) > machine.floor else machine.result
            if value is not latest.value or latest.place is None:
                place = place_of(top.routine, top.pc)
                latest = Returned(value, None if place and is_library(place.filename) else place)
    return Returned(machine.result, latest.place)


def _raised_at(error: BaseException) -> Place | None:
    """The frames that it has left are gone, and only its traceback tells of them."""
    own = [
        each for each in traceback.extract_tb(error.__traceback__) if not is_library(each.filename)
    ]
    return Place(own[-1].filename, own[-1].name, own[-1].name, own[-1].lineno or 0) if own else None
