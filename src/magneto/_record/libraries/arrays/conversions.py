"""From arrays to tensors and back."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from magneto._bytecode.instructions import NULL
from magneto._record import pure, sequences, stops
from magneto._record.libraries.arrays import host
from magneto._record.libraries.arrays.host import Traits
from magneto._record.libraries.arrays.values import GraphArray, Phase, tensor_under
from magneto._record.recorder import Recorder
from magneto._record.stops import Abandon, Stop
from magneto._record.tensors import inputs, operations
from magneto._record.values import Arguments, Constant, Input, Keywords, Value
from magneto._torch import tensors, transforms
from magneto._trace import arrays as replay
from magneto._trace import steps
from magneto._trace.graph import FUNCTION, METHOD


def add_node(r: Recorder, target: Any, /, *args: Value, **kwargs: Value) -> Value:
    """A pure function, or a method by its name, as one part of what the program has called."""
    is_method = type(target) is str
    function = getattr(tensors.TensorBase, target) if is_method else target
    kind, name = (METHOD, target) if is_method else (FUNCTION, target.__name__)
    with as_a_part():
        return operations.record(r, kind, target, function, name, list(args), kwargs)


@contextlib.contextmanager
def as_a_part() -> Iterator[None]:
    """What a part gives or raises must not be taken for the outcome of the program's call."""
    try:
        yield
    except (Stop, Abandon) as ending:
        ending.result = NULL
        if isinstance(ending, Abandon):
            ending.thrown = NULL
        raise


def to_tensor(r: Recorder, function: Any, args: Arguments, kwargs: Keywords) -> Value:
    """A call of one of torch's constructors, whose first argument holds NumPy's data."""
    name = function.__name__
    if "requires_grad" in kwargs and pure.literal(r, kwargs["requires_grad"]):
        raise Stop(stops.AUTOGRAD, f"{name}(requires_grad=True)")
    if r.modes.entry.inference and not torch.is_inference_mode_enabled():
        raise Stop(stops.UNSUPPORTED, f"{name}, on leaving inference mode,")
    if tensor := tensor_under(args[0]):
        return _from_graph(r, function, tensor, args, kwargs)
    call = host.Call(r, function, Traits(name, elementwise=True), args, kwargs)
    real = call.run()
    if real.requires_grad or real.is_meta or transforms.is_wrapped(real):
        raise Stop(stops.UNSUPPORTED, f"this form of {name}")
    shared = [a for a in call.arrays if real.is_cpu and not replay.are_apart(a.real, real)]
    if shared and (source := shared[0].memory.sharing.tensors.get(shared[0])):
        return add_node(r, "detach", source)
    step = call.log(real)
    if call.phase is Phase.DRAWS:
        given: Value = inputs.DrawnTensor(r, real, steps.Step(steps.TRUE, (step,)))
    else:
        given = inputs.inspect(r, Input(real, step))
    if shared:
        shared[0].memory.sharing.tensors[shared[0]] = given
        shared[0].memory.sharing.places.append((r.frames[-1].routine, r.frames[-1].pc))
    # The program gets an alias, whose sizes it is free to change in place.
    return add_node(r, "detach", given)


def _from_graph(
    r: Recorder, function: Any, tensor: Value, args: Arguments, kwargs: Keywords
) -> Value:
    rest = [pure.literal(r, arg) for arg in args[1:]]
    named = {name: pure.literal(r, value) for name, value in kwargs.items()}
    try:
        model = function(args[0].real, *rest, **named)
    except Exception:
        raise Stop(stops.RAISES, function.__name__) from None
    if model.shape != tensor.real.shape or model.requires_grad:
        raise Stop(stops.UNSUPPORTED, f"this form of {function.__name__}")
    if model.is_cpu and model.data_ptr() == tensor.real.data_ptr():
        return add_node(r, "detach", tensor)
    target = Constant(model.device), Constant(model.dtype)
    return add_node(r, "to", tensor, *target, copy=Constant(True))


def to_array(r: Recorder, tensor: Value, force: bool = False) -> GraphArray:
    if r.type_of(tensor) not in operations.PLAIN_TENSORS or r.modes.mode_is_active():
        raise Stop(stops.TENSOR_VALUE, "an array of a tensor with overrides")
    real = inputs.inspect(r, tensor).real
    try:
        real.numpy(force=force)
    except (TypeError, RuntimeError):
        raise Stop(stops.RAISES, "Tensor.numpy") from None
    if real.is_conj() or real.is_neg():
        raise Stop(stops.TENSOR_VALUE, "an array of a conjugated tensor")
    alias = add_node(r, "detach", tensor)
    return GraphArray(alias if real.is_cpu else add_node(r, "cpu", alias))


def index_with_tensors(r: Recorder, index: Value) -> Value:
    """A tensor's index, with tensors for the arrays in it."""
    real = index.real
    if type(real) is tuple:
        return sequences.new_tuple(index_with_tensors(r, v) for v in sequences.values(r, index))
    if type(real) is np.ndarray and real.ndim and real.dtype in (np.int64, np.int32, np.bool_):
        return to_tensor(r, torch.tensor, [index], {})
    return index
