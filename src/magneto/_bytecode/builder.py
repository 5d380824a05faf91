"""Collects a routine's instructions, and turns CPython's offsets into their indices."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from types import CodeType
from typing import Any

from magneto._bytecode import instructions as ops
from magneto._bytecode.instructions import Handler, Instruction, Routine
from magneto._bytecode.tables import read_exception_table

_new_tuple = tuple.__new__  # several times faster than a named tuple's constructor


class Builder:
    def __init__(self, code: CodeType) -> None:
        self.code = code
        self.raw = code.co_code
        self.names = code.co_names
        self.constants = code.co_consts
        variables = code.co_varnames
        cells = [name for name in code.co_cellvars if name not in variables]
        self.slot_names = (*variables, *cells, *code.co_freevars)
        self.first_free = len(variables) + len(cells)
        self.instructions: list[Instruction] = []

        # The CPython instruction being lowered.
        self.line = code.co_firstlineno
        self.offset: int | None = None  # cleared by the first instruction emitted for it
        self.end = 0  # the next one's offset, from which jumps are measured

        self.first_visible = 0
        self.keyword_names: tuple[str, ...] = ()
        self.delegation_exit: int | None = None  # set inside the loop of a `yield from`
        self.delegating_yields: list[int] = []
        self.starts: dict[int, int] = {}  # offset -> index of the first instruction from there on
        self.entries: dict[int, int] = {}  # offset -> index, where a jump lands somewhere else
        self._jumps: list[tuple[int, int]] = []

    def emit(self, op: int, arg: Any = None) -> None:
        self.instructions.append(_new_tuple(Instruction, (op, arg, self.line, None, self.offset)))
        self.offset = None

    def apply(self, function: Callable[..., Any], count: int, *constants: Any) -> None:
        fields = (ops.APPLY, (function, count, constants), self.line, None, self.offset)
        self.instructions.append(_new_tuple(Instruction, fields))
        self.offset = None

    def perform(self, function: Callable[..., Any], count: int, *constants: Any) -> None:
        """Applies a function for its effect alone."""
        self.apply(function, count, *constants)
        self.emit(ops.POP)

    def jump(self, target: int) -> None:
        self._jumps.append((len(self.instructions), target))
        self.emit(ops.JUMP)

    def branch(self, obj: Any, when: bool, target: int) -> None:
        self._jumps.append((len(self.instructions), target))
        self.emit(ops.BRANCH, (obj, when))

    def skip(self, obj: Any, when: bool, count: int) -> None:
        """Branches over the next `count` instructions."""
        self.emit(ops.BRANCH, (obj, when, len(self.instructions) + 1 + count))

    def take_constant(self) -> Any:
        """Removes the CONST that the compiler always puts before the current instruction."""
        op, constant, _, _, self.offset = self.instructions.pop()
        if op != ops.CONST:
            raise ValueError(f"{self.code.co_qualname} has bytecode that CPython never generates")
        return constant

    def arrange(self, present: Sequence[Any], wanted: Sequence[Any]) -> None:
        """Reorders the top of the stack. Both sequences label its values, deepest first."""
        labels = list(present)
        for index, label in enumerate(wanted):
            found = labels.index(label)
            if found == index:
                continue
            for position in (found, index):
                if position != len(labels) - 1:
                    self.emit(ops.SWAP, len(labels) - position)
                    labels[position], labels[-1] = labels[-1], labels[position]

    def finish(self) -> Routine:
        instructions, starts = self.instructions, self.starts
        starts[len(self.raw)] = len(instructions)
        for index, offset in self._jumps:
            op, arg, *rest = instructions[index]
            target = self.entries.get(offset, starts[offset])
            arg = target if op == ops.JUMP else (*arg, target)
            instructions[index] = _new_tuple(Instruction, (op, arg, *rest))
        for entry in read_exception_table(self.code):
            handler = Handler(starts[entry.target], entry.depth, entry.push_offset)
            for index in range(starts[entry.start], starts[entry.end]):
                op, arg, line, _, start = instructions[index]
                instructions[index] = _new_tuple(Instruction, (op, arg, line, handler, start))
        for index in self.delegating_yields:
            # The delegation does the work of CPython's own handler for this instruction.
            outer = instructions[index - 1].handler
            instructions[index] = instructions[index]._replace(handler=outer)
        return Routine(self.code, instructions, self.slot_names, self.first_visible)
