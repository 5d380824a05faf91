"""Notes the user's line at which each check is made, for the recordings that have to say."""

from __future__ import annotations

from typing import Any

from magneto._bytecode.instructions import Routine
from magneto._interp.frames import Frame
from magneto._interp.standins import is_hidden
from magneto._trace.origins import is_library
from magneto._trace.steps import Guard, Step

Places = dict[Step, tuple[Routine, int, int]]  # with the pc, and the position among checks


class PlacedChecks(list[Step]):
    def __init__(self, frames: list[Frame[Any]]) -> None:
        self.places: Places = {}
        self._frames = frames
        self._is_users: dict[Routine, bool] = {}

    def append(self, step: Step) -> None:
        super().append(step)
        if type(step) is not Guard:
            return
        for frame in reversed(self._frames):
            if (is_users := self._is_users.get(routine := frame.routine)) is None:
                code = routine.code
                is_users = not (is_hidden(code) or is_library(code.co_filename))
                self._is_users[routine] = is_users
            if is_users:
                self.places[step] = routine, frame.pc, len(self) - 1
                return
