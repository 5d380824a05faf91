"""Calls that run only while recording, and whose result the user vouches for on every replay."""

from __future__ import annotations

import weakref
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

import torch

from magneto._record import pure, sequences, settling, stops, tables
from magneto._record.stops import Stop, name_of
from magneto._record.tensors import inputs, operations
from magneto._record.values import Constant, Input, Made, Value
from magneto._torch import tensors, transforms
from magneto._trace import checks, steps
from magneto._trace.graph import FIXED

if TYPE_CHECKING:
    from magneto._record.recorder import Recorder

_DEEPEST = 8  # containers further down are kept as they are


def call(r: Recorder, callee: Value, args: list[Value], kwargs: dict[str, Value]) -> Value:
    name = name_of(callee.real)
    given = _guard_arguments(r, name, [callee, *args, *kwargs.values()])
    if r.graph.is_closed:
        raise Stop(stops.TIMED, name)
    # No variable holds the result, so that the tensors which only it held are gone by the end.
    skeleton = _taken_apart(_checked(name, settling.run_now(r, callee.real, args, kwargs)))
    r.premises.assumed_results = True
    return _rebuilt(r, skeleton, given)


def _guard_arguments(r: Recorder, name: str, pending: list[Value]) -> dict[int, Value]:
    """Data by value, and objects by identity. Gives the tensors, whose values go unguarded."""
    seen, given = set[Value](), {}
    while pending:
        if (value := pending.pop()) in seen:
            continue
        seen.add(value)
        kind = r.type_of(value)
        if issubclass(kind, torch.Tensor):
            if r.transaction and r.transaction.stand_ins:
                raise Stop(stops.NOT_CONSTANT, f"{name} is given a tensor that has no values here")
            given[id(value.real)] = tensor = inputs.inspect(r, value)
            if tensor.node is not None and tensor.node.variance != FIXED:
                r.graph.specialise(r)
        elif pure.is_plain(value.real):
            pure.literal(r, value)
        elif (parts := _parts(r, value)) is not None:
            pending += parts
        elif type(value) is Input and kind.__weakrefoffset__ and not value.fixed:
            r.guard(steps.IS, value.step, steps.Weak(value.real))
        elif type(value) is Input or value.fixed:
            r.pin(value)
        else:
            raise Stop(stops.NOT_CONSTANT, f"{name} is given a new {kind.__name__}")
    return given


def _parts(r: Recorder, value: Value) -> Iterable[Value] | None:
    kind = type(value.real)
    if kind is list or issubclass(kind, tuple):
        return sequences.values(r, value)  # type: ignore[no-any-return]
    if kind is dict:
        return tables.keys_and_values(r, value)
    if type(value) is Made and checks.slot_names(kind) == ():  # all its state is in `__dict__`
        return [tables.attributes(r, value)] if kind.__dictoffset__ else []
    return None


def _checked(name: str, result: Any) -> Any:
    for tensor in _tensors_in(result, _DEEPEST):
        if tensor.grad_fn is not None or transforms.is_wrapped(tensor):
            cause = f"{name} gives a tensor that gradients or a transform must pass through"
            raise Stop(stops.NOT_CONSTANT, cause, result)
    return result


def _tensors_in(result: Any, depth: int) -> list[torch.Tensor]:
    if issubclass(type(result), torch.Tensor):
        return [result]
    items = result.values() if type(result) is dict else result
    if depth and issubclass(type(result), (dict, list, tuple)):
        return [tensor for item in items for tensor in _tensors_in(item, depth - 1)]
    return []


class _Tensor:
    def __init__(self, tensor: torch.Tensor) -> None:
        self.original, self.data = weakref.ref(tensor), tensors.data_of(tensor)


def _taken_apart(result: Any, depth: int = _DEEPEST) -> Any:
    kind = type(result)
    if kind is torch.Tensor and tensors.is_ordinary(result) and not result.requires_grad:
        return _Tensor(result)
    if depth and kind in (list, tuple):
        return kind(_taken_apart(item, depth - 1) for item in result)
    if depth and kind is dict and all(map(pure.is_scalar, result)):
        return {key: _taken_apart(item, depth - 1) for key, item in result.items()}
    return _Object(result)


class _Object:
    def __init__(self, real: Any) -> None:
        self.real = real


def _rebuilt(r: Recorder, part: Any, given: dict[int, Value]) -> Value:
    """Each replay gets containers and new tensors of its own, which it is free to change."""
    kind = type(part)
    if kind is dict:
        return tables.new_dict(r, [(Constant(k), _rebuilt(r, v, given)) for k, v in part.items()])
    if kind in (list, tuple):
        items = [_rebuilt(r, item, given) for item in part]
        return sequences.new_list(items) if kind is list else sequences.new_tuple(items)
    real = part.original() if kind is _Tensor else part.real
    if kind is _Tensor and real is None:
        with r.for_real():
            kept = part.data.clone()
        return operations.apply_method(r, "clone", r.adopt(kept))
    if pure.is_scalar(real) or type(real) is torch.Size:
        return Constant(real)
    if type(real) is set and pure.is_plain(real):
        return pure.fresh(r, set(real), set)
    return given.get(id(real)) or r.adopt(real)
