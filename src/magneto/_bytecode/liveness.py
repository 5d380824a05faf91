"""What the rest of a routine may do: which slots it reads, and whether it has cleanup to run."""

from __future__ import annotations

import opcode
from typing import Final

from magneto._bytecode import instructions as ops
from magneto._bytecode.instructions import Routine

# Code that names one of these may read any local without an instruction that says so.
_INSPECTS_FRAME: Final = frozenset(
    ("locals", "vars", "eval", "exec", "dir", "breakpoint", "_getframe", "currentframe", "f_locals")
) | {"gi_frame"}  # a frame does not keep its generator alive; only the local does
_ENDS_FLOW: Final = frozenset((ops.RETURN, ops.RAISE, ops.RERAISE, ops.RAISE_HANDLED, ops.JUMP))


def live_after(routine: Routine, pc: int) -> frozenset[int]:
    """The slots that may be read from instruction `pc` onward."""
    if routine.live_slots is None:
        routine.live_slots = _analyse(routine)
    return routine.live_slots[pc]


def is_loaded_after(routine: Routine, pc: int, slot: int) -> bool:
    """Unlike `live_after`, this does not count what a closure made earlier may read."""
    return bool(_live_masks(routine)[pc] >> slot & 1)


def is_protected(routine: Routine, pc: int) -> bool:
    """Whether a generator suspended at `pc` is inside a `try` or a `with` of its own."""
    handler = routine.instructions[pc].handler
    if handler is None:
        return False
    offset = routine.instructions[handler.target].offset
    assert offset is not None
    # From 3.12 a generator's whole body has a handler that only converts StopIteration.
    return opcode.opname[routine.code.co_code[offset]] != "CALL_INTRINSIC_1"


def _analyse(routine: Routine) -> list[frozenset[int]]:
    code, names = routine.code, routine.slot_names
    slots = range(len(names))
    if not _INSPECTS_FRAME.isdisjoint(code.co_names):
        return [frozenset(slots)] * len(routine.instructions)
    shared = {*code.co_cellvars, *code.co_freevars}
    always = {slot for slot in slots if names[slot] in shared}
    if "__class__" in code.co_freevars:  # super() reads the first argument
        always.add(0)
    masks = _live_masks(routine)
    sets = {
        mask: frozenset(always.union(slot for slot in slots if mask >> slot & 1))
        for mask in set(masks)
    }
    return [sets[mask] for mask in masks]


def _live_masks(routine: Routine) -> list[int]:
    """A HAND_BACK falls through here, for what CPython goes on to run is decoded too."""
    instructions = routine.instructions
    live = [0] * (len(instructions) + 1)
    changed = True
    while changed:
        changed = False
        for pc in reversed(range(len(instructions))):
            op, arg, _, handler, _ = instructions[pc]
            mask = 0 if op in _ENDS_FLOW else live[pc + 1]
            if op == ops.LOAD or op == ops.LOAD_RAW:
                mask |= 1 << arg
            elif op == ops.STORE:
                mask &= ~(1 << arg)
            elif op == ops.BRANCH:
                mask |= live[arg[2]]
            elif op == ops.JUMP or (op == ops.YIELD and arg is not None):
                mask |= live[arg]
            if handler is not None:
                mask |= live[handler.target]
            if mask != live[pc]:
                live[pc] = mask
                changed = True
    return live[:-1]
