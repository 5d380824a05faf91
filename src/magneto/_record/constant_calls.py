"""Calls that run only while recording, and whose result the user vouches for on every replay."""

from __future__ import annotations

import sys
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
    # No variable holds the result, so that what only it held can be told from what is shared.
    parts: dict[int, _Part] = {}
    skeleton = _taken_apart(_checked(name, settling.run_now(r, callee.real, args, kwargs)), parts)
    _release([part for part in parts.values() if type(part) is _Container])
    r.premises.assumed_results = True
    return _rebuilt(r, skeleton, given)


def _guard_arguments(r: Recorder, name: str, pending: list[Value]) -> dict[int, Value]:
    """Data by value, and objects by identity. Gives the tensors and containers, by id."""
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
        elif kind not in (list, dict) and pure.is_plain(value.real):
            given[id(value.real)] = value
            pure.literal(r, value)
        elif (parts := _parts(r, value)) is not None:
            given[id(value.real)] = value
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
    if checks.inherited(type(result), "__next__") is not checks.ABSENT:
        raise Stop(stops.NOT_CONSTANT, f"{name} gives an iterator, which one call uses up", result)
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


class _Part:
    """Of a result. One that is neither a tensor nor a container is the same on every replay."""

    value: Value | None = None

    def __init__(self, real: Any) -> None:
        self.real = real


class _Tensor(_Part):
    def __init__(self, tensor: torch.Tensor) -> None:
        self.original, self.data = weakref.ref(tensor), tensors.data_of(tensor)


class _Container(_Part):
    """Its `real` is None once it is known to be new."""

    def __init__(self, real: Any) -> None:
        super().__init__(real)
        self.kind = type(real)
        self.keys = list(real) if self.kind in (dict, set) else []
        self.items: list[_Part] = []

    def holders(self) -> int:
        return sys.getrefcount(self.real)


def _taken_apart(result: Any, parts: dict[int, _Part], depth: int = _DEEPEST) -> _Part:
    kind, key = type(result), id(result)
    if key in parts:
        return parts[key]
    if kind is torch.Tensor and tensors.is_ordinary(result) and not result.requires_grad:
        parts[key] = _Tensor(result)
    elif depth and (kind in (list, tuple) or (kind in (dict, set) and pure.is_plain([*result]))):
        parts[key] = container = _Container(result)
        items = result.values() if kind is dict else () if kind is set else result
        container.items = [_taken_apart(item, parts, depth - 1) for item in items]
    else:
        parts[key] = _Part(result)
    return parts[key]


def _release(containers: list[_Container]) -> None:
    """Lets go of those that nothing else holds, which may free the ones in them in turn."""
    alone, count = _Container([]).holders(), -1
    while count != len(containers):
        count = len(containers)
        for each in containers:
            if each.kind is tuple or each.holders() == alone:
                each.real = None
        containers = [each for each in containers if each.real is not None]


def _rebuilt(r: Recorder, part: _Part, given: dict[int, Value]) -> Value:
    """Each replay gets new containers and tensors of its own, which it is free to change."""
    if part.value is None:
        part.value = _value_of(r, part, given)
    return part.value


def _value_of(r: Recorder, part: _Part, given: dict[int, Value]) -> Value:
    real = part.original() if type(part) is _Tensor else part.real
    if real is None and type(part) is _Tensor:
        with r.for_real():
            kept = part.data.clone()
        return operations.apply_method(r, "clone", r.adopt(kept))
    if real is None and type(part) is _Container:
        items = [_rebuilt(r, item, given) for item in part.items]
        if part.kind is set:
            return pure.fresh(r, set(part.keys), set)
        if part.kind is dict:
            return tables.new_dict(r, list(zip(map(Constant, part.keys), items, strict=True)))
        return sequences.new_list(items) if part.kind is list else sequences.new_tuple(items)
    if pure.is_scalar(real) or type(real) is torch.Size:
        return Constant(real)
    return given.get(id(real)) or r.adopt(real)
