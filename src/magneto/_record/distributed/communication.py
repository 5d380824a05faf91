"""What a graph has to meet if it talks to other ranks.

Any of them may be recording while this one replays. So in both passes, the compiled graph must
make just the collectives that eager code does, and it cannot take a failed run back.
"""

from __future__ import annotations

import logging
from typing import Any

import torch

from magneto._record import sequences, spans, stops
from magneto._record.recorder import Recorder
from magneto._record.stops import Stop
from magneto._record.tensors import inputs, operations, sizes
from magneto._record.values import Constant, Produced, Value
from magneto._torch import dispatch, history, tensors
from magneto._trace.graph import BY_VALUES, FUNCTION

log = logging.getLogger("magneto.distributed")

_EXCHANGES = object()  # the key in the memo for the autograd nodes that may communicate


def begin(r: Recorder, what: str) -> None:
    """Call it before each operation that may communicate."""
    if r.transaction or spans.outermost(r):  # the recording may run it twice, or drop it
        raise Stop(stops.NESTED_COLLECTIVE, what)
    if r.graph.communicates:
        return
    assertions = tensors.assert_true, tensors.assert_number
    if any(node.target is each for node in r.graph.nodes for each in assertions):
        raise Stop(stops.COLLECTIVE_AFTER_TEST, what)
    r.graph.communicates = True
    r.graph.last_checks.append(_check_backward)


def opaque(r: Recorder, operand: Value) -> Value:
    """A compiler runs any operation on a constant of one element, even a collective."""
    if type(operand.real) in (list, tuple):
        return sequences.new_list([opaque(r, each) for each in sequences.values(r, operand)])
    if type(operand) is not Produced or type(real := operand.real) is not torch.Tensor:
        return operand
    if real.numel() > 1 or inputs.inspect(r, operand).node.variance == BY_VALUES:  # type: ignore[union-attr]
        return operand
    like: dict[str, Value] = {"dtype": Constant(real.dtype), "device": Constant(real.device)}
    shape = sequences.new_tuple(sizes.of(r, operand))
    blank = operations.record(r, FUNCTION, torch.empty, torch.empty, "empty", [shape], like)
    return operations.apply_method(r, "copy_", blank, operand)


def note_exchange(r: Recorder, result: Any) -> None:
    """The backward of the operation that gave `result` may communicate."""
    for tensor in result if type(result) is list else [result]:
        if tensor.grad_fn is not None:
            r.memo.setdefault(_EXCHANGES, set()).add(tensor.grad_fn)


def results_with_history(r: Recorder) -> list[torch.Tensor]:
    """The tensors by which a later backward can enter the graph."""
    outside = [each.real for each in r.graph.outside_tensors]
    written = [each for each in outside if tensors.storage_id(each) in r.graph.writes]
    entrances = _entrances(r)
    return [
        each
        for each in (*r.graph.results, *written)
        if each.grad_fn is not None
        and each.grad_fn not in entrances
        and not (r.graph.differentiates and history.is_spent(each, entrances))
    ]


def _entrances(r: Recorder) -> set[Any]:
    outside = (each.real for each in r.graph.outside_tensors)
    return {each.grad_fn for each in outside if tensors.storage_id(each) not in r.graph.writes}


def _check_backward(r: Recorder) -> None:
    """A fused backward makes the collectives behind all the results, whichever the loss uses."""
    if not r.hints.fuses_backward or len(results := results_with_history(r)) < 2:
        return
    exchanges = r.memo.get(_EXCHANGES, set())
    exchanges |= {each.grad_fn for each in results if dispatch.is_wrapper_subclass(each)}
    entrances = _entrances(r)
    needs = {
        frozenset(exchanges.intersection(history.nodes_behind([each.grad_fn], entrances)))
        for each in results
    }
    if len(needs) > 1:
        log.info("A graph runs uncompiled: its results need different collectives in a backward.")
        r.graph.keeps_history = True
