"""A segment: guards, one graph, effects and an exit. A call is a chain of them."""

from __future__ import annotations

import enum
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

from magneto._interp.frames import Position
from magneto._torch.ambient import Ambient
from magneto._trace.graph import Graph
from magneto._trace.premises import Premises
from magneto._trace.steps import Step, used_by


class Leave(enum.Enum):
    """How a segment ends, and the operand that it ends with."""

    RETURN = "the result"
    RAISE = "the exception"
    CALL = "(frames, callee, args, kwargs): the top frame waits for this native call"
    HAND_BACK = "frames: CPython runs the top one from where it is"
    ABANDON = "(frames, result, exception): there is no segment, and CPython finishes the call"


class Arrival(enum.Enum):
    """What the top frame gets as a segment begins."""

    NOTHING = enum.auto()
    RESULT = enum.auto()
    EXCEPTION = enum.auto()


class Break(NamedTuple):
    """Why a segment ends before the call does."""

    kind: str
    cause: str
    remedy: str
    filename: str
    line: int
    inspects_stack: bool  # the native call may look at its callers
    span: tuple[int, int, int] | None = None  # as in a Place


class GraphTraits(NamedTuple):
    """What it takes to run the graph, and to undo a run that raised."""

    written: tuple[int, ...] = ()  # the inputs that it mutates
    saved: tuple[int, ...] = ()  # those to copy first, as an operation may raise after the write
    may_fail: bool = False  # some operation raises for some values
    is_random: bool = False
    # Int inputs, each with the values, or predicates of values, that get kernels of their own.
    specialize_on: tuple[tuple[int, tuple[Any, ...]], ...] = ()
    keeps_history: bool = False  # autograd is about to work inside it, so it stays uncompiled
    guesses: bool = False  # it asserts something of values that a correct program may well not meet
    communicates: bool = False  # with other ranks, perhaps: a call must run it exactly once
    sets_up: bool = False  # it makes an optimizer's state, so it is unlikely to run again


@dataclass(eq=False)
class Segment:
    """Its fields are in the order in which a replay uses them."""

    ambient: Ambient
    checks: list[Step]  # reads and guards, with no effects; a read that fails is a miss
    draws: list[Step]  # effects that the graph needs the results of
    undo: list[Step]  # takes the draws back if the graph raises
    graph: Graph | None
    traits: GraphTraits
    outputs: list[Step]
    effects: list[Step]
    leave: Leave
    operand: Any
    positions: tuple[Position, ...]  # of the frames that it leaves behind
    reason: Break | None
    has_overrides: bool  # `__torch_function__` was traced through, so must not run again
    premises: Premises

    @property
    def inputs(self) -> list[Step]:
        return [node.target for node in self.graph.inputs] if self.graph else []

    def used(self, checks: list[Step]) -> set[Step]:
        """The steps whose results a replay needs, if these are its checks."""
        every_step = (*checks, *self.draws, *self.undo, *self.effects)
        return used_by(every_step, roots=[*self.inputs, self.operand])

    @cached_property
    def needed_checks(self) -> list[Step]:
        used = self.used(self.checks)
        return [step for step in self.checks if step.required or step in used]
