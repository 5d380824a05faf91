"""Reading a tensor's metadata and values, and the few attributes that can be set."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

import torch

from magneto._record import fields, pure, sequences, stops
from magneto._record.recorder import Recorder
from magneto._record.registry import HandlerT, gets, handles
from magneto._record.stops import Stop
from magneto._record.tensors import (
    assumptions,
    counters,
    grad_fields,
    inputs,
    layouts,
    operations,
    overrides,
    scalars,
    sizes,
)
from magneto._record.tensors.operands import is_known
from magneto._record.tensors.operations import special
from magneto._record.values import (
    NONE,
    Arguments,
    Constant,
    Input,
    Keywords,
    Result,
    Value,
    named_reals,
    reals,
)
from magneto._torch import optimizers, tensors
from magneto._trace import steps
from magneto._trace.graph import FIXED

_ATTRIBUTES = vars(tensors.TensorBase)


def answer(r: Recorder, function: Any, args: Arguments, kwargs: Keywords) -> Value:
    for operand in (*args, *kwargs.values()):
        is_tensor = isinstance(operand.real, torch.Tensor)
        inputs.inspect(r, operand) if is_tensor else pure.literal(r, operand)
    try:
        return Constant(function(*reals(args), **named_reals(kwargs)))
    except (TypeError, IndexError) as error:
        raise r.raises(error) from None


special(
    """dim ndimension is_floating_point is_complex is_signed element_size get_device is_conj is_neg
    result_type has_names""",
    also_functions=True,
)(answer)


@handles(tensors.can_share_data)
def _can_share_data(r: Recorder, /, *args: Value) -> Value:
    return answer(r, tensors.can_share_data, list(args), {})


def _refuse_tensor_as_dim(method: Any, args: Arguments, kwargs: Keywords) -> None:
    """`answer` guards a tensor's metadata, and here its value would count."""
    for dim in (*args[1:], *kwargs.values()):
        if isinstance(dim.real, torch.Tensor):
            raise Stop(stops.TENSOR_VALUE, f"the dimension for {method.__name__}()")


@special("stride is_contiguous")
def _layout(r: Recorder, method: Any, args: Arguments, kwargs: Keywords) -> Value:
    _refuse_tensor_as_dim(method, args, kwargs)
    tensor = inputs.inspect(r, args[0])
    if type(tensor) is not Input or tensor.content.node.variance == FIXED:
        if type(tensor) is not Input and tensor.node and tensor.node.variance != FIXED:
            if proved := _proved_layout(r, method, [tensor, *args[1:]], kwargs):
                return proved
            sizes.settle_layout(r, tensor)
        return answer(r, method, args, kwargs)
    real = answer(r, method, args, kwargs).real
    found = r.read(real, steps.CALL, method, *map(r.entry_operand, (*args, *kwargs.values())))
    found.step.keywords = tuple(kwargs)
    return found


def _proved_layout(r: Recorder, method: Any, args: Arguments, kwargs: Keywords) -> Value | None:
    given = [*args[1:], *kwargs.values()]
    if method.__name__ == "is_contiguous":
        in_any_format = any(each.real is not torch.contiguous_format for each in given)
        is_settled = layouts.settle_contiguity(r, args[0], in_any_format)
        return answer(r, method, args, kwargs) if is_settled else None
    if (strides := layouts.strides(r, args[0])) is None:
        return None
    is_whole = type(answer(r, method, args, kwargs).real) is tuple
    return sequences.new_tuple(strides) if is_whole else strides[given[0].real]


@special("size")
def _size(r: Recorder, method: Any, args: Arguments, kwargs: Keywords) -> Value:
    _refuse_tensor_as_dim(method, args, kwargs)
    every = sizes.of(r, args[0])
    dim = args[1] if len(args) > 1 else kwargs.get("dim", NONE)
    answer(r, method, args, kwargs)  # raises for a bad dimension
    return sizes.as_size(every) if r.is_object(dim, None) else every[dim.real]


@special("numel nelement", also_functions=True)
def _count(r: Recorder, function: Any, args: Arguments, kwargs: Keywords) -> Value | None:
    if len(args) != 1 or not isinstance(args[0].real, torch.Tensor):
        return None
    return sizes.product(r, sizes.of(r, args[0]))


@handles(torch.Tensor.__len__)
def _length(r: Recorder, tensor: Value, /) -> Result:
    if redirected := overrides.intercept(r, torch.Tensor.__len__, [tensor], {}):
        return redirected
    every = sizes.of(r, tensor)
    return every[0] if every else r.fail(len, tensor)


@special("item")
def _item(r: Recorder, method: Any, args: Arguments, kwargs: Keywords) -> Value | None:
    if len(args) > 1 or kwargs:
        return None
    is_for_optimizer = optimizers.is_own_code(r.frames[-1].routine.code)
    return (is_for_optimizer and counters.number_in(r, args[0])) or scalars.item(r, args[0])


@special("tolist")
def _to_list(r: Recorder, method: Any, args: Arguments, kwargs: Keywords) -> Value | None:
    return None if len(args) > 1 or kwargs else scalars.to_list(r, args[0])


@special("__bool__ is_nonzero __int__ __index__ __float__")
def _convert(r: Recorder, method: Any, args: Arguments, kwargs: Keywords) -> Value:
    tensor, name = inputs.inspect(r, args[0]), method.__name__
    if is_known(r, tensor) and tensor.real.numel() == 1 and not tensor.real.is_complex():
        return answer(r, method, args, kwargs)
    if name in ("__bool__", "is_nonzero") and (assumed := assumptions.truth(r, tensor)):
        return assumed
    dtype = tensor.real.dtype
    if name in ("__float__", "__int__") or (name == "__index__" and not dtype.is_floating_point):
        number = scalars.item(r, tensor)
        kind = float if name == "__float__" else int
        return number if type(number.real) is kind else r.compute(kind, number)
    raise Stop(stops.TENSOR_VALUE, "the truth of a tensor")


@special("type")
def _type(r: Recorder, method: Any, args: Arguments, kwargs: Keywords) -> Value | None:
    return answer(r, method, args, kwargs) if len(args) == 1 and not kwargs else None


def _getter(names: str) -> Callable[[HandlerT], HandlerT]:
    def register(handler: HandlerT) -> HandlerT:
        for name in names.split():
            if name in _ATTRIBUTES:
                gets(_ATTRIBUTES[name])(_overridable(name, handler))
        return handler

    return register


def _overridable(name: str, handler: Any) -> Any:
    getter = _ATTRIBUTES[name].__get__

    def get(r: Recorder, tensor: Value) -> Result:
        return overrides.intercept(r, getter, [tensor], {}) or handler(r, tensor, name)  # type: ignore[no-any-return]

    return get


@_getter(
    """dtype device ndim requires_grad layout is_cuda is_cpu is_meta is_mps is_xpu is_xla is_mtia
    is_sparse is_sparse_csr is_nested is_quantized is_mkldnn itemsize"""
)
def _constant(r: Recorder, tensor: Value, name: str) -> Value:
    return Constant(_ATTRIBUTES[name].__get__(inputs.inspect(r, tensor).real))


@_getter("shape")
def _shape(r: Recorder, tensor: Value, name: str) -> Value:
    return sizes.as_size(sizes.of(r, tensor))


@_getter("nbytes")
def _bytes(r: Recorder, tensor: Value, name: str) -> Value:
    count = sizes.product(r, sizes.of(r, tensor))
    return r.compute(operator.mul, count, Constant(tensor.real.itemsize))


@_getter("T mT H mH real imag")
def _view(r: Recorder, tensor: Value, name: str) -> Value:
    return operations.apply_function(r, getattr, [tensor, Constant(name)], name=name)


@_getter("data")
def _data(r: Recorder, tensor: Value, name: str) -> Value:
    return operations.apply_function(r, tensors.data_of, [tensor], name=name)


@_getter("grad is_leaf grad_fn")
def autograd_field(r: Recorder, tensor: Value, name: str) -> Value:
    tensor = inputs.inspect(r, tensor)
    real = tensor.real
    if name == "grad" and (type(tensor) is Input or real.is_leaf):
        return grad_fields.read(r, tensor)
    if type(tensor) is Input:
        gained_history = real.grad_fn is not None and tensors.storage_id(real) in r.graph.writes
        if not gained_history:
            return fields.read(r, tensor, tensors.TensorBase, name) or NONE
    if name == "is_leaf" or real.is_leaf:
        return Constant(_ATTRIBUTES[name].__get__(real))
    raise Stop(stops.AUTOGRAD, f"reading .{name}")
