"""`nonzero().squeeze()`, whose rank depends on values. Most of its uses work for either rank."""

from __future__ import annotations

from typing import Any

import torch

from magneto._record.recorder import Recorder
from magneto._record.tensors import operations, sizes
from magneto._record.tensors.operations import special
from magneto._record.values import (
    Arguments,
    Constant,
    Keywords,
    Late,
    Produced,
    Result,
    Unranked,
    Value,
)

_INDEX_POSITION = 2


@special("squeeze", also_functions=True)
def _squeeze(r: Recorder, function: Any, args: Arguments, kwargs: Keywords) -> Value | None:
    if kwargs or len(args) != 1 or type(args[0]) is not Produced:
        return None
    real = args[0].real
    if type(real) is not torch.Tensor or real.dtype is not torch.int64 or real.shape[1:] != (1,):
        return None
    count, width = sizes.of(r, args[0])
    if type(count) is not Late or not width.fixed or r.hints.concrete:
        return None
    column = operations.apply_method(r, "select", args[0], Constant(1), Constant(0))
    return Unranked(column, count)


@special("index_select index_fill index_fill_", also_functions=True)
def _take_indices(r: Recorder, function: Any, args: Arguments, kwargs: Keywords) -> Result | None:
    """They take a 0-d index for a list of one."""
    if len(args) <= _INDEX_POSITION or type(index := args[_INDEX_POSITION]) is not Unranked:
        return None
    args = [*args[:_INDEX_POSITION], index.args[0], *args[_INDEX_POSITION + 1 :]]
    return r.call(Constant(function), args, kwargs)
