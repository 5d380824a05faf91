"""Records both arms of a branch, and moves the frame to where they meet."""

from __future__ import annotations

import contextlib
import types
from collections.abc import Iterator
from typing import TYPE_CHECKING

import torch

from magneto._bytecode import flow, liveness
from magneto._bytecode import instructions as ops
from magneto._bytecode.instructions import NULL
from magneto._errors import ExportError
from magneto._export import places
from magneto._export.branches import arms, results
from magneto._export.branches.arms import NAME, Arm
from magneto._export.branches.merging import Merger, Plan
from magneto._export.places import Line
from magneto._interp.frames import Frame
from magneto._interp.machine import Escaped
from magneto._record import fields
from magneto._record.tensors import subfunctions
from magneto._record.values import Constant, Value, boolean
from magneto._torch import ambient

if TYPE_CHECKING:
    from magneto._export.recorder import ExportRecorder

_DEEPEST = 32
_MOST_INSIDE_ONE = 256


class ArmRaises(Exception):
    def __init__(self, outcome: bool, error: BaseException, line: Line | None) -> None:
        self.outcome, self._error, self._line = outcome, error, line

    def refusal(self) -> ExportError:
        cause = f"an arm of {NAME} raises {type(self._error).__name__}, which a caller may catch"
        return places.refusal(cause, self._line, "Return a result from each arm instead.")


class Forks:
    """Those whose arms are being recorded."""

    def __init__(self) -> None:
        self._lines: list[Line | None] = []
        self._count = 0

    @contextlib.contextmanager
    def opening(self, line: Line | None) -> Iterator[None]:
        self._count = self._count + 1 if self._lines else 0
        if len(self._lines) >= _DEEPEST:
            raise places.refusal(
                f"tensor values decide how often a loop goes round, past {_DEEPEST} rounds",
                max(self._lines, key=self._lines.count),
                "Write the loop with torch.while_loop.",
            )
        if self._count > _MOST_INSIDE_ONE:
            raise places.refusal(
                f"the arms of {NAME} hold over {_MOST_INSIDE_ONE} more of them",
                self._lines[0],
                "Leave early on one test: join its parts with & and |, in place of `and` and `or`.",
            )
        self._lines.append(line)
        try:
            yield
        finally:
            self._lines.pop()


def fork(r: ExportRecorder, decision: results.Decision) -> None:
    """The top frame is at a truth test, and its next instruction branches on that."""
    frame, line = r.frames[-1], arms.here(r)
    decision.prepare(r)
    with r.forks.opening(line), subfunctions.capturing(r, NAME):
        true, false = _record_arms(r, frame, line)
        merger = Merger(r, true, false, line)
        slots, cells, stack = _plan(merger, frame, true, false)
        merged, updates = results.add_cond(r, decision, (true, false), merger.pairs, line)
    values = merger.finish(
        merged, lambda negated: results.flag(r, decision.condition, negated != decision.negated)
    )
    frame.pc, frame.handled = true.frame.pc, true.frame.handled
    frame.stack[:] = [plan() for plan in stack]
    for slot, plan in cells.items():
        contents = None if (value := plan()) is NULL else value
        fields.write(r, frame.locals[slot], types.CellType, arms.CONTENTS, contents)
    frame.locals[:] = [plan() for plan in slots]
    for arm in (true, false):
        arm.retire_iterators()
    for target, value in updates:
        results.write_back(r, target, value)
    r.aliases.note(values, true.start, line)
    if true.is_grad_enabled != torch.is_grad_enabled():
        r.call(Constant(ambient.set_grad_enabled), [boolean(true.is_grad_enabled)], {})


def _record_arms(r: ExportRecorder, frame: Frame[Value], line: Line | None) -> tuple[Arm, Arm]:
    def record(outcome: bool, join: int | None) -> Arm:
        try:
            return arms.record(r, outcome, join)
        except Escaped as escaped:
            raise ArmRaises(outcome, escaped.exception.real, line) from None

    # An `except` clause can take an arm past the join, and then both run to the end.
    for join in dict.fromkeys((flow.join_of(frame.routine, frame.pc + 1), None)):
        true, false = record(True, join), record(False, join)
        if true.is_grad_enabled != false.is_grad_enabled:
            cause = f"one arm of {NAME} leaves grad mode switched"
            raise places.refusal(cause, line, "Switch it in a `with` block.")
        if true.frame.pc == false.frame.pc == join or (_returns(true) and _returns(false)):
            return true, false
    cause = f"a generator yields inside an arm of {NAME}"
    raise places.refusal(cause, line, "Give the value to a variable, and yield after the `if`.")


def _returns(arm: Arm) -> bool:
    return arm.frame.routine.instructions[arm.frame.pc].op == ops.RETURN


def _plan(
    merger: Merger, frame: Frame[Value], true: Arm, false: Arm
) -> tuple[list[Plan], dict[int, Plan], list[Plan]]:
    """For the frame's slots, the contents of its cells, and its stack."""
    routine, pc = frame.routine, true.frame.pc
    names, live = routine.slot_names, liveness.live_after(routine, pc)
    slots = [
        merger.plan(*pair, f"`{names[slot]}`") if slot in live else lambda: NULL
        for slot, pair in enumerate(zip(true.frame.locals, false.frame.locals, strict=True))
    ]
    cells = {}
    for slot, cell in arms.own_cells(frame).items():
        left, right = true.cells[slot], false.cells[slot]
        if (left is NULL or right is NULL) and not liveness.is_loaded_after(routine, pc, slot):
            left = right = NULL
        if left is not right or left is not arms.contents_of(cell):
            cells[slot] = merger.plan(left, right, f"`{names[slot]}`")
    if _returns(true):
        return (
            slots,
            cells,
            [merger.plan(true.frame.stack[-1], false.frame.stack[-1], "the result")],
        )
    pairs = zip(true.stack(), false.stack(), strict=True)
    return slots, cells, [merger.plan(*pair, "the expression") for pair in pairs]
