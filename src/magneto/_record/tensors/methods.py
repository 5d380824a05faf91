"""The methods of a tensor that are written in Python, and those that always end a segment."""

from __future__ import annotations

from types import FunctionType
from typing import Any

import torch

from magneto._record import sequences, stops
from magneto._record.polyfills import protocols
from magneto._record.recorder import Recorder
from magneto._record.registry import handles
from magneto._record.stops import Stop, name_of
from magneto._record.tensors import kinds, operations
from magneto._record.values import Constant, Result, Value

_IN_PYTHON = "norm split unflatten unique unique_consecutive stft istft"
_ON_MEMORY = "pin_memory share_memory_ record_stream untyped_storage storage data_ptr"


def _python_method(name: str, method: Any) -> Any:
    def handler(r: Recorder, /, *args: Value, **kwargs: Value) -> Result:
        if not args or not issubclass(r.type_of(args[0]), torch.Tensor):
            raise Stop(stops.RAISES, name)
        return operations.call_method(r, method, name, list(args), kwargs)

    return handler


for _name in (*kinds.ORIGINAL_METHODS, *_IN_PYTHON.split()):
    _method = kinds.ORIGINAL_METHODS.get(_name) or getattr(torch.Tensor, _name)
    if type(_method) is FunctionType and _method.__globals__["__name__"].startswith("torch"):
        handles(_method)(_python_method(_name, _method))


def _stop(reason: stops.Reason, function: Any) -> None:
    def handler(r: Recorder, /, *args: Value, **kwargs: Value) -> Value:
        raise Stop(reason, name_of(function))

    handles(function)(handler)


for _name in ("numpy", "__array__", "__repr__", "__format__", "__contains__"):
    _stop(stops.TENSOR_VALUE._replace(inspects_stack=True), getattr(torch.Tensor, _name))
for _name in _ON_MEMORY.split():
    _stop(stops.UNKNOWN_CALL, getattr(torch.Tensor, _name))


def _seed(r: Recorder, function: Any, args: list[Value], kwargs: dict[str, Value]) -> Result:
    return r.call(Constant(torch.random.manual_seed), args, kwargs)


operations.SPECIAL_FUNCTIONS["manual_seed"] = _seed


@handles(torch.broadcast_shapes)
def _broadcast_shapes(r: Recorder, /, *shapes: Value) -> Value:
    return r.compute(torch.broadcast_shapes, *shapes)


def _named_results(cls: Any) -> None:
    def handler(r: Recorder, items: Value, /) -> Result:
        if r.type_of(items) not in (tuple, list):
            return r.run(protocols.call_with_list, Constant(cls), items)
        members = sequences.new_tuple(sequences.values(r, items))
        if len(members.real) != cls.n_fields:
            raise Stop(stops.RAISES, cls.__name__)
        return sequences.new_record(cls(members.real), cls, members)

    handles(cls)(handler)


for _cls in torch.return_types.all_return_types:
    _named_results(_cls)
