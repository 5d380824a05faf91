"""Tests of tensor values whose other outcome is an error. They need not end the segment.

The graph asserts what the recording saw. If that fails on replay, the run is undone and the call
goes on natively, so the program raises its own error. A wrong guess here costs only time.
"""

from __future__ import annotations

import operator
from typing import TYPE_CHECKING, Any

import torch

from magneto._bytecode import instructions as ops
from magneto._bytecode.instructions import Instruction
from magneto._interp.standins import place_of
from magneto._record import pure, stops
from magneto._record.polyfills import sequences
from magneto._record.registry import handles
from magneto._record.stops import Stop
from magneto._record.tensors import inputs, operations, sizes
from magneto._record.tensors.operands import is_known
from magneto._record.tensors.operations import special
from magneto._record.values import NONE, Arguments, Keywords, Late, Value, boolean
from magneto._torch import modules, tensors
from magneto._trace.graph import BY_VALUES, FIXED, FUNCTION, METHOD

if TYPE_CHECKING:
    from magneto._record.recorder import Recorder

_LOOK_AHEAD = 200  # instructions
_MESSAGE = "a test of tensor values came out differently"


def truth(r: Recorder, tensor: Value) -> Value | None:
    """The truth of the tensor, if it may be assumed."""
    real = tensor.real
    if real.numel() != 1 or real.is_meta or not is_expected(r, outcome := bool(real)):
        return None
    if not all(r.pin(size) == 1 for size in sizes.of(r, tensor)):
        return None
    assume(r, tensor, outcome)
    return boolean(outcome)


def assume(r: Recorder, tensor: Value, outcome: bool) -> None:
    """Asserts the truth of a tensor that has one element."""
    real = tensor.real
    holds = r.graph.add(r, METHOD, "ne" if outcome else "eq", (tensor.node, 0), {}, FIXED)
    holds.result = real.shape, torch.bool, real.device
    if not real.is_cpu:  # elsewhere a failed assertion is fatal to the process
        holds = r.graph.add(r, METHOD, "cpu", (holds,), {}, FIXED)
        holds.result = real.shape, torch.bool, torch.device("cpu")
    _add_assertion(r, tensors.assert_true, holds)


def truth_of_number(r: Recorder, number: Value) -> Value | None:
    """The same for a comparison of numbers that come from tensors."""
    if type(number) is not Late or type(number.real) is not bool or r.hints.concrete:
        return None
    if not is_expected(r, number.real):
        return None
    if number.maker is tensors.TensorBase.item:
        return truth(r, number.args[0])
    holds = r.graph.number(r, number)
    if not number.real:
        holds = r.graph.add(r, FUNCTION, torch.sym_not, (holds,), {}, BY_VALUES)
        holds.result = True
    _add_assertion(r, tensors.assert_number, holds)
    return boolean(number.real)


def _add_assertion(r: Recorder, assertion: Any, condition: Any) -> None:
    r.graph.add(r, FUNCTION, assertion, (condition, _MESSAGE), {}, FIXED)
    r.graph.last_fallible = len(r.graph.nodes) - 1


def is_expected(r: Recorder, outcome: bool) -> bool:
    """Whether the program raises if the operation under way has the other outcome."""
    frame = next((f for f in reversed(r.frames) if place_of(f.routine, f.pc)), None)
    if frame is None or r.graph.communicates:
        return False
    if frame.routine.code is modules.DETECT_CAUSAL_MASK.__code__:
        return True  # a model passes the same kind of mask on every call
    code, other = frame.routine.instructions, not outcome
    if r.frames[-1].routine.code is sequences.compare.__code__:  # which tests items with `==`
        op, arg = code[frame.pc][:2]
        other ^= op == ops.APPLY and arg[0] is operator.ne
    return _raises_for(other, r.frames[: r.frames.index(frame) + 1])


def _raises_for(other: bool, frames: list[Any]) -> bool:
    """Follows the innermost frame's result to the branch that tests it, in a caller if need be."""
    frame = frames[-1]
    code = frame.routine.instructions
    for pc in range(frame.pc, len(code)):
        op, arg = code[pc][:2]
        if op == ops.RETURN and pc > frame.pc:
            return len(frames) > 1 and _raises_for(other, frames[:-1])
        if op == ops.BRANCH:
            return _must_raise(code, arg[2] if (other is arg[0]) == arg[1] else pc + 1)
        if op == ops.APPLY and arg[0] is operator.not_:
            other = not other
        elif pc > frame.pc and not (op == ops.APPLY and arg[0] is operator.truth):
            break
    return False


def _must_raise(code: list[Instruction], start: int) -> bool:
    pending, seen = [start], set()
    while pending:
        if (pc := pending.pop()) in seen:
            continue
        seen.add(pc)
        op, arg = code[pc][:2]
        if len(seen) > _LOOK_AHEAD or op in (ops.RETURN, ops.YIELD, ops.HAND_BACK):
            return False
        if op in (ops.RAISE, ops.RERAISE, ops.RAISE_HANDLED):
            continue
        if op == ops.JUMP and arg <= pc:
            return False
        pending.append(arg if op == ops.JUMP else pc + 1)
        if op == ops.BRANCH:
            pending.append(arg[2])
    return True


@special("equal allclose", also_functions=True)
def _compare(r: Recorder, function: Any, args: Arguments, kwargs: Keywords) -> Value | None:
    if len(args) < 2 or not all(r.type_of(arg) in operations.PLAIN_TENSORS for arg in args[:2]):
        return None
    left, right = (inputs.inspect(r, arg) for arg in args[:2])
    if left.real.dtype != right.real.dtype or left.real.device != right.real.device:
        return None
    if left.real.shape != right.real.shape or left.real.is_meta:
        return None
    for pair in zip(sizes.of(r, left), sizes.of(r, right), strict=True):
        r.pin(r.compute(operator.eq, *pair))
    for value in (*args[2:], *kwargs.values()):
        pure.literal(r, value)
    if function.__name__ == "equal" and (len(args) > 2 or kwargs):
        return None
    each = torch.eq if function.__name__ == "equal" else torch.isclose
    alike = operations.apply_function(r, each, args, kwargs)
    verdict = operations.apply_method(r, "all", alike)
    if is_known(r, verdict):
        return boolean(verdict.real)
    return truth(r, verdict) or Late(verdict.real.item(), tensors.TensorBase.item, verdict)


@handles(tensors.check_with)
def _check(r: Recorder, error: Value, condition: Value, message: Value, /) -> Value:
    if type(condition.real) is not bool or not condition.real:
        raise Stop(stops.RAISES, "torch._check")
    if type(condition) is Late:
        _add_assertion(r, tensors.assert_number, r.graph.number(r, condition))
    else:
        r.presume(condition)
    return NONE
