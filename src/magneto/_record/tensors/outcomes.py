"""Turns what an operation really gave into values, with a node for each tensor."""

from __future__ import annotations

import operator
from typing import TYPE_CHECKING, Any, NamedTuple

import torch

from magneto._record import sequences
from magneto._record.tensors import inputs, kinds
from magneto._record.values import NONE, Constant, Produced, Value
from magneto._torch import tensors
from magneto._trace.graph import FIXED, FUNCTION, Node

if TYPE_CHECKING:
    from magneto._record.recorder import Recorder


class Outcome(NamedTuple):
    name: str
    operands: list[Value]
    known: bool
    written: tuple[torch.Tensor, ...]
    has_out: bool


def _wrap_tensor(r: Recorder, outcome: Outcome, result: torch.Tensor, node: Node) -> Value:
    node.result = inputs.metadata_of(result)
    if result.is_cuda:
        r.ask(torch.cuda.current_device)
    same = None
    for operand in outcome.operands:
        if operand.real is result:
            same = operand
            break
    if same and (node.variance == FIXED or _is_always_its_operand(outcome, result)):
        assert same.node is not None
        if not outcome.has_out and not outcome.name.endswith("_"):
            node.variance = same.node.variance
        r.graph.rebind(same, node)
        if outcome.name in kinds.FILLING and outcome.known and type(same) is Produced:
            _note_known(r, same)
        return same
    produced = Produced(result, node)
    if outcome.known:
        _note_known(r, produced)
    if same or (node.variance != FIXED and outcome.name in kinds.KEEPING_BY_LAYOUT):
        produced.may_be_operand = same or outcome.operands[0]
    return produced


def _is_always_its_operand(outcome: Outcome, result: torch.Tensor) -> bool:
    in_place = any(tensor is result for tensor in outcome.written)
    # Dropout also gives back any tensor that is empty.
    return in_place or (outcome.name in kinds.KEEPING_BY_TYPE and result.numel() > 0)


def _note_known(r: Recorder, tensor: Produced) -> None:
    tensor.known = True
    if r.graph.unknown_storages and tensors.is_sole_owner(tensor.real):
        r.graph.unknown_storages.discard(tensors.storage_id(tensor.real))  # an address used anew


def wrap(r: Recorder, outcome: Outcome, result: Any, node: Node) -> Value:
    if result is None:
        return NONE
    if isinstance(result, torch.Tensor):
        return _wrap_tensor(r, outcome, result, node)
    parts = [
        NONE
        if item is None
        else r.graph.add(r, FUNCTION, operator.getitem, (node, index), {}, node.variance)
        for index, item in enumerate(result)
    ]
    items = [
        part if isinstance(part, Value) else wrap(r, outcome, item, part)
        for part, item in zip(parts, result, strict=True)
    ]
    node.result = [part.result if isinstance(part, Node) else None for part in parts]
    if type(result) is list:
        return sequences.new_list(items)
    if type(result) is tuple:
        return sequences.new_tuple(items)
    members = sequences.new_tuple(items)
    if hasattr(type(result), "_fields") and not hasattr(type(result), "n_fields"):
        return sequences.new_record(result, tuple.__new__, Constant(type(result)), members)
    return sequences.new_record(result, type(result), members)
