"""Interpreted frames, and the flat form in which they cross a graph break."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Generic, NamedTuple, TypeVar

from magneto._bytecode.instructions import NULL, Routine

V = TypeVar("V")

FIRST_LOCAL = 3  # a flat frame is (function, generator, handled exception, *locals, *stack)


class Position(NamedTuple):
    """All that is fixed about a flat frame: where it is, and which slots that matter are NULL."""

    routine: Routine
    pc: int
    empty: tuple[int, ...]


class Frame(Generic[V]):
    """While an instruction runs, waits for a result or is suspended, `pc` stays on it."""

    __slots__ = (
        "function",
        "generator",
        "handled",
        "locals",
        "note",
        "pc",
        "routine",
        "stack",
        "thrown",
    )

    def __init__(self, routine: Routine, function: V, slots: list[V]) -> None:
        self.routine = routine
        self.pc = 0
        self.function = function
        self.generator: V = NULL
        self.handled: V = NULL
        self.locals = slots
        self.stack: list[V] = []
        self.thrown: V = NULL  # raised in a generator's frame as it is entered
        self.note: Any = None  # for the domain's own use

    def flatten(self) -> list[V]:
        return [self.function, self.generator, self.handled, *self.locals, *self.stack]

    def copy(self) -> Frame[V]:
        twin = Frame.unflatten(self.routine, self.pc, self.flatten())
        twin.note = self.note
        return twin

    @staticmethod
    def unflatten(routine: Routine, pc: int, slots: Sequence[V]) -> Frame[V]:
        first_operand = FIRST_LOCAL + len(routine.slot_names)
        frame = Frame(routine, slots[0], list(slots[FIRST_LOCAL:first_operand]))
        frame.pc = pc
        frame.generator, frame.handled = slots[1:FIRST_LOCAL]
        frame.stack = list(slots[first_operand:])
        return frame
