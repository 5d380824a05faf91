"""Generators whose frames the interpreter runs, made in this segment or in an earlier one."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from magneto._bytecode import instructions as ops
from magneto._bytecode.instructions import NULL
from magneto._bytecode.liveness import is_protected
from magneto._interp.frames import Frame, Position
from magneto._interp.generators import FINISHED, NATIVE, RUNNING, state_of
from magneto._interp.machine import Raised
from magneto._record import errors, snapshots, stops
from magneto._record.stops import Stop
from magneto._record.values import NONE, Constant, Input, Made, Result, Value
from magneto._trace import effects, steps

if TYPE_CHECKING:
    from magneto._record.recorder import Recorder


class Activity:
    """`frame` is the suspended frame, or RUNNING, or FINISHED."""

    def __init__(self, frame: Any) -> None:
        self.frame = frame

    def has_cleanup(self) -> bool:
        frame = self.frame
        if not isinstance(frame, Frame):
            return False
        delegating = frame.routine.instructions[frame.pc].arg is not None
        return delegating or is_protected(frame.routine, frame.pc)


class NewGenerator(Made):
    """Its real object counts as finished until the segment ends."""

    dropped: list[Value] | None = None

    def __del__(self) -> None:
        # The program has let go of it, which is when CPython would close it.
        if self.dropped is not None and self.content.has_cleanup():
            self.dropped.append(self)


def start(r: Recorder, frame: Frame[Value]) -> Value:
    names = frame.function.real.__name__, frame.function.real.__qualname__
    real = effects.new_generator(*names)
    generator = NewGenerator(real, effects.new_generator, *map(Constant, names))
    generator.content, generator.dropped = Activity(frame), r.dropped_generators
    r.new_generators.add(generator)
    return generator


def suspend(r: Recorder, frame: Frame[Value]) -> None:
    _running(r, frame).frame = frame
    frame.generator, frame.note = NULL, None


def finish(r: Recorder, frame: Frame[Value]) -> None:
    _running(r, frame).frame = FINISHED


def _running(r: Recorder, frame: Frame[Value]) -> Activity:
    generator = r.own(frame.generator)
    if generator.content is None:
        _track(r, generator, RUNNING)
    return generator.content  # type: ignore[no-any-return]


def _track(r: Recorder, generator: Value, frame: Any) -> None:
    generator.content = Activity(frame)
    r.outside_generators.append(generator)
    r.tell_apart(generator)


def activity(r: Recorder, generator: Value) -> Activity:
    generator = r.own(generator)
    if generator.content is None:
        state = state_of(generator.real)
        if state is None or state.position is NATIVE or type(generator) is not Input:
            raise Stop(stops.UNKNOWN_CALL, "a generator from outside")
        found = r.read(state, steps.CALL, state_of, generator.step)
        position = r.read(None, steps.ATTRIBUTE, found.step, steps.Name("position"))
        r.guard(steps.EQUALS, position.step, state.position)
        frame: Any = state.position
        if isinstance(frame, Position):
            slots = r.read(None, steps.ATTRIBUTE, found.step, steps.Name("slots"))
            frame = snapshots.thaw(r, frame, state.slots, slots.step)
        _track(r, generator, frame)
    return generator.content  # type: ignore[no-any-return]


def resume(r: Recorder, generator: Value, sent: Value = NONE, thrown: Value = NULL) -> Result:
    """The frame to run, which yields to the caller or raises StopIteration in it."""
    state = activity(r, generator)
    frame = state.frame
    if frame is RUNNING:
        raise r.raises(ValueError("generator already executing"))
    if frame is FINISHED:
        raise Raised(errors.stop_iteration(r, NONE) if thrown is NULL else thrown)
    r.budget.check_call(frame.routine, len(r.frames))
    if thrown is not NULL:
        frame.thrown = thrown
    else:
        if frame.routine.instructions[frame.pc].op == ops.START and not r.is_object(sent, None):
            raise r.raises(TypeError("can't send non-None value to a just-started generator"))
        frame.stack.append(sent)
        frame.pc += 1
    state.frame, frame.generator = RUNNING, generator
    return frame  # type: ignore[no-any-return]


def flat_state(generator: Value) -> tuple[Any, list[Value]]:
    frame = generator.content.frame
    return snapshots.freeze(frame) if isinstance(frame, Frame) else (frame, [])


def touched(r: Recorder) -> list[Value]:
    return [*r.new_generators, *r.outside_generators]


def update_real_objects(r: Recorder) -> None:
    """From here on, native code may resume or close them."""
    for generator in touched(r):
        position, slots = flat_state(generator)
        effects.set_generator(generator.real, position, snapshots.real_slots(slots))
        if type(generator) is NewGenerator:
            generator.dropped = None
