"""Where control can go in a routine: where two arms meet, and whether an exception is caught."""

from __future__ import annotations

import weakref
from typing import Final

from magneto._bytecode import instructions as ops
from magneto._bytecode import statements
from magneto._bytecode.instructions import Instruction, Routine

_EXITS: Final = frozenset((ops.RETURN, ops.YIELD, ops.HAND_BACK))
_RAISES: Final = frozenset((ops.RAISE, ops.RERAISE, ops.RAISE_HANDLED))
_post_dominators: weakref.WeakKeyDictionary[Routine, list[int]] = weakref.WeakKeyDictionary()


def exits(routine: Routine) -> frozenset[int]:
    return frozenset(pc for pc, each in enumerate(routine.instructions) if each.op in _EXITS)


def join_of(routine: Routine, pc: int) -> int | None:
    """The first instruction on every path from `pc` to an exit. Paths that raise do not count."""
    if routine not in _post_dominators:
        _post_dominators[routine] = _analyse(routine.instructions)
    masks = _post_dominators[routine]
    if masks[pc] < 0:
        return None
    later = masks[pc] & ~(1 << pc)
    return next((at for at, mask in enumerate(masks) if mask == later), None)


def may_catch(routine: Routine, pc: int) -> bool:
    """Whether the routine may carry on after an exception at `pc`. A `with` is taken not to."""
    code = routine.instructions
    pending, seen = _handlers(code[pc]), set()
    while pending:
        if (at := pending.pop()) in seen:
            continue
        seen.add(at)
        op, arg = code[at][:2]
        if op in _EXITS:
            return True
        passes_on = op in _RAISES or (op == ops.APPLY and arg[0] is statements.exit_arguments)
        pending += _handlers(code[at]) if passes_on else _successors(code, at)
    return False


def _handlers(instruction: Instruction) -> list[int]:
    return [instruction.handler.target] if instruction.handler else []


def _successors(code: list[Instruction], pc: int) -> list[int]:
    op, arg = code[pc][:2]
    if op in _EXITS or op in _RAISES:
        return []
    if op == ops.JUMP:
        return [arg]
    return [pc + 1, arg[2]] if op == ops.BRANCH else [pc + 1]


def _analyse(code: list[Instruction]) -> list[int]:
    """For each instruction, a bit for each of its post-dominators; -1 if it reaches no exit."""
    masks = [-1] * (len(code) + 1)
    changed = True
    while changed:
        changed = False
        for pc in reversed(range(len(code))):
            mask = 0 if code[pc].op in _EXITS else -1
            for successor in _successors(code, pc):
                mask &= masks[successor]
            mask |= 1 << pc
            if mask != masks[pc]:
                masks[pc], changed = mask, True
    return masks[:-1]
