"""Truth tests that only the running program can answer: each is asserted, kept or branched on."""

from __future__ import annotations

import operator
from types import FunctionType, MethodType
from typing import TYPE_CHECKING, Any

import torch

from magneto._bytecode import flow
from magneto._bytecode import instructions as ops
from magneto._export.branches import forking, results
from magneto._interp.machine import Machine, Moved
from magneto._interp.standins import is_hidden
from magneto._record.tensors import assumptions, inputs, operations, sizes
from magneto._record.tensors.operands import is_known
from magneto._record.values import NUMBER_TYPES, Constant, Late, Value, boolean
from magneto._torch import tensors
from magneto._trace.graph import BY_VALUES, FIXED, FUNCTION

if TYPE_CHECKING:
    from magneto._export.recorder import ExportRecorder

_BASE = tensors.TensorBase
_TESTS = (operator.truth, bool, _BASE.__bool__, _BASE.is_nonzero, torch.is_nonzero)
_TEST_IDS = frozenset(map(id, _TESTS))
_TEST_NAMES = frozenset(each.__name__ for each in _TESTS)
_OPERATIONS = (ops.APPLY, ops.CALL, ops.CALL_EX)


def answer(r: ExportRecorder, function: Any, operand: Value) -> Value | None:
    """For a call with one argument. None leaves it to the recorder."""
    if function is _BASE.item and _is_unknown(r, operand) and operand.real.is_meta:
        return results.number_in(r, inputs.inspect(r, operand))
    return test(r, operand) if id(function) in _TEST_IDS else None


def test(r: ExportRecorder, value: Value) -> Value | None:
    if not _is_unknown(r, value) or not _is_what_the_frame_awaits(r):
        return None
    condition, negated = _condition(r, value)
    actual = bool(value.real) if _is_readable(r, value) else None

    def assume(outcome: bool) -> Value:
        outcome = outcome if actual is None else actual  # the example itself may have to raise
        _assert(r, condition, outcome != negated)
        return boolean(outcome)

    catching = [f for f in r.frames if _may_catch(f)]
    for outcome in () if catching else (True, False):
        if assumptions.is_expected(r, outcome):
            return assume(outcome)
    frame = r.frames[-1]
    if frame.routine.instructions[frame.pc + 1].op != ops.BRANCH:
        return results.flag(r, condition, negated)
    try:
        forking.fork(r, results.Decision(condition, negated, actual))
    except forking.ArmRaises as raises:
        if catching and catching[0] is not frame:
            raise raises.refusal() from None
        return assume(not raises.outcome)
    raise Moved


def _is_unknown(r: ExportRecorder, value: Value) -> bool:
    if type(value) is Late:
        return type(value.real) in NUMBER_TYPES
    if type(value.real) not in operations.PLAIN_TENSORS or value.real.numel() != 1:
        return False
    return value.real.is_meta or not is_known(r, value)


def _is_what_the_frame_awaits(r: ExportRecorder) -> bool:
    """A handler that makes a test of its own would take the example's outcome for granted."""
    frame = r.frames[-1]
    if frame.routine.instructions[frame.pc].op not in _OPERATIONS:
        return False
    callee = Machine(r, [frame.copy()]).take_operation()[0].real
    is_python = isinstance(callee, (FunctionType, MethodType))
    return not is_python and getattr(callee, "__name__", None) in _TEST_NAMES


def _is_readable(r: ExportRecorder, value: Value) -> bool:
    if r.transaction and r.transaction.stand_ins:
        return False
    if type(value) is Late:
        return all(_is_readable(r, each) for each in value.args)
    return not (isinstance(value.real, torch.Tensor) and value.real.is_meta)


def _may_catch(frame: Any) -> bool:
    return not is_hidden(frame.routine.code) and flow.may_catch(frame.routine, frame.pc)


def _condition(r: ExportRecorder, value: Value) -> tuple[Value, bool]:
    """A bool tensor or a comparison of numbers, and whether the value's truth is its opposite."""
    if type(value) is not Late:
        tensor = inputs.inspect(r, value)
        for size in sizes.of(r, tensor):
            r.pin(size)
        if tensor.real.dtype is torch.bool:
            return tensor, False
        return operations.apply_method(r, "ne", tensor, Constant(0)), False
    if value.maker is operator.not_:
        condition, negated = _condition(r, value.args[0])
        return condition, not negated
    if value.maker is _BASE.item:
        return _condition(r, value.args[0])
    is_bool = type(value.real) is bool
    return value if is_bool else r.compute(operator.ne, value, Constant(0)), False


def _assert(r: ExportRecorder, condition: Value, outcome: bool) -> None:
    if type(condition) is not Late:
        if r.transaction:
            r.transaction.note_operands([condition])
        if not condition.real.is_meta:
            return assumptions.assume(r, condition, outcome)
        holds = operations.apply_method(r, "ne" if outcome else "eq", condition, Constant(0))
        return results.require(r, holds)
    number = r.graph.number(r, condition)
    if not outcome:
        number = r.graph.add(r, FUNCTION, torch.sym_not, (number,), {}, BY_VALUES)
        number.result = True
    r.graph.add(r, FUNCTION, tensors.assert_number, (number, results.ASSERTED), {}, FIXED)
