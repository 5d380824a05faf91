"""The `.grad` of leaves."""

from __future__ import annotations

import operator
from typing import TYPE_CHECKING

import torch

from magneto._record import fields, stops
from magneto._record.registry import sets
from magneto._record.stops import Stop
from magneto._record.tensors import overrides, sizes
from magneto._record.values import NONE, Constant, Input, Value
from magneto._torch import tensors
from magneto._trace import effects

if TYPE_CHECKING:
    from magneto._record.recorder import Recorder

_OWNER, _NAME = Constant(tensors.TensorBase), Constant("grad")
_DRAWN = object()
_AT_ENTRY = object()  # with a leaf, the key in the memo for the gradient that it came with


def note_new_leaf(r: Recorder, leaf: Value, drawn: Value) -> None:
    """`drawn` is the tensor that a replay makes for it."""
    r.graph.new_leaves[id(leaf.real)] = leaf
    r.memo[_DRAWN, leaf] = drawn


def read(r: Recorder, leaf: Value) -> Value:
    if type(leaf) is Input:
        return fields.read(r, leaf, tensors.TensorBase, "grad") or NONE
    return (leaf.fields or {}).get("grad", NONE)  # type: ignore[no-any-return]


@sets(vars(tensors.TensorBase)["grad"])
def _write(r: Recorder, tensor: Value, grad: Value) -> Value:
    drawn = r.memo.get((_DRAWN, tensor))
    if not (type(tensor) is Input or drawn) or overrides.intercept(r, setattr, [tensor], {}):
        raise Stop(stops.AUTOGRAD, "setting .grad")
    if not r.is_object(grad, None):
        if not isinstance(grad.real, torch.Tensor) or grad.real.shape != tensor.real.shape:
            raise Stop(stops.RAISES, "setting .grad")
        for pair in zip(sizes.of(r, tensor), sizes.of(r, grad), strict=True):
            r.pin(r.compute(operator.eq, *pair))
        if (grad.real.dtype, grad.real.device) != (tensor.real.dtype, tensor.real.device):
            raise Stop(stops.AUTOGRAD, "setting .grad")
    if drawn:
        tensor.real.grad, tensor.fields = grad.real, {"grad": grad}
        r.effect(effects.write_field, _OWNER, _NAME, drawn, grad)
    else:
        tensor = r.own(tensor)
        r.memo.setdefault((_AT_ENTRY, tensor), (tensor.fields or {}).get("grad"))
        fields.write(r, tensor, tensors.TensorBase, "grad", grad)
    r.graph.last_changes[_drop_overwritten] = None
    return NONE


def _drop_overwritten(r: Recorder) -> None:
    """A gradient that `zero_grad` has dropped need not leave the graph."""
    kept, written = [], set()
    for effect in reversed(r.effects):
        if effect.action is effects.write_field and effect.args[1].real == "grad":
            owner, _, leaf, grad = effect.args
            if owner.real is tensors.TensorBase:
                is_last, before = leaf not in written, r.memo.get((_AT_ENTRY, leaf))
                written.add(leaf)
                if not is_last or (before and before.fixed and grad.real is before.real is None):
                    continue
        kept.append(effect)
    r.effects[:] = reversed(kept)
