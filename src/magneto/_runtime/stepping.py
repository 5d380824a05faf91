"""Takes a call through a part that must run natively, such as a `with magneto.disable()` block."""

from __future__ import annotations

from magneto import _stances
from magneto._bytecode.instructions import NULL
from magneto._bytecode.liveness import live_after
from magneto._interp.frames import FIRST_LOCAL, Frame, Position
from magneto._interp.handback import step_top_frame
from magneto._runtime.progress import Progress
from magneto._trace.segment import Leave


def is_eager() -> bool:
    return _stances.current().name == _stances.FORCE_EAGER


class Stepping(Progress):
    def step_while_eager(self) -> None:
        """Goes on until the stance changes, or the top frame ends."""
        if len(self.frames) == 1:
            self.finish_natively(*self.take_arrival())
        frames = self.take_frames()
        result, thrown = step_top_frame(frames, *self.take_arrival(), is_eager)
        self.positions = *self.positions[: len(frames) - 1], _position(frames[-1])
        self.frames = tuple(tuple(frame.flatten()) for frame in frames)
        del frames
        if thrown is not NULL:
            self.given, self.leave = thrown, Leave.RAISE
            del thrown
            self._arrive_with_error()
        elif result is not NULL:
            self.given, self.site = result, self.program.site(self.positions)
        else:
            self.leave = Leave.HAND_BACK
            self.hand_back()


def _position(frame: Frame[object]) -> Position:
    live = live_after(frame.routine, frame.pc)
    dead = {FIRST_LOCAL + index for index in range(len(frame.locals)) if index not in live}
    slots = enumerate(frame.flatten())
    empty = tuple(index for index, slot in slots if slot is NULL and index not in dead)
    return Position(frame.routine, frame.pc, empty)
