"""Making tensors: from Python data, by the legacy constructors, and as subclasses."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch

from magneto._record import pure, sequences, stops
from magneto._record.polyfills import tensors as polyfills
from magneto._record.recorder import Recorder
from magneto._record.registry import calls_instances_of, handles, methods
from magneto._record.stops import Stop, name_of
from magneto._record.tensors import inputs, leaves, operations, sizes
from magneto._record.tensors.operands import NotAnOperand
from magneto._record.tensors.operations import special
from magneto._record.values import (
    FALSE,
    Arguments,
    Constant,
    Keywords,
    Produced,
    Result,
    Value,
    boolean,
    named_reals,
    reals,
)
from magneto._torch import tensors
from magneto._trace.graph import FIXED


@calls_instances_of(tensors.LegacyTensorType)
def _legacy_type(r: Recorder, callee: Value, args: Arguments, kwargs: Keywords) -> Result:
    cls = r.pin(callee)
    if cls.layout is not torch.strided:
        raise Stop(stops.UNSUPPORTED, "a sparse tensor")
    return _legacy(r, cls.dtype, torch.device("cuda" if cls.is_cuda else "cpu"), args, kwargs)


@handles(torch.Tensor)
def _tensor_class(r: Recorder, /, *args: Value, **kwargs: Value) -> Result:
    if r.ask(tensors.default_device_type) != "cpu" or r.modes.mode_is_active():
        raise Stop(stops.UNSUPPORTED, "torch.Tensor() with a default device")
    return _legacy(r, torch.get_default_dtype(), torch.device("cpu"), list(args), kwargs)


@special("new")
def _new(r: Recorder, method: Any, args: Arguments, kwargs: Keywords) -> Result:
    real = inputs.inspect(r, args[0]).real
    return _legacy(r, real.dtype, real.device, args[1:], kwargs)


@special("resize_")
def _resize(r: Recorder, method: Any, args: Arguments, kwargs: Keywords) -> Result | None:
    if kwargs or len(args) < 2 or type(args[0]) is not Produced or args[0].real.numel():
        return None
    wanted = args[1].real if isinstance(args[1].real, (tuple, list)) else reals(args[1:])
    if not all(type(size) is int and size >= 0 for size in wanted):
        return None  # the operation itself has the error
    return r.run(polyfills.grow_from_nothing, args[0], sequences.new_tuple(args[1:]))


@special("resize_as_")
def _resize_as(r: Recorder, method: Any, args: Arguments, kwargs: Keywords) -> Value | None:
    """An empty tensor becomes a new one in the graph, since compilers fail at the real thing."""
    if kwargs or len(args) != 2 or r.type_of(args[1]) not in operations.PLAIN_TENSORS:
        return None
    tensor, real = args[0], args[0].real
    if type(tensor) is not Produced or tensor.node.variance != FIXED or tensor.may_be_operand:
        return None
    if real.shape != (0,) or real.requires_grad or not tensors.is_sole_owner(real):
        return None
    if real.untyped_storage().nbytes() or real.is_inference() != torch.is_inference_mode_enabled():
        return None
    grown = operations.apply_method(r, "new_empty", tensor, sizes.as_size(sizes.of(r, args[1])))
    assert grown.node is not None
    real.resize_(grown.real.shape)
    tensor.node, tensor.known = grown.node, False
    return tensor


def _legacy(r: Recorder, dtype: Any, device: Any, args: Arguments, kwargs: Keywords) -> Result:
    if len(args) == 1 and issubclass(r.type_of(args[0]), torch.Tensor):
        real = inputs.inspect(r, args[0]).real
        usual = (real.dtype, real.device.type) == (dtype, device.type)
    elif len(args) == 1 and type(args[0].real) is not int:
        usual = isinstance(args[0].real, (list, tuple, range)) or hasattr(
            type(args[0].real), "__array__"
        )
        usual = (usual and not pure.is_scalar(args[0].real)) or type(args[0].real) is range
    else:
        usual = all(r.type_of(arg) is int for arg in args)
    if kwargs or not usual:
        raise Stop(stops.UNSUPPORTED, "this form of a legacy tensor constructor")
    return r.run(
        polyfills.legacy_tensor, Constant(dtype), Constant(device), sequences.new_tuple(args)
    )


@handles(*methods("__instancecheck__", tensors.LegacyTensorType))
def _is_of_legacy_type(r: Recorder, cls: Value, obj: Value, /) -> Value:
    if issubclass(r.type_of(obj), torch.Tensor):
        inputs.inspect(r, obj)
    return boolean(isinstance(obj.real, r.pin(cls)))


@handles(torch.autograd.Variable)
def _variable(
    r: Recorder, data: Value, requires_grad: Value = FALSE, volatile: Value = FALSE
) -> Result:
    if r.type_of(data) not in operations.PLAIN_TENSORS:
        raise Stop(stops.UNSUPPORTED, "this form of Variable")
    pure.literal(r, volatile)
    if pure.literal(r, requires_grad):
        return leaves.new_leaf(r, torch.Tensor, data)
    return r.call(Constant(tensors.TensorBase.detach), [data], {})


@special("tensor as_tensor asarray new_tensor", also_functions=True)
def _from_data(r: Recorder, function: Any, args: Arguments, kwargs: Keywords) -> Result | None:
    """A compiler can embed only constant data."""
    position = int(function.__name__ == "new_tensor")
    if len(args) != position + 1 or isinstance((data := args[position]).real, torch.Tensor):
        return None
    if not kwargs.keys() <= {"dtype", "device"}:
        return None
    items = list(_innermost(r, data))
    if not any(isinstance(item.real, torch.Tensor) or r.is_varying(item) for item in items):
        return None
    for item in items:
        if not isinstance(item.real, torch.Tensor) and not pure.is_scalar(item.real):
            raise NotAnOperand(item, name_of(function))
    for value in kwargs.values():
        pure.literal(r, value)
    if position:
        inputs.inspect(r, args[0])
    try:
        model = function(*reals(args), **named_reals(kwargs))
    except (TypeError, ValueError, RuntimeError):
        raise Stop(stops.RAISES, name_of(function)) from None
    if model.numel() == 0:
        return None
    return r.run(polyfills.stack_of, data, Constant(model.dtype), Constant(model.device))


def _innermost(r: Recorder, data: Value) -> Iterator[Value]:
    """Guards the type of every item, since together they decide the dtype."""
    kind = r.type_of(data)
    if issubclass(kind, (list, tuple)):
        for item in sequences.values(r, data):
            yield from _innermost(r, item)
    else:
        yield inputs.inspect(r, data) if issubclass(kind, torch.Tensor) else data


@handles(tensors.TensorBase.as_subclass)
def _as_subclass(r: Recorder, tensor: Value, cls: Value, /) -> Value:
    """The graph holds plain tensors. A replay gives the class to those that come out of it."""
    r.type_of(cls)
    if not isinstance(cls.real, type) or not issubclass(cls.real, torch.Tensor):
        raise Stop(stops.RAISES, "as_subclass")
    inputs.admit_subclass(r, cls.real)
    alias = torch.ops.aten.alias.default
    plain = operations.apply_function(r, alias, [tensor], name="alias")
    assert plain.node is not None
    return Produced(tensor.real.as_subclass(cls.real), plain.node)


@handles(tensors.make_subclass)
def _make_subclass(r: Recorder, cls: Value, data: Value, require_grad: Value = FALSE, /) -> Value:
    if pure.literal(r, require_grad):
        if r.pin(cls) not in operations.PLAIN_TENSORS:
            raise Stop(stops.AUTOGRAD, f"making a {cls.real.__name__} that requires grad")
        return leaves.new_leaf(r, cls.real, data)
    detached = operations.apply_method(r, "detach", data)
    return _as_subclass(r, detached, cls)
