"""Tensors from outside: their guards, and which of their sizes may vary."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch

from magneto._record import stops
from magneto._record.stops import Stop
from magneto._record.tensors import domains, promises
from magneto._record.values import Constant, Input, Unranked, Value
from magneto._torch import marks, tensors, transforms
from magneto._trace import steps
from magneto._trace.graph import BY_INPUT_SIZES, FIXED, INPUT, Node
from magneto._trace.naming import is_module_member, path_of

if TYPE_CHECKING:
    from magneto._record.recorder import Recorder

# Subclasses with a `__torch_dispatch__` that a graph can take, each with what checks a use of one.
WRAPPERS: dict[type, Callable[[Recorder, Value], None]] = {}


class TensorInput:
    def __init__(self, r: Recorder, value: Input) -> None:
        real, self.step = value.real, value.step
        self.is_parameter = issubclass(type(real), torch.nn.Parameter)
        is_member = self.is_parameter or is_module_member(value.step)
        self.is_static = is_member or marks.has_static_address(real)
        self.requires_grad, self.is_leaf = real.requires_grad, real.is_leaf
        self.example = transforms.plain_alias(real)  # as it is now, whatever is done to it later
        self.entry_value = real.item() if _is_host_scalar(real) else None
        is_fixed = self.is_parameter or type(real) in WRAPPERS
        self.marks = {} if is_fixed else marks.marks_of(real)
        if self.marks:
            r.premises.marks[value.step] = self.marks
        varying = frozenset() if is_fixed else self._varying_dims(r, real)
        r.guard(steps.TENSOR_IS, value.step, tensors.TensorSpec.of(real, varying))
        if varying:
            r.graph.has_varying_sizes = True
            r.guard(steps.CALL, marks.is_within_marks, value.step)
        self.sizes: list[Value] = list(map(Constant, real.shape))
        for dim in varying:
            size = r.read(real.size(dim), steps.SIZE, value.step, dim, required=False)
            size.typed = size.varies = True
            self.sizes[dim] = size
        for dim, mark in self.marks.items():
            if mark.kind == marks.DYNAMIC:
                promises.check_range(r, value, dim, mark)
                r.graph.dynamic.sizes.add(self.sizes[dim])
                r.on_pin = r.graph.dynamic.notice_pin
        self.node = Node(INPUT, value.step, variance=BY_INPUT_SIZES if varying else FIXED)
        self.node.result = metadata_of(real)

    def _varying_dims(self, r: Recorder, real: torch.Tensor) -> frozenset[int]:
        hints = r.hints
        dims = set(hints.varying_dims.get(path_of(self.step), ()) if hints.varying_dims else ())
        if hints.dynamic and not self.is_static:
            dims |= {dim for dim, size in enumerate(real.shape) if size > 1}
        dims = (dims | self.marks.keys()) & set(range(real.ndim))
        dims -= {dim for dim, mark in self.marks.items() if mark.kind == marks.STATIC}
        if self.marks:  # later recordings may get unmarked tensors
            hints.varying_dims[path_of(self.step)] = frozenset(dims)
        return frozenset(dims)


def _is_host_scalar(tensor: torch.Tensor) -> bool:
    is_plain = type(tensor) is torch.Tensor and not (tensor.ndim or tensor.requires_grad)
    return is_plain and tensor.is_cpu and tensor.dtype in (torch.float32, torch.float64)


class DrawnTensor(Value):
    """A tensor that a replay makes before the graph, and passes to it."""

    step: steps.Step
    node: Node

    def __init__(self, r: Recorder, real: torch.Tensor, step: steps.Step) -> None:
        self.real, self.requires_grad, self.step = real.detach(), real.requires_grad, step
        self.node = Node(INPUT, step)
        self.node.result = metadata_of(real)
        r.draws.append(step)
        r.graph.sources[self.node] = self


def metadata_of(tensor: torch.Tensor) -> tuple[Any, ...]:
    return tensor.shape, tensor.dtype, tensor.device


def admit_subclass(r: Recorder, cls: type) -> None:
    r.modes.has_overrides = True
    override = r.lookup(cls, "__torch_dispatch__")
    if override is None or not r.is_object(override, tensors.NO_DISPATCH_OVERRIDE):
        raise Stop(stops.UNSUPPORTED, f"a {cls.__name__}, which has a __torch_dispatch__,")


def inspect(r: Recorder, tensor: Value) -> Value:
    """Guards the tensor's metadata, and gives the value that stands for it in the graph."""
    if r.graph.communicates and (admit := WRAPPERS.get(type(tensor.real))) and tensor.node:
        admit(r, tensor)
    if tensor.node is not None:
        return tensor
    if type(tensor) is Unranked:
        if not domains.assume_not_one(r, tensor.count):
            raise Stop(stops.VALUE_DEPENDENT, "squeeze")
        tensor.become_column()
        return tensor
    tensor = r.own(tensor)
    if admit := WRAPPERS.get(cls := type(tensor.real)):
        admit(r, tensor)
    if tensor.node is None:
        if cls is not torch.Tensor and cls is not torch.nn.Parameter and not admit:
            if issubclass(cls, torch.nn.parameter.UninitializedTensorMixin):  # type: ignore[attr-defined]
                raise Stop(stops.UNSUPPORTED, "a lazy module's tensor, which has no sizes yet,")
            admit_subclass(r, cls)
        if type(tensor) is not Input or not tensors.is_ordinary(tensor.real):
            raise Stop(stops.UNSUPPORTED, "a sparse, nested or quantized tensor")
        if transforms.is_wrapped(tensor.real):
            raise Stop(stops.UNSUPPORTED, "a tensor from inside an earlier torch.func transform")
        tensor.content = source = TensorInput(r, tensor)
        tensor.node = source.node
        r.graph.sources[source.node] = source
        r.graph.outside_tensors.append(tensor)
    return tensor
