"""Calls of marked callables.

A mark can be made at any time, and in one process only. So the first call of a callable in a
segment guards which mark it has, even if that is none.
"""

from __future__ import annotations

import inspect
from types import BuiltinFunctionType, CellType, FunctionType, MethodType
from typing import TYPE_CHECKING, Any

import torch

from magneto import _marks
from magneto._record import constant_calls, fields, functions, pure, skipping, stops, tables
from magneto._record.registry import HANDLERS, handles
from magneto._record.stops import Stop, name_of
from magneto._record.tensors import opaque
from magneto._record.values import NONE, Arguments, Constant, Keywords, Result, Value
from magneto._torch import dispatch, tensors
from magneto._torch import function_marks as adapter
from magneto._trace import steps

if TYPE_CHECKING:
    from magneto._record.recorder import Recorder


def call(r: Recorder, callee: Value, args: Arguments, kwargs: Keywords) -> Result | None:
    """None if the call is to be recorded as usual."""
    kind = _guarded_kind(r, callee)
    if kind is None:
        callee.may_be_marked = False
        return None
    if kind == _marks.DISALLOWED:
        raise Stop(stops.DISALLOWED, _title(callee.real))
    if kind == _marks.CONTROL:
        raise Stop(stops.UNSUPPORTED, "a use of Magneto's own controls")
    if kind == _marks.SKIPPED:
        return None if skipping.has_just_begun(r) else _skip(r, callee, args, kwargs)
    if kind == _marks.CONSTANT:
        is_compiled_itself = len(r.frames) == 1
        return None if is_compiled_itself else constant_calls.call(r, callee, args, kwargs)
    if kind in (_marks.SUBSTITUTED, _marks.FOLDED):
        return _substitute(r, callee, args, kwargs, may_fold=kind == _marks.FOLDED)
    if _is_captured_anyway(callee.real):
        return None
    if kind == adapter.ALLOWED_BY_TORCH and not opaque.suits(r, callee, args, kwargs):
        return None
    return opaque.call(r, callee, args, kwargs)


def _guarded_kind(r: Recorder, callee: Value) -> str | None:
    real = callee.real
    if type(real) is MethodType or issubclass(type(real), torch.nn.Module):
        return None  # these take no such mark
    operand = _operand(r, callee)
    key = id(real), callee.fixed
    if key not in r.mark_kinds:
        r.mark_kinds[key] = adapter.kind_of(real), real
        r.guard(steps.CALL, adapter.has_kind, operand, r.mark_kinds[key][0])
    return r.mark_kinds[key][0]


def _operand(r: Recorder, callee: Value) -> Any:
    if id(callee.real) in HANDLERS:
        r.pin(callee)
    r.type_of(callee)
    return r.constant_operand(callee.real) if callee.fixed else r.own(callee).step


def _title(function: Any) -> str:
    return str(function) if dispatch.is_operator(function) else name_of(function)


def _is_captured_anyway(function: Any) -> bool:
    kind = type(function)
    if kind is FunctionType and tensors.is_python_function(function):
        return True
    if kind is BuiltinFunctionType and tensors.is_builtin_function(function):
        return True
    return (
        id(function) in HANDLERS
        or issubclass(kind, (type, torch.library.CustomOpDef, *dispatch.OPERATOR_TYPES))
        or any(function is each for each in vars(tensors.TensorBase).values())
    )


def _substitute(
    r: Recorder, callee: Value, args: Arguments, kwargs: Keywords, may_fold: bool
) -> Result | None:
    real = adapter.substitute_of(callee.real)
    substitute = r.read(real, steps.CALL, adapter.substitute_of, _operand(r, callee))
    substitute.step.label = real.__name__
    if r.frames[-1].routine.code is real.__code__:  # it falls back on the original
        r.pin(fields.of_function(r, substitute, "__code__"))
        return None
    if may_fold and all(pure.is_constant(r, each) for each in (*args, *kwargs.values())):
        return constant_calls.call(r, callee, args, kwargs)
    return r.call(substitute, args, kwargs)


def call_wrapper(r: Recorder, callee: Value, args: Arguments, kwargs: Keywords) -> Result | None:
    """For the functions that `disable` and its like return. None for any other."""
    if (wrapper := adapter.wrapper_of(callee.real)) is None:
        return None
    r.type_of(callee)
    r.pin(fields.of_function(r, callee, "__code__"))
    function = _cell(r, callee, wrapper.function)
    if wrapper.kind is None or r.is_export:
        return r.call(function, args, kwargs)
    if wrapper.kind == _marks.SKIPPED:
        return _skip(r, function, args, kwargs)
    reason = _cell(r, callee, wrapper.reason).real if wrapper.reason else None
    raise _disabled(_title(function.real), reason or adapter.reason_of(callee.real))


def call_module(
    r: Recorder, table: tables.Table, call: Arguments, kwargs: Keywords
) -> Result | None:
    """`call` has `Module.__call__`, the module and the arguments. None if it is not disabled."""
    mark, module = tables.find_name(r, table, _marks.DISABLED_MODULE), call[1]
    if mark is None or r.is_export or r.is_same(module, r.frames[0].locals[0]):
        return None
    recursive, reason = pure.literal(r, mark)
    if recursive:
        raise _disabled(f"a {type(module.real).__name__} module", reason)
    return None if skipping.has_just_begun(r) else _skip(r, call[0], call[1:], kwargs)


@handles(_marks.switch_block)
def _switch_block(r: Recorder, switch: Value, reason: Value, /) -> Value:
    if not r.is_export:
        raise Stop(stops.DISABLED_BLOCK, _because(reason.real))
    return NONE


def _skip(r: Recorder, function: Value, args: Arguments, kwargs: Keywords) -> Result | None:
    if r.is_export:
        return None
    if r.type_of(function) is FunctionType:
        # Its body would run later, with no frame under it to say that it is skipped.
        if r.pin(fields.of_function(r, function, "__code__")).co_flags & inspect.CO_GENERATOR:
            raise _disabled(name_of(function.real), None)
    r.has_skipped_frames = True
    return r.enter(Constant(_marks.call_skipped), [function, *args], kwargs)


def _disabled(name: str, reason: object) -> Stop:
    return Stop(stops.DISABLED, f"{name} is disabled{_because(reason)}")


def _because(reason: object) -> str:
    return f" ({reason})" if type(reason) is str and reason else ""


def _cell(r: Recorder, function: Value, name: str) -> Value:
    cell = functions.cells_of(r, function)[function.real.__code__.co_freevars.index(name)]
    return fields.read(r, cell, CellType, "cell_contents") or NONE
