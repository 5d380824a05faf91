"""Resume functions: a routine's own code behind a prologue that restores a frame and jumps.

This is the only bytecode that Magneto generates. The prologue takes the frame's values from a
constant that hands out what the thread has staged, so the code gains no locals and can be cached.
"""

from __future__ import annotations

import inspect
import opcode
import threading
from collections.abc import Generator, Iterator
from itertools import islice
from types import CodeType, FunctionType
from typing import Any, Final, NamedTuple
from weakref import WeakKeyDictionary

from magneto._bytecode.instructions import NO_EXCEPTION, NULL, START, Routine
from magneto._bytecode.tables import (
    Protected,
    assemble,
    read_exception_table,
    write_exception_table,
    write_locations,
)


def _ended_generator() -> Generator[None, None, None]:
    generator = (None for _ in range(0))
    next(generator, None)
    return generator


# Raises an exception from C, so that neither its context nor its traceback changes.
rethrow: Final[Any] = _ended_generator().throw


class _Staged(threading.local):
    def __init__(self) -> None:
        self.stack: list[list[Any]] = []  # a finalizer may resume a frame in the midst of another


_staged = _Staged()


class _PrologueHelper:
    """Works through operators, whose bytecode, unlike that of a call, is alike in all versions."""

    __contains__ = rethrow

    def __iter__(self) -> Iterator[Any]:
        staged = _staged.stack.pop()
        values = iter(staged.copy())
        staged.clear()
        return values


_HELPER: Final = _PrologueHelper()


class _Shape(NamedTuple):
    pc: int
    unbound: tuple[int, ...]  # slots
    nulls: tuple[int, ...]  # stack indices
    outer_exceptions: tuple[int, ...]  # stack indices that hold NO_EXCEPTION
    depth: int
    handling: bool
    throws: bool
    started_generator: bool


_codes: WeakKeyDictionary[Routine, dict[_Shape, CodeType]] = WeakKeyDictionary()


class Resumption:
    """A frame ready for CPython. Inside `with`, call `function` once, with no arguments.

    For a started generator the call gives a new generator, whose first step, which must be taken
    inside the `with` too, carries on from `pc`. With `thrown`, `pc` need not have an offset.
    """

    def __init__(
        self,
        routine: Routine,
        pc: int,
        function: Any,
        slots: list[Any],
        stack: list[Any],
        handled: Any,
        thrown: Any,
        started_generator: bool,
    ) -> None:
        original = routine.code
        first_free = len(slots) - len(original.co_freevars)
        variables = slots[:first_free]
        shape = _Shape(
            pc,
            _indices(variables, NULL),
            _indices(stack, NULL),
            _indices(stack, NO_EXCEPTION),
            len(stack),
            handled is not NULL,
            thrown is not NULL,
            started_generator,
        )
        known = _codes.setdefault(routine, {})
        code = known.get(shape) or known.setdefault(shape, _resume_code(routine, shape))

        placeholders = (None,) * original.co_argcount
        self.function: Any = FunctionType(
            code, function.__globals__, function.__name__, placeholders, tuple(slots[first_free:])
        )
        self.function.__qualname__ = function.__qualname__
        keyword_only = routine.slot_names[original.co_argcount :][: original.co_kwonlyargcount]
        self.function.__kwdefaults__ = dict.fromkeys(keyword_only)

        # The first value ends up on top of the stack.
        self._values = [value for value in (*variables, handled, thrown) if value is not NULL]
        for value in reversed(stack):
            self._values.append(None if value is NULL or value is NO_EXCEPTION else value)

    def __enter__(self) -> Any:
        _staged.stack.append(self._values)
        return self.function

    def __exit__(self, *exception: object) -> None:
        stack = _staged.stack
        if stack and stack[-1] is self._values:  # the call failed before its prologue ran
            stack.pop()


def _indices(values: list[Any], marker: Any) -> tuple[int, ...]:
    return tuple([index for index, value in enumerate(values) if value is marker])


def _resume_code(routine: Routine, shape: _Shape) -> CodeType:
    code = routine.code
    instruction = routine.instructions[shape.pc]
    handler = instruction.handler
    restore = _restore(routine, shape)
    enter = _enter(routine, shape)
    filler = assemble("NOP")  # never run: it takes the location table back to the first line
    shift = len(restore) + len(enter) + len(filler)

    protected = [
        entry._replace(
            start=entry.start + shift, end=entry.end + shift, target=entry.target + shift
        )
        for entry in read_exception_table(code)
    ]
    if handler is not None and handler.depth <= shape.depth:
        target = routine.instructions[handler.target].offset
        assert target is not None
        span = len(restore), len(restore) + len(enter)
        protected.insert(0, Protected(*span, target + shift, handler.depth, handler.push_offset))

    line_step = instruction.line - code.co_firstlineno
    locations = (
        write_locations(len(restore), None)
        + write_locations(len(enter), line_step, span_of(routine, shape.pc))
        + write_locations(len(filler), -line_step)
    )
    return code.replace(
        co_code=restore + enter + filler + _without_saved_offsets(code.co_code),
        co_consts=(*code.co_consts, _HELPER),
        co_stacksize=max(code.co_stacksize, shape.depth + len(routine.slot_names) + 4),
        co_exceptiontable=write_exception_table(protected),
        co_linetable=locations + code.co_linetable,
    )


def _restore(routine: Routine, shape: _Shape) -> bytes:
    code = routine.code
    free = len(code.co_freevars)
    parameters = code.co_argcount + code.co_kwonlyargcount
    parameters += (code.co_flags & (inspect.CO_VARARGS | inspect.CO_VARKEYWORDS)).bit_count()
    bound = [slot for slot in range(len(routine.slot_names) - free) if slot not in shape.unbound]
    depth = shape.depth + shape.throws

    steps = [("COPY_FREE_VARS", free)] if free else []
    if shape.started_generator:
        steps += ("RETURN_GENERATOR", 0), ("POP_TOP", 0)
    steps.append(("LOAD_CONST", len(code.co_consts)))
    steps.append(("UNPACK_SEQUENCE", len(bound) + shape.handling + depth))
    steps += [("STORE_FAST", slot) for slot in bound]
    steps += [("DELETE_FAST", slot) for slot in shape.unbound if slot < parameters]
    if shape.handling:
        steps += ("PUSH_EXC_INFO", 0), ("POP_TOP", 0)  # leaves what was handled before
        for index in shape.outer_exceptions:
            steps += ("COPY", 1), ("SWAP", depth - index + 2), ("POP_TOP", 0)
        steps.append(("POP_TOP", 0))
    for index in shape.nulls:
        steps += ("PUSH_NULL", 0), ("SWAP", depth - index + 1), ("POP_TOP", 0)
    return b"".join(assemble(*step) for step in steps)


def _enter(routine: Routine, shape: _Shape) -> bytes:
    resume = assemble("RESUME") if shape.pc >= routine.first_visible else b""
    if shape.throws:
        helper = assemble("LOAD_CONST", len(routine.code.co_consts))
        return resume + helper + assemble("CONTAINS_OP")
    op, *_, offset = routine.instructions[shape.pc]
    assert offset is not None, "CPython cannot start in the middle of an instruction"
    # A frame becomes visible at its first RESUME, which must not come before its cells are made or
    # it has turned into a generator.
    if op == START or offset < 2 * routine.code.co_code[::2].find(opcode.opmap["RESUME"]):
        resume = b""
    return resume + assemble("JUMP_FORWARD", offset // 2 + 1)


def span_of(routine: Routine, pc: int) -> tuple[int, int, int] | None:
    """Which part of the line a traceback marks."""
    earlier = (instruction.offset for instruction in routine.instructions[pc::-1])
    offset = next(offset for offset in earlier if offset is not None)
    positions = islice(routine.code.co_positions(), offset // 2, None)
    line, end_line, column, end_column = next(positions, (None,) * 4)
    if line != routine.line(pc) or end_line is None or column is None or end_column is None:
        return None
    return end_line - routine.line(pc), column, end_column


def _without_saved_offsets(raw: bytes) -> bytes:
    """Stops RERAISE from using the offset on the stack, which the interpreter does not keep."""
    patched = bytearray(raw)
    for offset in range(0, len(raw), 2):
        if raw[offset] == opcode.opmap["RERAISE"]:
            patched[offset + 1] = 0
    return bytes(patched)
