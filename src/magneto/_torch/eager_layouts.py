"""Inductor rewrites some operations into others, whose results have other strides than eager's."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch._prims_common import suggest_memory_format

_aten = torch.ops.aten


def _of_cat(tensors: Sequence[torch.Tensor], dim: int = 0) -> torch.memory_format:
    formats = set(map(suggest_memory_format, tensors))
    return formats.pop() if len(formats) == 1 else torch.contiguous_format


def _of_roll(tensor: torch.Tensor, shifts: Any, dims: Any = ()) -> torch.memory_format:
    return suggest_memory_format(tensor) if tensor.is_cpu and dims else torch.contiguous_format


# Each gives the format of eager's result, from the operation's arguments.
_FORMATS: dict[Any, Callable[..., torch.memory_format]] = {
    _aten.cat.default: _of_cat,
    _aten.channel_shuffle.default: lambda tensor, groups: suggest_memory_format(tensor),
    _aten.index_select.default: lambda *_: torch.contiguous_format,
    _aten.roll.default: _of_roll,
}


@contextmanager
def laid_out_as_in_eager(settings: Mapping[str, Any]) -> Iterator[None]:
    from torch._inductor import config
    from torch._inductor.decomposition import select_decomp_table

    with config.patch(dict(settings)):
        table = select_decomp_table()
    originals = {op: table[op] for op in _FORMATS if op in table}
    table.update({op: partial(_copied, originals[op], _FORMATS[op]) for op in originals})
    try:
        yield
    finally:
        table.update(originals)


def _copied(rewrite: Any, format_for: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Inductor drops the copy where it changes nothing."""
    result = rewrite(*args, **kwargs)
    if result is NotImplemented:
        return result
    return result.clone(memory_format=format_for(*args, **kwargs))
