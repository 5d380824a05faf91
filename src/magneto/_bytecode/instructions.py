"""The small instruction set that every CPython version is decoded into.

An instruction either moves values or performs one *operation* (APPLY, CALL, CALL_EX), whose result
it pushes. So a frame that waits, for an inlined callee or for a graph break, always waits for one
value. Between CPython's own instructions the stack is exactly CPython's, which lets a frame be
handed back to it.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from types import CodeType
from typing import Any, Final, NamedTuple


class Marker:
    """A value that no program can hold."""

    def __init__(self, name: str) -> None:
        self.name = name

    def __repr__(self) -> str:
        return self.name


NULL: Final[Any] = Marker("NULL")  # an unbound local, or the empty slot beside a callable
EXHAUSTED: Final = Marker("EXHAUSTED")  # what `advance` gives at the end of an iterator
NO_EXCEPTION: Final = Marker("NO_EXCEPTION")  # saved by a frame's outermost `except` block
LAST_OFFSET: Final = 4  # stands in for the offset that CPython saves for RERAISE

# Each comment gives the argument, then the effect.
LOAD: Final = 0  # slot: push the local; UnboundLocalError if it is NULL
APPLY: Final = 1  # (function, n, constants): pop n, push function(*popped, *constants)
STORE: Final = 2  # slot: pop into the local; NULL unbinds it
CONST: Final = 3  # object: push it
BRANCH: Final = 4  # (object, when, target): pop; jump forward if (popped is object) == when
CALL: Final = 5  # (n, keyword names): pop two callee slots and n arguments, push the result
PUSH_NULL: Final = 6
POP: Final = 7
SWAP: Final = 8  # n: exchange the top with the nth from the top
COPY: Final = 9  # n: push the nth from the top
FUNCTION: Final = 10  # push the running function, which knows the globals
RETURN: Final = 11
JUMP: Final = 12  # target; every loop has one that goes backward
LOAD_RAW: Final = 13  # slot: push the local as it is, be it NULL or a cell
SPREAD: Final = 14  # n: pop a tuple of n items, push them last to first
CALL_EX: Final = 15  # n: pop two callee slots, then arguments and, if n is 2, keywords or NULL
MAKE_CELL: Final = 16  # slot: wrap the local, bound or not, in a new cell
START: Final = 17  # suspend a new generator and return it; None is sent to it first
YIELD: Final = 18  # None, or where a `yield from` goes with a thrown exception pushed
RAISE: Final = 19  # pop an exception instance and raise it
RERAISE: Final = 20  # the same, leaving its context and traceback alone
RAISE_HANDLED: Final = 21  # a bare `raise`
PUSH_HANDLED: Final = 22  # [exception] -> [previous or NO_EXCEPTION, exception], now handled
POP_HANDLED: Final = 23  # pop the previous exception and make it the handled one again
HAND_BACK: Final = 24  # reason: only CPython can run the frame from here


class Handler(NamedTuple):
    target: int
    depth: int
    push_offset: bool


class Instruction(NamedTuple):
    op: int
    arg: Any
    line: int
    handler: Handler | None
    # Where CPython would carry on with the same stack; None inside one of its instructions.
    offset: int | None


@dataclass(eq=False)
class Routine:
    """A decoded code object. Its slots are CPython's: arguments, locals, cells, free variables."""

    code: CodeType
    instructions: list[Instruction]
    slot_names: tuple[str, ...]
    first_visible: int  # a generator's frame is in no traceback before its START
    live_slots: list[frozenset[int]] | None = field(default=None, repr=False)

    def line(self, pc: int) -> int:
        return self.instructions[pc].line
