"""Traces the `backward` of custom functions, for a backward pass that is in the graph.

It cannot stay Python there: it would run before the segment's earlier effects, and after reads that
its own effects should change.
"""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import torch

from magneto._record import sequences, speculation, stops
from magneto._record.polyfills import autograd as polyfills
from magneto._record.stops import Stop
from magneto._record.tensors import operations, subfunctions
from magneto._record.tensors.inputs import DrawnTensor
from magneto._record.tensors.outlining import Outline, Stretch
from magneto._record.values import NONE, Constant, Produced, Value
from magneto._torch import custom_backward, tensors, traced_backward
from magneto._trace.graph import FIXED, FUNCTION, Node

if TYPE_CHECKING:
    from magneto._record.recorder import Recorder


class _Call(NamedTuple):
    token: DrawnTensor
    node: Node
    outputs: list[Node | None]
    kept: list[Value]  # the context, the names of its tensors, those, and the saved ones


def note_call(r: Recorder, token: Value, results: Value, saved: Value, held: Value) -> None:
    """Just after the function has been attached to its results."""
    assert isinstance(token, DrawnTensor)
    _, _, context, names, _ = next(e.args for e in reversed(r.effects) if e.args[0] is token)
    outputs = [each.node for each in sequences.values(r, results)]
    node = next(each for each in outputs if each).args[0]
    call = _Call(token, node, outputs, [context, names, held, saved])
    r.memo[_Call, tensors.storage_id(token.real)] = call


def trace_all(r: Recorder, contexts: Sequence[Any]) -> None:
    """`contexts` are the functions' nodes in the real autograd graph."""
    keys = [(_Call, tensors.storage_id(each.token)) for each in contexts]
    calls: list[_Call] = [r.memo[key] for key in keys if key in r.memo]
    outermost = set(r.graph.nodes)
    if len(calls) < len(keys) or not outermost.issuperset(call.node for call in calls):
        raise Stop(stops.BACKWARD, "it runs a custom autograd.Function from inside a subgraph")
    if not all(call.node.args[7] for call in calls):
        raise Stop(stops.BACKWARD, "a custom autograd.Function takes None for gradients")
    with subfunctions.capturing(r, "the backward of a custom autograd.Function"):
        traced = [_trace(r, call) for call in calls]
        operands = [list(subfunctions.lift(r, [each], carries_floats=True)) for each, _ in traced]
    for key, call, (outline, positions), free in zip(keys, calls, traced, operands, strict=True):
        del r.memo[key]
        slot = _take_token_away(r, call)
        args = slot, outline.subgraph(r, free), free, positions, outline.writes
        r.graph.add(r, FUNCTION, traced_backward.supply, args, {}, FIXED)
        if outline.may_fail:
            r.graph.last_fallible = len(r.graph.nodes)  # the pass itself comes next


def _trace(r: Recorder, call: _Call) -> tuple[Outline, list[int]]:
    stretch = Stretch(r)
    try:
        with speculation.pretending(r) as stand_ins:
            grads = [_gradient_for(stretch, output) if output else NONE for output in call.outputs]
            arguments = [*call.kept, sequences.new_tuple(grads)]
            found = speculation.call(r, Constant(polyfills.run_backward), arguments).value
            results = {}
            for position, result in enumerate(sequences.values(r, found)):
                if not r.is_object(result, None):
                    result = subfunctions.plain_tensor(r, result)
                    if not stand_ins.owns(result.real):  # it could become a `.grad`
                        result = operations.apply_method(r, "clone", result)
                    results[position] = result.node
    except BaseException:
        stretch.drop()
        raise
    return stretch.cut(list(filter(None, results.values()))), list(results)


def _gradient_for(stretch: Stretch, output: Node) -> Value:
    shape, dtype, device = output.result
    stand_in = torch.empty(shape, dtype=dtype, device=device)
    return Produced(stand_in, stretch.parameter(output.result, output))


def _take_token_away(r: Recorder, call: _Call) -> Node:
    """Gives the node for the slot that takes its place."""
    node = call.node
    _, inputs, outputs, _, _, dirty, constant, *_ = node.args
    node.target, node.args = traced_backward.attach_traced, (inputs, outputs, dirty, constant)
    node.result = [*node.result, None]
    entrusting = custom_backward.entrust
    r.effects[:] = [
        e for e in r.effects if e.action is not entrusting or e.args[0] is not call.token
    ]
    r.draws.remove(call.token.step)
    return r.graph.add(r, FUNCTION, operator.getitem, (node, len(node.result) - 1), {}, FIXED)
