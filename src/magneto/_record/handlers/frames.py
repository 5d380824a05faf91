"""Builtins that look at the variables of the frame that calls them."""

from __future__ import annotations

import ast
import functools
import inspect
import operator
import sys
import types
import warnings

from magneto._bytecode import instructions as ops
from magneto._bytecode import primitives
from magneto._bytecode.instructions import NULL, Routine
from magneto._interp.frames import Frame
from magneto._record import fields, pure, stops, tables
from magneto._record.handlers import listing
from magneto._record.polyfills import protocols
from magneto._record.recorder import Recorder
from magneto._record.registry import handles
from magneto._record.stops import Leaving, Stop
from magneto._record.values import NONE, Constant, Result, Value

_READERS = frozenset({"locals", "vars", "eval", "exec", "dir", "super"})
_SCOPED = (ast.Lambda, ast.comprehension, ast.NamedExpr, ast.Yield, ast.YieldFrom, ast.Await)


@handles(vars)
def _vars(r: Recorder, obj: Value | None = None, /) -> Result:
    return _locals(r) if obj is None else r.run(protocols.variables_of, obj)


@handles(globals)
def _globals(r: Recorder, /) -> Value:
    return fields.of_function(r, r.frames[-1].function, "__globals__")


@handles(locals)
def _locals(r: Recorder, /) -> Value:
    if sys.version_info < (3, 13) and _may_store_in_locals(r.frames[-1].routine):
        _inspect_frame(r)
    return tables.new_namespace(_variables(r, r.frames[-1]))


def _may_store_in_locals(routine: Routine) -> bool:
    """Each `locals()` of a frame is one dict, where code may keep names that it makes up."""
    return "update" in routine.code.co_names or any(
        op == ops.APPLY and arg[0] is operator.setitem for op, arg, *_ in routine.instructions
    )


def _variables(r: Recorder, frame: Frame[Value]) -> dict[str, Value]:
    code, found = frame.routine.code, {}
    for name, value in zip(frame.routine.slot_names, frame.locals, strict=True):
        in_cell = value is not NULL and (name in code.co_cellvars or name in code.co_freevars)
        contents = fields.read(r, value, types.CellType, "cell_contents") if in_cell else value
        if contents is not None and contents is not NULL:
            found[name] = contents
    return found


@handles(sys._getframe)
def _get_frame(r: Recorder, depth: Value = Constant(0), /) -> Value:
    if pure.literal(r, depth) == 0:
        _inspect_frame(r)
    raise Stop(stops.UNKNOWN_CALL, "sys._getframe")


@handles(sys.settrace, sys.setprofile, sys.setrecursionlimit)
def _watch_frames(r: Recorder, setting: Value, /) -> Value:
    raise Leaving(stops.NATIVE_FRAME, "a call that changes how frames are run")


@handles(dir)
def _dir(r: Recorder, obj: Value | None = None, /) -> Result:
    return _inspect_frame(r) if obj is None else r.run(listing.sorted_names, obj)


@handles(exec, breakpoint, inspect.currentframe)
def _inspect_frame(r: Recorder, /, *args: Value, **kwargs: Value) -> Value:
    raise Leaving(stops.NATIVE_FRAME, "a call that may look at its variables")


@handles(eval)
def _eval(r: Recorder, /, *args: Value, **kwargs: Value) -> Result:
    """A plain expression is traced as a function of the variables that it names."""
    frame = r.frames[-1]
    is_plain = len(args) == 1 and not kwargs and type(args[0].real) is str
    alone = _READERS.intersection(frame.routine.code.co_names) <= {"eval", "super"}
    if is_plain and alone and not r.is_varying(args[0]):
        variables = _variables(r, frame)
        if code := _as_function(r.pin(args[0]), frozenset(variables)):
            parts = [Constant(code), frame.function, NONE, NONE, NONE, NONE]
            function = r.apply(primitives.make_function, parts)
            assert isinstance(function, Value)
            return r.enter(function, [variables[name] for name in code.co_varnames], {})
    return _inspect_frame(r)


@functools.lru_cache(maxsize=1024)
def _as_function(source: str, variables: frozenset[str]) -> types.CodeType | None:
    with warnings.catch_warnings(record=True, action="always") as caught:
        code = _compile_expression(source, variables)
    return None if caught else code  # `eval` has to give them on every call


def _compile_expression(source: str, variables: frozenset[str]) -> types.CodeType | None:
    try:
        tree = ast.parse(source.lstrip(" \t"), "<string>", "eval")
    except (SyntaxError, ValueError):
        return None
    names = {node.id for node in ast.walk(tree) if isinstance(node, ast.Name)}
    if names & _READERS or any(isinstance(node, _SCOPED) for node in ast.walk(tree)):
        return None
    parameters = [ast.arg(name) for name in sorted(names & variables)]
    tree.body = ast.Lambda(ast.arguments([], parameters, None, [], [], None, []), tree.body)
    try:
        outer = compile(ast.fix_missing_locations(tree), "<string>", "eval", dont_inherit=True)
    except SyntaxError:
        return None
    code = next(each for each in outer.co_consts if isinstance(each, types.CodeType))
    return code.replace(co_name="<module>", co_qualname="<module>")
