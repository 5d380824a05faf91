"""Tensors from outside: their guards, and which of their sizes may vary."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import torch

from magneto._record import stops
from magneto._record.stops import Stop
from magneto._record.values import Constant, Input, Value
from magneto._torch import tensors
from magneto._trace import steps
from magneto._trace.graph import BY_INPUT_SIZES, FIXED, INPUT, Node
from magneto._trace.naming import is_module_member, path_of

if TYPE_CHECKING:
    from magneto._record.recorder import Recorder


class TensorInput:
    def __init__(self, r: Recorder, value: Input) -> None:
        real, self.step = value.real, value.step
        self.is_parameter = isinstance(real, torch.nn.Parameter)
        self.is_static = self.is_parameter or is_module_member(value.step)
        self.requires_grad, self.is_leaf = real.requires_grad, real.is_leaf
        self.example = torch.Tensor.detach(real)  # as it is now, whatever is done to it later
        varying = frozenset() if self.is_parameter else self._varying_dims(r, real)
        r.guard(steps.TENSOR_IS, value.step, tensors.TensorSpec.of(real, varying))
        self.sizes: list[Value] = list(map(Constant, real.shape))
        for dim in varying:
            self.sizes[dim] = size = r.read(
                real.size(dim), steps.SIZE, value.step, dim, required=False
            )
            size.typed = size.varies = True
        self.node = Node(INPUT, value.step, variance=BY_INPUT_SIZES if varying else FIXED)
        self.node.result = metadata_of(real)

    def _varying_dims(self, r: Recorder, real: torch.Tensor) -> frozenset[int]:
        hints = r.hints
        if hints.dynamic and not self.is_static:
            return frozenset(dim for dim, size in enumerate(real.shape) if size > 1) | self._seen(
                r, real
            )
        return self._seen(r, real)

    def _seen(self, r: Recorder, real: torch.Tensor) -> frozenset[int]:
        if not r.hints.varying_dims:
            return frozenset()
        seen = r.hints.varying_dims.get(path_of(self.step), ())
        return frozenset(dim for dim in seen if dim < real.ndim)


def metadata_of(tensor: torch.Tensor) -> tuple[Any, ...]:
    return tensor.shape, tensor.dtype, tensor.device


def inspect(r: Recorder, tensor: Value) -> Value:
    """Guards the tensor's metadata, and gives the value that stands for it in the graph."""
    if tensor.node is not None:
        return tensor
    tensor = r.own(tensor)
    if tensor.node is None:
        cls = type(tensor.real)
        if cls is not torch.Tensor and cls is not torch.nn.Parameter:
            r.modes.has_overrides = True
            override = r.lookup(cls, "__torch_dispatch__")
            if override is None or not r.is_object(override, tensors.NO_DISPATCH_OVERRIDE):
                raise Stop(stops.UNSUPPORTED, f"a {cls.__name__}, which has a __torch_dispatch__,")
        if type(tensor) is not Input or not tensors.is_ordinary(tensor.real):
            raise Stop(stops.UNSUPPORTED, "a sparse, nested or quantized tensor")
        tensor.content = source = TensorInput(r, tensor)
        tensor.node = source.node
        r.graph.sources[source.node] = source
    return tensor
