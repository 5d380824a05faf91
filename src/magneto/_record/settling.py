"""Native calls that do their work once and are lookups ever after: an import, a cache's miss.

A replay that finds the work done has nothing to repeat, so the call need not end the segment.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from magneto._bytecode.instructions import NULL
from magneto._interp.standins import call_from, place_of
from magneto._record import aliasing, stops
from magneto._record.stops import Abandon, Stop, Thrown, name_of
from magneto._record.values import Value, named_reals, reals

if TYPE_CHECKING:
    from magneto._record.recorder import Recorder


def run_now(r: Recorder, function: Any, args: list[Value], kwargs: dict[str, Value]) -> Any:
    located = ((place_of(frame.routine, frame.pc), frame.function.real) for frame in r.frames)
    places = [(place, function.__globals__) for place, function in located if place]
    keywords = named_reals(kwargs)
    result: Any = NULL
    try:
        with r.modes.as_the_program_has_them(), r.for_real():
            result = call_from(places, None, function, reals(args), keywords)
    except Exception as error:
        # It will fail again on every call, and so has to be a real call.
        raise Stop(stops.RAISES, name_of(function), Thrown(error)) from None
    if not aliasing.heap_is_as_recorded(r):
        raise Abandon(result=result)
    return result
