"""Copies many tensors with few launches, keeping their strides."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from magneto._torch import cuda
from magneto._torch.storages import on_storage

_LARGE = 1 << 20  # bytes from which a copy of its own is faster than a share of one kernel
_BATCHED = (torch.float32, torch.float16, torch.bfloat16, torch.float64, torch.int64, torch.bool)


def is_dense(tensor: Tensor) -> bool:
    """Whether it fills its span, once."""
    expected = 1
    for step, size in sorted(zip(tensor.stride(), tensor.shape, strict=True)):
        if size != 1 and step != expected:
            return False
        expected *= size
    return expected > 0


def borrowed(tensor: Tensor) -> Tensor:
    """An alias that lets other captures reuse the memory. The pool must outlive it."""
    return on_storage(cuda.borrow(tensor.untyped_storage()), tensor)


class Copier:
    """For lists of dense tensors that are like `examples`."""

    def __init__(self, examples: Sequence[Tensor]) -> None:
        groups: dict[torch.dtype | int, list[int]] = {}
        for index, tensor in enumerate(examples):
            shares = tensor.nbytes < _LARGE and tensor.dtype in _BATCHED
            groups.setdefault(tensor.dtype if shares else index, []).append(index)
        self.launches = len(groups)
        self._single = [group[0] for group in groups.values() if len(group) == 1]
        self._batches = [group for group in groups.values() if len(group) > 1]

    def copy(self, targets: Sequence[Tensor], sources: Sequence[Tensor]) -> None:
        for index in self._single:
            targets[index].copy_(sources[index])
        for batch in self._batches:
            cuda.copy_each([targets[i] for i in batch], [sources[i] for i in batch])

    def clone(self, sources: Sequence[Tensor]) -> list[Tensor]:
        if not self._batches:
            return list(map(Tensor.clone, sources))
        copies = list(map(torch.empty_like, sources))
        self.copy(copies, sources)
        return copies
