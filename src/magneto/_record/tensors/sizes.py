"""The sizes of tensors, as values: constants, formulas over the inputs' sizes, or late."""

from __future__ import annotations

import operator
from typing import TYPE_CHECKING

import torch

from magneto._record import pure, sequences, stops
from magneto._record.stops import Stop
from magneto._record.tensors import domains, inputs
from magneto._record.values import Constant, Input, Late, Produced, Value
from magneto._torch import tensors
from magneto._trace.graph import BY_VALUES, FIXED, METHOD

if TYPE_CHECKING:
    from magneto._record.recorder import Recorder


def of(r: Recorder, tensor: Value) -> list[Value]:
    tensor = inputs.inspect(r, tensor)
    if type(tensor) is Input:
        return tensor.content.sizes  # type: ignore[no-any-return]
    node = tensor.node
    assert node is not None
    if node.variance == FIXED:
        return list(map(Constant, tensor.real.shape))
    return [
        size
        or Late(tensor.real.size(dim), tensors.TensorBase.size, _as_it_is(tensor), Constant(dim))
        for dim, size in enumerate(r.graph.infer_sizes(r, node))
    ]


def _as_it_is(tensor: Value) -> Value:
    """The tensor's present node, which a later operation in place would replace."""
    assert isinstance(tensor, Produced)
    tensor.measured += (twin := Produced(tensor.real, tensor.node),)
    return twin


def before_reshaping(r: Recorder, tensor: Produced) -> None:
    """The sizes that a replay takes after the graph will come from an alias, which keeps them."""
    if tensor.measured:
        alias = r.graph.add(r, METHOD, "detach", (tensor.node,), {}, tensor.node.variance)
        alias.result = tensor.node.result
        for twin in tensor.measured:
            r.graph.rebind(twin, alias)
        tensor.measured = ()


def settle_layout(r: Recorder, tensor: Value) -> None:
    """Makes the tensor's strides follow from the guards."""
    node = inputs.inspect(r, tensor).node
    assert node is not None
    if node.variance == BY_VALUES:
        raise Stop(stops.TENSOR_VALUE, "the strides of a tensor whose sizes depend on values")
    if node.variance != FIXED:
        r.graph.specialise(r)


def guard_result_structure(
    r: Recorder, name: str, args: list[Value], kwargs: dict[str, Value]
) -> None:
    """Guards what decides the rank of a squeeze, or into how many parts a tensor is cut."""
    if not args:
        raise Stop(stops.UNSUPPORTED, f"{name} with its tensor as a keyword")
    tensor, *rest = args
    squeezing, unbinding = name.startswith("squeeze"), name.startswith("unbind")
    amount = None
    if not squeezing and not unbinding:
        named = (value for key, value in kwargs.items() if key not in ("dim", "axis"))
        amount = rest.pop(0) if rest else next(named, None)
        if amount is None or isinstance(amount.real, (list, tuple)):
            return
        if type(amount.real) is not int:
            raise Stop(stops.VALUE_DEPENDENT, name)
        if "chunk" in name or not name.startswith(("split", "unsafe_split")):
            r.pin(amount)
    if not hasattr(tensor.real, "ndim"):
        return
    chosen = [
        pure.literal(r, value) for value in (*rest, *map(kwargs.get, ("dim", "axis"))) if value
    ]
    node = inputs.inspect(r, tensor).node
    if node is not None and node.variance == FIXED and not (amount and r.is_varying(amount)):
        return
    dims = [dim for each in chosen for dim in (each if isinstance(each, (list, tuple)) else [each])]
    every = of(r, tensor)
    if not all(type(dim) is int and -len(every) <= dim < len(every) for dim in dims) or not every:
        return  # it is about to raise, or has no sizes
    if squeezing:
        for size in [every[dim] for dim in dims] if chosen else every:
            if not domains.assume_not_one(r, size):
                r.presume(r.compute(operator.eq, size, Constant(1)))
        return
    size = every[dims[0] if dims else 0]
    if unbinding:
        r.pin(size)
    elif amount and amount.real > 0 and ("chunk" in name or name.startswith(("split", "unsafe"))):
        if not r.pin(r.compute(operator.gt, size, Constant(0))):
            return
        each = _divide_up(r, size, amount) if "chunk" in name else amount
        r.pin(_divide_up(r, size, each))


def product(r: Recorder, sizes: list[Value]) -> Value:
    count = sizes[0] if sizes else Constant(1)
    for size in sizes[1:]:
        count = r.compute(operator.mul, count, size)
    return count


def _divide_up(r: Recorder, total: Value, part: Value) -> Value:
    return r.compute(
        operator.neg, r.compute(operator.floordiv, r.compute(operator.neg, total), part)
    )


def as_size(values: list[Value]) -> Value:
    items = sequences.new_tuple(values)
    real = torch.Size(items.real)
    return (
        Constant(real) if type(items) is Constant else sequences.new_record(real, torch.Size, items)
    )
