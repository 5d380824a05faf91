"""Turns a code object into a routine, once."""

from __future__ import annotations

import opcode
from types import CodeType
from typing import Final
from weakref import WeakValueDictionary

from magneto._bytecode import lower_control, lower_values  # noqa: F401  (they fill the table)
from magneto._bytecode.builder import Builder
from magneto._bytecode.instructions import Routine
from magneto._bytecode.opcodes import lowering_of
from magneto._bytecode.tables import CACHE_BYTES, write_locations

_LOWERINGS: Final = [lowering_of(name) for name in opcode.opname[:256]]

# A routine keeps its code alive, so the code's id is a safe key. Code can be generated without
# end, so only so many are held; one that is still in use elsewhere keeps its identity.
_MAX_HELD: Final = 8192
_held: dict[int, Routine] = {}
_in_use: WeakValueDictionary[int, Routine] = WeakValueDictionary()


def decode(code: CodeType) -> Routine:
    key = id(code)
    routine = _held.get(key)
    if routine is None:
        routine = _in_use.get(key) or _in_use.setdefault(key, _lower(code))
        if len(_held) >= _MAX_HELD:
            _held.clear()
        _held[key] = routine
    return routine


def _lower(code: CodeType) -> Routine:
    builder = Builder(code)
    raw, starts, instructions = builder.raw, builder.starts, builder.instructions
    extended_arg = opcode.EXTENDED_ARG
    offset = extension = 0
    for _, line_end, line in code.co_lines():
        if line is not None:
            builder.line = line
        while offset < line_end:
            number, arg = raw[offset], raw[offset + 1] | extension
            extension = arg << 8 if number == extended_arg else 0
            starts[offset] = len(instructions)
            if builder.offset is None:  # else a prefix has left its own
                builder.offset = offset
            builder.end = offset = offset + 2 + CACHE_BYTES[number]
            _LOWERINGS[number](builder, arg)
    if offset < len(raw):  # generated code may have no locations
        located = code.replace(co_linetable=write_locations(len(raw), 0))
        routine = _lower(located)
        routine.code = code
        return routine
    return builder.finish()
