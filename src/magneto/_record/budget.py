"""Notices when a recording goes past a limit, and picks the code that should run natively."""

from __future__ import annotations

from typing import Any

from magneto._bytecode.instructions import Routine
from magneto._interp.frames import Frame
from magneto._interp.standins import place_of
from magneto._record import limits, stops
from magneto._record.scopes import note_of
from magneto._record.stops import Abandon, Leaving, Stop
from magneto._trace.hints import Lessons


class Budget:
    """A recording that goes past a limit is dropped. The next one steers round the culprit."""

    def __init__(self, lessons: Lessons) -> None:
        self.lessons = lessons
        self.operations = 0
        self.nodes = 0
        self._last_node = 0  # the count of operations at that time

    def count_node(self) -> None:
        self.nodes += 1
        self._last_node = self.operations

    def check_loop(self, frames: list[Frame[Any]]) -> None:
        frame = frames[-1]
        loop = frame.routine, frame.pc
        if loop in self.lessons.native_loops:
            raise Leaving(stops.LIMIT, self.lessons.native_loops[loop])
        began = note_of(frame).loops.setdefault(frame.pc, self.operations)
        cause: str | None
        if self.operations - max(began, self._last_node) > limits.IDLE_OPERATIONS:
            cause = f"a loop does over {limits.IDLE_OPERATIONS} operations with no tensor work"
        elif (cause := self._excess(1)) is None or began > self.operations // 2:
            return
        if place_of(*loop):
            self.lessons.native_loops[loop] = cause
        elif callers := [each for each in frames if place_of(each.routine, each.pc)]:
            self.lessons.native_operations[callers[-1].routine, callers[-1].pc] = cause
        raise Abandon(limit=cause)

    def check_call(self, routine: Routine, depth: int) -> None:
        if routine in self.lessons.native_routines:
            raise stops.taught(self.lessons.native_routines[routine])
        if depth >= limits.INLINE_DEPTH:
            raise Stop(stops.LIMIT, f"calls are nested over {limits.INLINE_DEPTH} deep")
        cause = self._excess(2)
        if self.operations - self._last_node > limits.IDLE_OPERATIONS_IN_CALLS:
            cause = (
                f"calls do over {limits.IDLE_OPERATIONS_IN_CALLS} operations with no tensor work"
            )
        if cause and place_of(routine, 0):
            self.lessons.native_routines[routine] = cause
            raise Abandon(limit=cause)

    def _excess(self, factor: int) -> str | None:
        if self.nodes > factor * limits.GRAPH_NODES:
            return f"the graph grows past {limits.GRAPH_NODES} nodes"
        if self.operations > factor * limits.OPERATIONS:
            return f"the trace grows past {limits.OPERATIONS} operations"
        return None
