"""Subclasses of `torch.autograd.Function`: `forward` is traced, and `backward` stays Python.

For a backward pass in the same graph, `custom_backwards` traces that too.
"""

from __future__ import annotations

import inspect
from types import FunctionType

import torch

from magneto._bytecode import instructions as ops
from magneto._bytecode import primitives
from magneto._bytecode.decode import decode
from magneto._bytecode.instructions import Instruction
from magneto._record import attributes, fields, holdings, sequences, stops, tables
from magneto._record.polyfills import autograd as polyfills
from magneto._record.recorder import Recorder
from magneto._record.registry import handles
from magneto._record.stops import Stop
from magneto._record.tensors import custom_backwards, inputs, operations
from magneto._record.values import NONE, Constant, Made, Produced, Result, Value, boolean
from magneto._torch import custom_backward, tensors
from magneto._trace import steps

_OTHER_CONVENTIONS = ("boxed_grads_call", "clear_saved_tensors_on_access")
_JUMPS = (ops.JUMP, ops.BRANCH)
_MAKING_HISTORY = frozenset({"enable_grad", "set_grad_enabled"})


def apply(r: Recorder, cls: Value, /, *args: Value) -> Result:
    function = r.pin(cls)
    operands = [inputs.inspect(r, a) for a in args if issubclass(r.type_of(a), torch.Tensor)]
    setup = r.lookup(function, "setup_context")
    takes_context = setup is None or r.is_object(setup, tensors.DEFAULT_SETUP_CONTEXT)
    forward = inspect.getattr_static(function, "forward")
    is_static = type(forward) is staticmethod
    forward = getattr(forward, "__func__", forward)
    differentiable = torch.is_grad_enabled() and any(t.real.requires_grad for t in operands)
    if (
        r.modes.entry.forward_ad_level >= 0
        or type(forward) is not FunctionType
        or not (takes_context or (is_static and not hasattr(forward, "__wrapped__")))
        or (differentiable and not _can_be_connected(r, function, forward, operands))
    ):
        raise Stop(stops.AUTOGRAD, f"{function.__name__}.apply")
    return r.run(polyfills.apply, cls, boolean(takes_context), sequences.new_tuple(args))


def _can_be_connected(
    r: Recorder, function: type, forward: FunctionType, operands: list[Value]
) -> bool:
    for name in _OTHER_CONVENTIONS:
        if (flag := r.lookup(function, name)) and not r.is_object(flag, False):
            return False
    if r.modes.mode_is_active() or not all(map(_is_plain, operands)):
        return False
    # `_connect` checks what really happened, but a break in mid-function serves these worse.
    names = inspect.unwrap(forward).__code__.co_names
    if "mark_dirty" in names and not _is_own(operands[0]):
        return False
    return _MAKING_HISTORY.isdisjoint(names)


def _is_plain(tensor: Value) -> bool:
    return type(tensor.real) in operations.PLAIN_TENSORS


def _is_own(tensor: Value) -> bool:
    return type(tensor) is Produced and not tensors.is_view(tensor.real)


@handles(polyfills.connect)
def _connect(r: Recorder, context: Value, args: Value, results: Value, /) -> Result:
    def among(values: Value) -> list[Value]:
        items = sequences.values(r, values)
        return [inputs.inspect(r, v) for v in items if issubclass(r.type_of(v), torch.Tensor)]

    refusal = Stop(stops.AUTOGRAD, f"{context.real._forward_cls.__name__}.apply")
    table = attributes.instance_table(r, context, polyfills.Context, create=False)
    if type(context) is not Made or table is None:
        raise refusal  # there was a break in `forward`
    state = {key.real: value for key, value in tables.entries(r, table)}
    saved, dirty, _ = (
        among(state.pop(name, Constant(())))
        for name in ("to_save", "dirty_tensors", "non_differentiable")
    )
    given, made = among(args), among(results)
    held = {name: value for name, value in state.items() if type(value) is Produced}
    others = [value for name, value in state.items() if name not in held]
    if (
        not made
        or not all(map(_is_plain, (*made, *saved, *held.values())))
        or not all(type(each) is Produced or each in given for each in made)
        or not all(map(_is_own, dirty))
        or any(_has_history(each) and each not in given for each in (*saved, *held.values()))
        # As an output of the graph it would own the token that owns it, and never be freed.
        or any(map(_has_history, holdings.reachable(others)))
    ):
        raise refusal
    reached = Constant(_count_of_gradients(r, context.real._forward_cls, len(args.real)))
    return r.run(polyfills.connect, context, args, results, Constant(tuple(held)), reached)


def _count_of_gradients(r: Recorder, function: type, inputs: int) -> int:
    """How many inputs there are before those for which `backward` plainly returns None."""
    found = r.lookup(function, "backward")
    if found is None or r.type_of(found) is not staticmethod:
        return inputs
    backward = fields.read(r, found, staticmethod, "__func__")
    if backward is None or r.type_of(backward) is not FunctionType:
        return inputs
    body = decode(r.pin(fields.of_function(r, backward, "__code__"))).instructions
    targets = {i.arg if i.op == ops.JUMP else i.arg[2] for i in body if i.op in _JUMPS}
    counts = [_count_at(body, pc, targets) for pc, each in enumerate(body) if each.op == ops.RETURN]
    return inputs if None in counts or not counts else max(filter(None, counts), default=inputs)


def _count_at(body: list[Instruction], end: int, targets: set[int]) -> int | None:
    last = body[end - 1]
    if end in targets or last.op != ops.APPLY or last.arg[0] is not primitives.build_tuple:
        return None
    count: int = last.arg[1]
    pc = end - 1
    while count and pc not in targets and body[pc - 1].op == ops.CONST and body[pc - 1].arg is None:
        count, pc = count - 1, pc - 1
    return count


def _has_history(value: Value) -> bool:
    real = value.real
    return type(value) is Produced and real.requires_grad and not tensors.is_idle_view(real)


@handles(custom_backward.new_token)
def _new_token(r: Recorder, /) -> Value:
    step = steps.Step(steps.CALL, (custom_backward.new_token,))
    step.label = "backward_token"
    return inputs.DrawnTensor(r, custom_backward.new_token(), step)


@handles(custom_backward.entrust)
def _entrust(r: Recorder, /, *args: Value) -> Value:
    custom_backward.entrust(*(arg.real for arg in args))
    r.effect(custom_backward.entrust, *args)
    return NONE


@handles(custom_backward.attach_backward)
def _attach(r: Recorder, /, *args: Value) -> Value:
    attach = custom_backward.attach_backward
    results = operations.apply_function(r, attach, list(args))
    custom_backwards.note_call(r, args[0], results, *args[3:5])
    return results
