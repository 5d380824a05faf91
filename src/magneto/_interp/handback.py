"""Hands interpreted frames of raw objects back to CPython, which runs the rest of them."""

from __future__ import annotations

import inspect
import sys
from collections.abc import Callable, Sequence
from types import CellType
from typing import Any

from magneto._bytecode import primitives
from magneto._bytecode.instructions import NULL
from magneto._bytecode.resume import Resumption, rethrow
from magneto._interp.frames import Frame
from magneto._interp.generators import FINISHED, NATIVE, native_generator, state_of
from magneto._interp.machine import Escaped, HandBack, Machine, Raised
from magneto._interp.standins import (
    Place,
    add_frame,
    call_from,
    drop_entries,
    exact_place_of,
    is_hidden,
    outermost_filename,
    place_of,
    set_context,
)

_STEPPED_ROUNDS = 32  # of loops, after which CPython takes the frame for the sake of its speed
_FRAME_READERS = (super, locals, vars, globals, dir, eval, exec, breakpoint, sys._getframe)
_NEEDING_A_FRAME = frozenset(map(id, (*_FRAME_READERS, inspect.currentframe, sys.settrace)))


def finish_frames(frames: list[Frame[Any]], result: Any = NULL, thrown: Any = NULL) -> Any:
    """Finishes every frame, innermost first, giving each the outcome of the one before."""
    # Outcomes pass through lists, so that no variable here keeps one alive.
    results, errors = [result], [thrown]
    del result, thrown
    while frames:
        _deliver(frames[-1], results.pop())
        try:
            results.append(finish_top_frame(frames, NULL, errors.pop()))
            errors.append(NULL)
        except BaseException as error:
            drop_entries(error, 1)
            results, errors = [NULL], [error]
    if errors[0] is NULL:
        return results.pop()
    try:
        rethrow(errors.pop())
    except BaseException as error:
        drop_entries(error, 1)
        raise


def finish_top_frame(frames: list[Frame[Any]], result: Any = NULL, thrown: Any = NULL) -> Any:
    """Pops the top frame and runs it natively, to its end or, in a generator, its next yield.

    `result` is what the frame waits for, and `thrown` is raised at its `pc`. With neither, the
    instruction at `pc` has yet to begin.
    """
    frame = frames.pop()
    _deliver(frame, result)
    del result
    places, handled = _places(frames), _handled(frames)
    state = state_of(frame.generator)
    hidden = is_hidden(frame.routine.code)
    try:
        if frame.thrown is not NULL:  # a generator that is about to be entered by `throw`
            native = native_generator(frame)
            if state is not None:
                state.position, state.slots = NATIVE, (native,)
            return call_from(places, handled, native.throw, (_empty(frame),), {})
        if thrown is NULL:
            returned, escaped = _Stepper(frame, places, handled).step_to_boundary()
            if escaped is not NULL:
                rethrow(escaped)
            if returned is not NULL:
                return returned
        started = frame.generator is not NULL
        resumption = Resumption(
            frame.routine,
            frame.pc,
            frame.function,
            frame.locals,
            frame.stack,
            frame.handled,
            thrown,
            started,
        )
        _empty(frame)
        del thrown
        with resumption as function:
            if started:
                native = function()
                function = native.__next__
                if state is not None:
                    state.position, state.slots = NATIVE, (native,)
            return call_from(places, handled, function, (), {})
    except BaseException as error:
        if state is not None:
            state.position, state.slots = FINISHED, ()
        drop_entries(error, 1)
        if hidden and outermost_filename(error) == frame.routine.code.co_filename:
            drop_entries(error, 1)
        raise
    finally:
        escaped = NULL  # else the exception's traceback would lead back to it through this frame


def step_top_frame(
    frames: list[Frame[Any]], result: Any, thrown: Any, goes_on: Callable[[], bool]
) -> tuple[Any, Any]:
    """Does each operation of the top frame natively, while `goes_on`. CPython could not pause.

    Gives the result or the exception for the frame that is then on top. With neither, the rest of
    it is for `finish_top_frame`.
    """
    frame = frames[-1]
    if frame.generator is not NULL:
        try:
            return finish_top_frame(frames, result, thrown), NULL
        except BaseException as error:
            return NULL, error
    stepper = _PausingStepper(frame, _places(frames[:-1]), _handled(frames[:-1]), goes_on)
    machine = _SteppingMachine(stepper, frames, len(frames) - 1)  # type: ignore[arg-type]
    try:
        machine.deliver(result) if thrown is NULL else machine.throw(thrown)
        del result, thrown
        return machine.run(), NULL
    except _Paused as paused:
        machine.take_operation()
        return paused.args[0], NULL
    except HandBack:
        return NULL, NULL
    except Escaped as escaped:
        return NULL, escaped.exception
    except BaseException as interrupt:
        return NULL, interrupt


def _deliver(frame: Frame[Any], result: Any) -> None:
    if result is not NULL:
        frame.stack.append(result)
        frame.pc += 1


def _empty(frame: Frame[Any]) -> Any:
    """Lets go of what CPython now owns. Gives the exception that was to be thrown in."""
    frame.locals.clear()
    frame.stack.clear()
    thrown, frame.thrown, frame.handled = frame.thrown, NULL, NULL
    return thrown


def _places(frames: Sequence[Frame[Any]]) -> list[tuple[Place, dict[str, Any]]]:
    located = ((place_of(frame.routine, frame.pc), frame.function) for frame in frames)
    return [(place, function.__globals__) for place, function in located if place is not None]


def _handled(frames: Sequence[Frame[Any]]) -> BaseException | None:
    return next((frame.handled for frame in reversed(frames) if frame.handled is not NULL), None)


class _Stepper:
    """The domain of raw objects, which takes one frame to the end of CPython's instruction.

    That never includes a START or a YIELD, for each is the whole of its instruction.
    """

    def __init__(
        self,
        frame: Frame[Any],
        outer_places: list[tuple[Place, dict[str, Any]]],
        outer_handled: BaseException | None,
    ) -> None:
        self._frame = frame
        self._outer_places = outer_places
        self._outer_handled = outer_handled
        self._chained: int | None = None  # the id of an exception whose context CPython has set

    def step_to_boundary(self) -> tuple[Any, Any]:
        """Gives what the frame returned and what it raised; both are NULL if it is still alive."""
        frame = self._frame
        machine = _SteppingMachine(self, [frame])  # type: ignore[arg-type]
        machine.outer_handled = self._outer_handled
        try:
            while machine.frames and frame.routine.instructions[frame.pc].offset is None:
                machine.advance(to_boundary=True)
        except Escaped as escaped:
            return NULL, escaped.exception
        return machine.result, NULL

    def constant(self, obj: Any) -> Any:
        return obj

    def apply(self, function: Callable[..., Any], args: list[Any]) -> Any:
        return self.call(function, args, {})

    def call(self, callee: Any, args: list[Any], kwargs: dict[str, Any]) -> Any:
        frame = self._frame
        handled = self._outer_handled if frame.handled is NULL else frame.handled
        try:
            return call_from(self._outer_places + _places([frame]), handled, callee, args, kwargs)
        except BaseException as error:
            drop_entries(error, 1)
            self._chained = id(error)
            raise Raised(error) from None

    def is_object(self, value: Any, obj: Any) -> bool:
        return value is obj

    def items(self, value: Any) -> Any:
        return value

    def new_cell(self, contents: Any) -> CellType:
        return CellType() if contents is NULL else CellType(contents)

    def new_error(self, error: BaseException) -> BaseException:
        return error

    def set_context(self, exception: BaseException, context: BaseException) -> None:
        if id(exception) != self._chained:
            set_context(exception, context)

    def set_outer_context(self, exception: BaseException) -> None:
        pass  # the stepping machine already counts what its callers handle

    def add_traceback(self, exception: BaseException, frame: Frame[Any]) -> None:
        if place := exact_place_of(frame.routine, frame.pc):
            entry = add_frame(exception.__traceback__, place, frame.function.__globals__)
            BaseException.with_traceback(exception, entry)

    def generator_returned(self, frame: Frame[Any], result: Any) -> StopIteration:
        return StopIteration() if result is None else StopIteration(result)

    def generator_raised(self, frame: Frame[Any], exception: BaseException) -> BaseException:
        if not isinstance(exception, StopIteration):
            return exception
        error = RuntimeError("generator raised StopIteration")
        error.__cause__ = error.__context__ = exception
        return error


class _Paused(Exception):
    """The current operation has given this result."""


class _PausingStepper(_Stepper):
    def __init__(self, frame: Frame[Any], places: Any, handled: Any, goes_on: Callable[[], bool]):
        super().__init__(frame, places, handled)
        self._goes_on, self._rounds = goes_on, 0

    def call(self, callee: Any, args: list[Any], kwargs: dict[str, Any]) -> Any:
        if callee is super:
            args = args or self._arguments_of_super()
        elif id(args[0] if callee is primitives.call_with else callee) in _NEEDING_A_FRAME:
            raise HandBack
        result = super().call(callee, args, kwargs)
        if not self._goes_on():
            raise _Paused(result)
        return result

    def _arguments_of_super(self) -> list[Any]:
        routine, slots = self._frame.routine, self._frame.locals
        names = routine.slot_names
        if "__class__" not in names or not routine.code.co_argcount or slots[0] is NULL:
            raise HandBack
        try:
            first = slots[0].cell_contents if names[0] in routine.code.co_cellvars else slots[0]
            return [slots[names.index("__class__")].cell_contents, first]
        except ValueError:  # an empty cell, for CPython to complain of
            raise HandBack from None

    def loop(self, frame: Frame[Any]) -> None:
        self._rounds += 1
        if self._rounds > _STEPPED_ROUNDS:
            raise HandBack


class _SteppingMachine(Machine[Any]):
    """Has one frame, but knows what those around it are handling."""

    outer_handled: BaseException | None = None

    def handled_exception(self) -> Any:
        for handled in (super().handled_exception(), self.outer_handled, sys.exception()):
            if handled is not NULL and handled is not None:
                return handled
        return NULL
