"""Python values that come out of tensors. A replay takes them after the graph has run."""

from __future__ import annotations

import operator
from typing import TYPE_CHECKING

import torch

from magneto._record import limits, pure, sequences, stops
from magneto._record.stops import Stop
from magneto._record.tensors import inputs, operations, sizes
from magneto._record.tensors.operands import is_known
from magneto._record.values import Constant, Input, Late, Made, Value
from magneto._torch import tensors
from magneto._trace import steps

if TYPE_CHECKING:
    from magneto._record.recorder import Recorder


def is_plain_tensor(r: Recorder, value: Value) -> bool:
    return r.type_of(value) in operations.PLAIN_TENSORS


def _snapshot(r: Recorder, tensor: Value) -> Value:
    """The tensor's values of this moment, safe from later writes."""
    if tensor.real.is_meta:
        raise Stop(stops.RAISES, "reading a meta tensor")
    if tensor.real.requires_grad:
        tensor = operations.apply_method(r, "detach", tensor)
    return operations.apply_method(r, "clone", tensor)


def item(r: Recorder, tensor: Value) -> Value:
    tensor = inputs.inspect(r, tensor)
    if not all(r.pin(size) == 1 for size in sizes.of(r, tensor)) or tensor.real.is_complex():
        raise Stop(stops.TENSOR_VALUE, "item()")
    if is_known(r, tensor) and not tensor.real.is_meta:
        return Constant(tensor.real.item())
    copy = _snapshot(r, tensor)
    return Late(copy.real.item(), tensors.TensorBase.item, copy)


def to_list(r: Recorder, tensor: Value) -> Value:
    tensor = inputs.inspect(r, tensor)
    if is_known(r, tensor) and tensor.real.numel() <= limits.CONTAINER_LENGTH:
        return pure.fresh(r, tensor.real.tolist(), list)
    if tensor.real.ndim == 0:
        return item(r, tensor)
    shape = sizes.of(r, tensor)
    if tensor.real.is_complex():
        raise Stop(stops.TO_LIST, "complex numbers")
    if tensor.real.numel() > limits.LISTED_ELEMENTS:
        raise Stop(stops.TO_LIST, f"over {limits.LISTED_ELEMENTS} elements")
    for size in shape if r.hints.fullgraph else ():
        r.pin(size)
    if not all(size.fixed for size in shape):
        raise Stop(stops.TO_LIST, "a tensor whose sizes vary")
    copy = _snapshot(r, tensor)
    return _nested(Late(copy.real.tolist(), tensors.TensorBase.tolist, copy))


def _nested(value: Late) -> Value:
    if type(value.real) is not list:
        return value
    parts = (Late(part, operator.getitem, value, Constant(i)) for i, part in enumerate(value.real))
    return sequences.new_list(map(_nested, parts))


def for_printing(r: Recorder, tensor: Value) -> Value:
    tensor = inputs.inspect(r, tensor)
    real, copy = tensor.real, _snapshot(r, tensor)
    if type(real) is torch.nn.Parameter:
        return Made(real, torch.nn.Parameter, copy, Constant(real.requires_grad))
    if not real.requires_grad:
        return copy
    name: Value = Constant(tensors.history_name(real))
    if type(tensor) is Input and tensor.node is tensor.content.node:
        name = r.read(name.real, steps.CALL, tensors.history_name, tensor.step)
    return Made(real, tensors.with_history_named, copy, name)
