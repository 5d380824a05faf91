"""Changes to a tensor's place in autograd: new leaves, `requires_grad` and `.data`.

A compiled graph cannot make a leaf. So a replay makes an empty one first, and the graph fills it.
"""

from __future__ import annotations

from typing import Any

import torch

from magneto._record import pure, stops
from magneto._record.recorder import Recorder
from magneto._record.registry import sets
from magneto._record.stops import Stop
from magneto._record.tensors import grad_fields, inputs, kinds, metadata, operations, sizes
from magneto._record.tensors.operations import special
from magneto._record.values import (
    NONE,
    TRUE,
    Arguments,
    Input,
    Keywords,
    Made,
    Produced,
    Value,
    boolean,
)
from magneto._torch import tensors
from magneto._trace import steps
from magneto._trace.graph import FUNCTION, METHOD, Node

_ATTRIBUTES = vars(tensors.TensorBase)
_FROZEN = object()  # with a leaf, the key in the memo for the node that stands in for it


def new_leaf(r: Recorder, cls: type, data: Value) -> Value:
    """A tensor that requires grad, over the storage of `data`."""
    data = _checked(r, data)
    if source := _outside_source(r, data):
        real = tensors.leaf_over(cls, data.real)
        leaf = _draw(r, real, tensors.leaf_over, cls, source.step)
        # Only the inputs that the graph uses are checked for sharing storage with written ones.
        _add(r, METHOD, "detach", source.node)
    else:
        _check_unshared(data)
        real = tensors.leaf_over(cls, data.real)
        leaf = _filled_leaf(r, real, data)
        data.node = _add(r, METHOD, "detach", leaf.node)
    made = Made(real, steps.TRUE, leaf)
    made.node = leaf.node
    grad_fields.note_new_leaf(r, made, leaf)
    return made


def _checked(r: Recorder, data: Value) -> Value:
    if r.type_of(data) not in operations.PLAIN_TENSORS:
        raise Stop(stops.AUTOGRAD, f"making a leaf of a {type(data.real).__name__}")
    data = inputs.inspect(r, data)
    if not data.real.is_floating_point() and not data.real.is_complex():
        raise Stop(stops.RAISES, "requires_grad on integers")
    if not r.modes.entry.inference == torch.is_inference_mode_enabled() == data.real.is_inference():
        raise Stop(stops.AUTOGRAD, "making a leaf across inference modes")
    sizes.settle_layout(r, data)
    return data


def _outside_source(r: Recorder, data: Value) -> inputs.TensorInput | None:
    """The unchanged input that `data` is, or was detached from."""
    node = data.content.node if type(data) is Input else data.node
    while node and node.target in ("detach", tensors.data_of):
        node = node.args[0]
    source = r.graph.sources.get(node) if node else None
    if not isinstance(source, inputs.TensorInput) or not data.real.is_set_to(source.example):
        return None
    return None if tensors.storage_id(data.real) in r.graph.writes else source


def _check_unshared(data: Value) -> None:
    """Its contents are about to move, and no other tensor would follow them."""
    real = data.real
    is_alone = tensors.is_sole_owner(real) or tensors.is_last_view(real)
    if type(data) is not Produced or real.requires_grad or not is_alone:
        raise Stop(stops.AUTOGRAD, "making a leaf that shares its storage")
    if not real.permute(real.dim_order()).is_contiguous() or real.is_conj() or real.is_neg():
        raise Stop(stops.AUTOGRAD, "making a leaf with this layout")


def _draw(r: Recorder, real: torch.Tensor, *call: Any) -> inputs.DrawnTensor:
    step = steps.Step(steps.CALL, call)
    step.label = "new_leaf"
    return inputs.DrawnTensor(r, real, step)


def _filled_leaf(r: Recorder, real: torch.Tensor, data: Value) -> inputs.DrawnTensor:
    layout = tuple(real.shape), real.stride(), real.dtype, real.device
    leaf = _draw(r, real, tensors.empty_leaf, type(real), *layout)
    _add(r, METHOD, "copy_", _add(r, FUNCTION, tensors.data_of, leaf.node), data.node)
    _note_write(r, real)
    return leaf


def _add(r: Recorder, kind: str, target: Any, *operands: Any) -> Node:
    """A node whose result is like its first operand."""
    node = r.graph.add(r, kind, target, operands, {}, operands[0].variance)
    node.result = operands[0].result
    return node


def _note_write(r: Recorder, tensor: torch.Tensor) -> None:
    r.graph.writes.setdefault(storage := tensors.storage_id(tensor), len(r.graph.nodes) - 1)
    r.graph.unknown_storages.add(storage)


@special("requires_grad_")
def _require_grad(r: Recorder, method: Any, args: Arguments, kwargs: Keywords) -> Value:
    wanted = args[1] if len(args) > 1 else kwargs.get("requires_grad", TRUE)
    if not (inputs.inspect(r, args[0]).real.requires_grad and pure.literal(r, wanted) is True):
        _set_requires_grad(r, args[0], wanted)
    return args[0]


@sets(_ATTRIBUTES["requires_grad"])
def _set_requires_grad(r: Recorder, tensor: Value, wanted: Value) -> Value:
    tensor = inputs.inspect(r, tensor)
    if pure.literal(r, wanted) is tensor.real.requires_grad:
        if r.pin(metadata.autograd_field(r, tensor, "is_leaf")):
            return NONE
    elif type(wanted.real) is bool and type(tensor) is not Produced:
        return _freeze_or_thaw(r, tensor, wanted.real)
    if wanted.real is not True or type(tensor) is not Produced or tensor.may_be_operand:
        raise Stop(stops.TENSOR_METADATA, "setting requires_grad")
    if type(_checked(r, tensor).real) is not torch.Tensor or tensor.real.requires_grad:
        raise Stop(stops.TENSOR_METADATA, "setting requires_grad")
    if source := _outside_source(r, tensor):
        leaf = _draw(r, tensor.real.requires_grad_(), tensors.leaf_over, torch.Tensor, source.step)
    else:
        _check_unshared(tensor)
        leaf = _filled_leaf(r, tensor.real.requires_grad_(), tensor)
    tensor.node, tensor.known = leaf.node, False
    grad_fields.note_new_leaf(r, tensor, leaf)
    return NONE


def _freeze_or_thaw(r: Recorder, leaf: Value, wanted: bool) -> Value:
    """The graph goes on with an alias that has no history, and the leaf is changed afterwards."""
    if (
        (wanted and r.memo.get((_FROZEN, leaf)) is not leaf.node)
        or type(leaf.real) not in operations.PLAIN_TENSORS
        or tensors.is_view(leaf.real)
        or r.modes.mode_is_active()
        or torch.is_inference_mode_enabled()
        or not r.pin(metadata.autograd_field(r, leaf, "is_leaf"))
    ):
        raise Stop(stops.TENSOR_METADATA, "setting requires_grad")
    assert leaf.node is not None
    if wanted:
        leaf.node = leaf.node.args[0]
    else:
        leaf.node = r.memo[_FROZEN, leaf] = _add(r, METHOD, "detach", leaf.node)
    leaf.real.requires_grad, r.graph.rebinds_inputs = wanted, True
    r.effect(tensors.TensorBase.requires_grad_, leaf, boolean(wanted))
    return NONE


@special("detach_", also_functions=True)
def _detach_in_place(r: Recorder, function: Any, args: Arguments, kwargs: Keywords) -> Value:
    tensor = inputs.inspect(r, args[0]) if len(args) == 1 and not kwargs else None
    if type(tensor) is not Produced or tensor.may_be_operand or tensors.is_view(tensor.real):
        raise Stop(stops.AUTOGRAD, "detach_")
    if tensor.real.requires_grad:
        if tensor.real.is_leaf or not tensors.is_sole_owner(tensor.real):
            raise Stop(stops.AUTOGRAD, "detach_")
        tensor.real.detach_()
        tensor.node = _add(r, METHOD, "detach", tensor.node)
    return tensor


@sets(_ATTRIBUTES["data"])
def _set_data(r: Recorder, tensor: Value, data: Value) -> Value:
    """The graph goes on with a stand-in, and the tensor itself is changed afterwards."""
    if r.modes.mode_is_active() or any(
        r.type_of(each) not in operations.PLAIN_TENSORS for each in (tensor, data)
    ):
        raise Stop(stops.UNSUPPORTED, "setting .data of or to a subclass")
    tensor, data = inputs.inspect(r, tensor), inputs.inspect(r, data)
    if _is_data_of(tensor, data):  # as after `tensor.data += 1`
        return NONE
    for each in (tensor, data):
        sizes.settle_layout(r, each)
    real = tensor.real
    is_new = type(tensor) is Produced
    if (
        tensors.layout_of(real) != tensors.layout_of(data.real)
        or real.is_inference()
        or torch.is_inference_mode_enabled()
        or (is_new and real.requires_grad and (real.is_leaf or tensors.is_view(real)))
        or tensor.may_be_operand
    ):
        raise Stop(stops.TENSOR_METADATA, "setting .data")
    alias = operations.apply_function(r, tensors.data_of, [data], name="data")
    assert alias.node is not None
    _add(r, METHOD, "detach", tensor.node)  # an input that is used is checked for aliases
    _note_write(r, real)
    if real.requires_grad:
        tensor.node = _add(r, FUNCTION, tensors.with_data, tensor.node, alias.node)
    else:
        tensor.node = _add(r, FUNCTION, tensors.data_of, alias.node)
    real.data = data.real
    if isinstance(tensor, Produced):
        tensor.known = False
    else:
        r.graph.rebinds_inputs = True
        r.effect(tensors.set_data, tensor, alias)
    r.memo[operations.STAND_IN, tensors.storage_id(real)] = True
    return NONE


def _is_data_of(tensor: Value, data: Value) -> bool:
    """Whether the graph shows that the two have the same storage and layout on every call."""
    if data is tensor:
        return True
    node = data.node
    while node is not None and node.target in kinds.UPDATING:
        node = node.args[0]
    if node is None or node.target is not tensors.data_of or node.args[0] is not tensor.node:
        return False
    return bool(data.real.is_set_to(tensor.real))
