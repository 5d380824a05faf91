"""Raw memory, for tensors that stand in for a graph's inputs."""

from __future__ import annotations

import ctypes

import torch


def storage_over(memory: torch.Tensor, start: int, nbytes: int) -> torch.UntypedStorage:
    """A storage of its own, as far as aliasing goes, on part of `memory`, which it keeps alive."""
    return memory.untyped_storage()[start : start + nbytes]  # type: ignore[no-any-return]


def with_flags(tensor: torch.Tensor, conjugated: bool, negated: bool) -> torch.Tensor:
    torch._C._set_conj(tensor, conjugated)
    torch._C._set_neg(tensor, negated)
    return tensor


def bytes_of(tensor: torch.Tensor) -> bytes:
    """Of a contiguous tensor on the CPU."""
    return ctypes.string_at(tensor.data_ptr(), tensor.nbytes)
