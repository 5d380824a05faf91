"""Every program must behave as in CPython, wherever interpretation stops."""

import argparse
import ast
import difflib
import fractions
import pprint
import sys
import textwrap
import tomllib._parser
import traceback

import interp_programs
import pytest
from inlining_domain import OPERATIONS, Interpreter

FILES = [interp_programs.__file__]
each_program = pytest.mark.parametrize("program", interp_programs.PROGRAMS)


def describe(value):
    if not isinstance(value, BaseException):
        return repr(value)
    entries = [
        (frame.f_code.co_qualname, line)
        for frame, line in traceback.walk_tb(value.__traceback__)
        if frame.f_code not in (observe.__code__, Interpreter.run.__code__)
    ]
    chain = describe(value.__context__), describe(value.__cause__), value.__suppress_context__
    return repr(value), entries, chain


def observe(run, *args):
    events = []
    try:
        outcome = run(*args, lambda *values: events.append([describe(v) for v in values]))
    except BaseException as error:
        outcome = error
    assert sys.exception() is None
    return [*events, describe(outcome)]


@each_program
def test_interpreting_agrees(program):
    interpreter = Interpreter(FILES)
    assert observe(interpreter.run, program) == observe(program)
    expected = {
        interp_programs.needs_cpython: "asynchronous code",
        interp_programs.odd_raises: "a bare raise of the caller's exception",
    }
    assert interpreter.hand_back_reason == expected.get(program)


def steps_of(program):
    interpreter = Interpreter(FILES)
    observe(interpreter.run, program)
    assert interpreter.steps
    return interpreter.steps


@each_program
def test_handing_back_at_every_instruction_agrees(program):
    expected = observe(program)
    for limit in range(len(steps_of(program))):
        assert observe(Interpreter(FILES, limit).run, program) == expected, limit


@each_program
def test_handing_back_after_every_operation_agrees(program):
    expected = observe(program)
    for limit, op in enumerate(steps_of(program)):
        if op in OPERATIONS:
            interpreter = Interpreter(FILES, limit, break_first=True)
            assert observe(interpreter.run, program) == expected, limit


def use_the_standard_library():
    parser = argparse.ArgumentParser(prog="p")
    parser.add_argument("--size", type=int, nargs="+", help="how large")
    return (
        vars(parser.parse_args(["--size", "1", "2"])),
        [node.__class__ for node in ast.walk(ast.parse("f(x, *y)[1:]"))],
        list(difflib.ndiff(["one", "three"], ["ore", "tree", "emu"])),
        fractions.Fraction("3/7") ** 2,
        pprint.pformat({"k": [list(range(9))] * 2}, width=20),
        textwrap.fill("a few short words " * 3, 15),
        tomllib.loads("[t]\na = [1, 2.5, {b = 'c'}]"),
    )


def test_the_standard_library_agrees():
    modules = argparse, ast, difflib, fractions, pprint, textwrap, tomllib._parser
    files = [__file__, *(module.__file__ for module in modules)]
    expected = use_the_standard_library()
    interpreter = Interpreter(files)
    assert interpreter.run(use_the_standard_library) == expected
    assert interpreter.hand_back_reason is None
    assert len(interpreter.steps) > 10_000
    for limit in range(0, len(interpreter.steps), len(interpreter.steps) // 10):
        assert Interpreter(files, limit).run(use_the_standard_library) == expected, limit
