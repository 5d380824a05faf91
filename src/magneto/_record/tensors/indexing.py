"""A 0-d tensor, or its item, as an index. It gives a view, which only `select` can compile."""

from __future__ import annotations

from typing import Any

import torch

from magneto._record import sequences
from magneto._record.polyfills import tensors as polyfills
from magneto._record.recorder import Recorder
from magneto._record.tensors import inputs
from magneto._record.tensors.operands import is_known
from magneto._record.tensors.operations import special
from magneto._record.values import Arguments, Constant, Keywords, Late, Made, Result, Value

_BASIC = (int, slice, type(None), type(...))


def _is_number(item: Any) -> bool:
    is_plain = type(item) is torch.Tensor and item.ndim == 0 and not item.is_meta
    return is_plain and item.dtype in (torch.int64, torch.int32)


def _is_item(value: Value) -> bool:
    return type(value) is Late and type(value.real) is int


def _is_unknown_tensor(r: Recorder, value: Value) -> bool:
    return r.type_of(value) is torch.Tensor and not is_known(r, inputs.inspect(r, value))


@special("__getitem__ __setitem__")
def _index(r: Recorder, method: Any, args: Arguments, kwargs: Keywords) -> Result | None:
    if len(args) < 2 or kwargs or r.hints.concrete:
        return None
    tensor, index, *assigned = args
    items = index.real if type(index.real) is tuple else (index.real,)
    parts = (index, *index.args) if type(index) is Made else (index,)
    has_item = any(map(_is_item, parts))
    if not (has_item or any(map(_is_number, items))) or sum(item is ... for item in items) > 1:
        return None
    if not all(type(item) in _BASIC or _is_number(item) for item in items):
        return None
    values = list(sequences.values(r, index)) if type(index.real) is tuple else [index]
    shape = inputs.inspect(r, tensor).real.shape
    skipped = len(shape) - sum(item is not None and item is not ... for item in items)
    dim = 0
    for position, value in enumerate(values if skipped >= 0 else ()):
        if _is_item(value) or _is_unknown_tensor(r, value):
            if not -shape[dim] <= int(value.real) < shape[dim]:
                break  # the operation itself has the error
            rest = sequences.new_tuple(values[:position] + values[position + 1 :])
            return r.run(
                polyfills.index_by_number,
                Constant(method),
                tensor,
                Constant(dim),
                value,
                rest,
                *assigned,
            )
        dim += skipped if value.real is ... else value.real is not None
    return None
