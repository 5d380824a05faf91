"""Where a call stands between segments, and running any part of the rest natively."""

from __future__ import annotations

import contextlib
from typing import Any, NoReturn

from magneto._bytecode.instructions import NULL
from magneto._interp.frames import Frame, Position
from magneto._interp.handback import finish_frames, finish_top_frame
from magneto._interp.standins import call_from, drop_hidden_entries
from magneto._runtime.program import Program, Site
from magneto._torch.autograd_state import saved_tensor_hooks_are_active
from magneto._torch.tripwire import Tripwire
from magneto._trace.segment import Arrival, Leave


class Finished(Exception):
    """The call has its result, or its exception."""

    def __init__(self, result: Any = NULL, error: Any = NULL) -> None:
        self.result = result
        self.error = error


class _Unwind(BaseException):
    """Runs the program's `finally` and `with` blocks, past its `except Exception`."""


def unwind(frames: list[Frame[Any]]) -> None:
    with contextlib.suppress(_Unwind):
        finish_frames(frames, thrown=_Unwind())


def finish(frames: list[Frame[Any]], result: Any = NULL, thrown: Any = NULL) -> NoReturn:
    try:
        result = finish_frames(frames, result, thrown)
    except BaseException as error:
        drop_hidden_entries(error)
        raise Finished(error=error) from None
    finally:
        del thrown
    raise Finished(result=result)


class Progress:
    """`positions` and `frames` are always true, so the call can be unwound from any moment.

    The program's code is never run from inside an `except` block, whose exception it would see.
    """

    def __init__(self, program: Program, frames: tuple[Any, ...]) -> None:
        self.program = program
        self.site = program.entry
        self.positions: tuple[Position, ...] = program.entry.positions
        self.frames = frames
        self.leave: Leave | None = (
            None  # how the last segment ended, until the next site is reached
        )
        self.given: Any = None  # what the top frame gets next, or the native call that gives it

    def stand_at(self, leave: Leave, positions: tuple[Position, ...], outcome: Any) -> None:
        self.leave = leave
        if leave is Leave.CALL:
            self.positions, self.frames, self.given = positions, outcome[0], outcome[1:]
        elif leave is Leave.HAND_BACK:
            self.positions, self.frames, self.given = positions, outcome, None
        else:
            self.frames, self.given = (), outcome

    def take_given(self) -> Any:
        given, self.given = self.given, None
        return given

    def take_frames(self) -> list[Frame[Any]]:
        frames, self.frames = self.frames, ()
        pairs = zip(self.positions, frames, strict=False)
        return [Frame.unflatten(position.routine, position.pc, slots) for position, slots in pairs]

    def take_arrival(self) -> tuple[Any, Any]:
        """The result and the exception that the top frame gets; NULL for none."""
        arrival, given = self.site.arrival, self.take_given()
        if arrival is Arrival.EXCEPTION:
            return NULL, given
        return given if arrival is Arrival.RESULT else NULL, NULL

    def call_natively(self, site: Site, inspects_stack: bool) -> bool:
        """Makes the call that the top frame waits for. Gives whether it returned, to `site`."""
        frames, places, handled = self.frames, [], None
        if inspects_stack:
            places = [(place, frames[depth][0].__globals__) for depth, place in site.places]
            handled = next((each[2] for each in reversed(frames) if each[2] is not NULL), None)
        try:
            self.given = call_from(places, handled, *self.take_given())
        except BaseException as error:
            self.given, self.leave = error, Leave.RAISE
        else:
            self.site, self.leave = site, None
            return True
        self._arrive_with_error()
        return False

    def finish_natively(self, result: Any = NULL, thrown: Any = NULL) -> NoReturn:
        finish(self.take_frames(), result, thrown)

    def hand_back(self, result: Any = NULL, thrown: Any = NULL) -> None:
        """CPython finishes the top frame. Its callers stay compiled."""
        if len(self.frames) <= 2:  # only the root would be left
            self.finish_natively(result, thrown)
        callers = self.frames[:-1]
        frames = self.take_frames()
        self.frames, self.positions, self.leave = callers, self.positions[:-1], Leave.RAISE
        try:
            self.given = finish_top_frame(frames, result, thrown)
        except BaseException as error:
            self.given = error
        else:
            self.site, self.leave = self.program.site(self.positions), None
            return
        self._arrive_with_error()

    def _arrive_with_error(self) -> None:
        drop_hidden_entries(self.given)
        has_handler = any(p.routine.instructions[p.pc].handler for p in self.positions)
        if not has_handler or not isinstance(self.given, Exception):
            self.finish_natively(thrown=self.take_given())
        if saved_tensor_hooks_are_active():
            from magneto._torch import checkpoints

            checkpoints.close_those_left_by(self.given)
        self.site, self.leave = self.program.site(self.positions, Arrival.EXCEPTION), None

    def raise_at_next_operation(self, error: BaseException) -> NoReturn:
        """Goes on natively until a tensor operation raises the error, or else the call ends.

        A segment may begin just after a lock is taken, or end just before it is released. An
        error thrown in right there would miss the `with` or `try` that stands between.
        """
        try:
            with Tripwire(error) as tripwire:
                if self.leave is None:
                    self.finish_natively(*self.take_arrival())
                elif self.leave is Leave.CALL and self.given is not None:
                    self.finish_after_native_call()
                elif self.leave is Leave.HAND_BACK:
                    self.finish_natively()
                tripwire.error = None  # there is no place to go on from
                self.finish_natively(thrown=error)
        except Finished:
            if tripwire.error is None:
                raise
        raise Finished(error=error)

    def finish_after_native_call(self) -> NoReturn:
        outcome: tuple[Any, Any]
        try:
            outcome = call_from((), None, *self.take_given()), NULL
        except Exception as error:
            outcome = NULL, error
        self.finish_natively(*outcome)
