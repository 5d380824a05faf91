import argparse
import asyncio.base_events
import dataclasses
import dis
import gc
import opcode
import typing
import weakref
from pathlib import Path
from types import CodeType

import pytest

from magneto._bytecode import decode as decoding
from magneto._bytecode import instructions as ops
from magneto._bytecode import tables, versions
from magneto._bytecode.decode import decode
from magneto._bytecode.opcodes import HAND_BACK_REASONS, LOWERINGS


def code_objects(code):
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from code_objects(constant)


@pytest.fixture(scope="module")
def library_code():
    paths = [Path(m.__file__) for m in (argparse, asyncio.base_events, dataclasses, dis, typing)]
    return [code for p in paths for code in code_objects(compile(p.read_bytes(), p, "exec"))]


def test_this_version_is_supported():
    assert versions.SUPPORTED is True


def test_every_opcode_and_intrinsic_is_in_exactly_one_table():
    # Instrumented opcodes never show in `co_code`, and those above 255 exist only in the compiler.
    names = {n for n, number in opcode.opmap.items() if number < 256 and "INSTRUMENTED" not in n}
    for table in ("_intrinsic_1_descs", "_intrinsic_2_descs"):
        names.update(getattr(opcode, table, ()))
    assert names - LOWERINGS.keys() - HAND_BACK_REASONS.keys() == set()
    assert LOWERINGS.keys() & HAND_BACK_REASONS.keys() == set()


def test_loops_calls_and_handlers_can_be_handed_back(library_code):
    for code in library_code:
        instructions = decode(code).instructions
        for pc, (op, arg, _, handler, offset) in enumerate(instructions):
            if op == ops.BRANCH:
                assert arg[2] > pc
            if op in (ops.HAND_BACK, ops.START, ops.YIELD) or (op == ops.JUMP and arg <= pc):
                assert offset is not None
            if handler:
                assert instructions[handler.target].offset is not None


def test_exception_tables_survive_a_round_trip(library_code):
    assert any(code.co_exceptiontable for code in library_code)
    for code in library_code:
        entries = tables.read_exception_table(code)
        assert tables.write_exception_table(entries) == code.co_exceptiontable


def test_a_call_resumes_with_its_keyword_names():
    code = (lambda f: f(k=1)).__code__
    (call,) = [each for each in decode(code).instructions if each.op == ops.CALL]
    assert call.arg == (1, ("k",))
    resumed = next(each for each in dis.get_instructions(code) if each.offset == call.offset)
    assert code.co_consts[resumed.arg] == ("k",)


def test_code_without_locations_decodes():
    code = (lambda x: x).__code__.replace(co_linetable=b"")
    routine = decode(code)
    assert routine.code is code
    assert [each.op for each in routine.instructions] == [ops.LOAD, ops.RETURN]


def test_equal_code_objects_get_their_own_routines():
    code = (lambda: 1).__code__
    assert decode(code) is decode(code)
    assert decode(code.replace()) is not decode(code)


def test_the_cache_lets_go_of_unused_code_only(monkeypatch):
    monkeypatch.setattr(decoding, "_MAX_HELD", 2)
    used = decode(compile("0", "used", "eval"))
    unused = weakref.ref(decode(compile("0", "unused", "eval")).code)
    for _ in range(3):
        decode(compile("0", "other", "eval"))
    gc.collect()
    assert unused() is None
    assert decode(used.code) is used
