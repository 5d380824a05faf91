"""The tables that say, for each of CPython's opcodes, how it is lowered or why it is not.

A lowering takes the builder and the opcode's argument, and has exactly the opcode's effect on the
stack. Stack pictures in comments have the top on the right.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Final

from magneto._bytecode import instructions as ops
from magneto._bytecode.builder import Builder

Lowering = Callable[[Builder, int], None]

LOWERINGS: Final[dict[str, Lowering]] = {}

# Opcodes and intrinsics that only CPython runs, by the reason given to the user.
_HANDED_BACK: Final = {
    "asynchronous code": "ASYNC_GEN_WRAP BEFORE_ASYNC_WITH CLEANUP_THROW END_ASYNC_FOR GET_AITER"
    " GET_ANEXT GET_AWAITABLE INTRINSIC_ASYNC_GEN_WRAP",
    "a class or module body": "DELETE_NAME IMPORT_STAR INTRINSIC_IMPORT_STAR LOAD_CLASSDEREF"
    " LOAD_FROM_DICT_OR_DEREF LOAD_FROM_DICT_OR_GLOBALS LOAD_LOCALS LOAD_NAME SETUP_ANNOTATIONS"
    " STORE_NAME",
    "an interactive statement": "INTRINSIC_PRINT PRINT_EXPR",
    "a type parameter": "INTRINSIC_PARAMSPEC INTRINSIC_SET_FUNCTION_TYPE_PARAMS"
    " INTRINSIC_SET_TYPEPARAM_DEFAULT INTRINSIC_SUBSCRIPT_GENERIC INTRINSIC_TYPEVAR"
    " INTRINSIC_TYPEVARTUPLE INTRINSIC_TYPEVAR_WITH_BOUND INTRINSIC_TYPEVAR_WITH_CONSTRAINTS",
    "a type alias": "INTRINSIC_TYPEALIAS",
    "a template string": "BUILD_INTERPOLATION BUILD_TEMPLATE",
    "an instruction private to CPython": "CACHE ENTER_EXECUTOR EXIT_INIT_CHECK INTERPRETER_EXIT"
    " INTRINSIC_1_INVALID INTRINSIC_2_INVALID RESERVED TRACE_RECORD",
}
HAND_BACK_REASONS: Final = {
    name: reason for reason, names in _HANDED_BACK.items() for name in names.split()
}


def lowering_of(name: str) -> Lowering:
    if name in LOWERINGS:
        return LOWERINGS[name]
    reason = HAND_BACK_REASONS.get(name, f"the unknown instruction {name}")
    return lambda b, arg: b.emit(ops.HAND_BACK, reason)


def lowers(*names: str) -> Callable[[Lowering], Lowering]:
    def register(lowering: Lowering) -> Lowering:
        LOWERINGS.update(dict.fromkeys(names, lowering))
        return lowering

    return register
