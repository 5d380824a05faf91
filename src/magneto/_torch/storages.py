"""Storage identity, view bases and copies of many tensors at once."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch


def storage_id(value: Any) -> int | None:
    """Equal for tensors on one storage, fake or real; None for whatever has no storage."""
    if isinstance(value, torch.Tensor) and value.layout is torch.strided:
        return int(value.untyped_storage()._cdata)
    return None


def span(shape: Sequence[int], strides: Sequence[int]) -> int:
    """How many elements of a storage lie between a tensor's first and its last, inclusive."""
    if 0 in shape:
        return 0
    return 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))


def storage_groups(values: Sequence[Any]) -> list[list[int]]:
    """The positions of the tensors among `values`, grouped by storage."""
    groups: dict[int, list[int]] = {}
    for index, value in enumerate(values):
        if (storage := storage_id(value)) is not None:
            groups.setdefault(storage, []).append(index)
    return list(groups.values())


def view_base(tensor: torch.Tensor) -> torch.Tensor:
    return tensor if tensor._base is None else tensor._base


def on_storage(storage: torch.UntypedStorage, like: torch.Tensor) -> torch.Tensor:
    """A tensor that is laid out in `storage` as `like` is in its own."""
    tensor = torch.empty(0, dtype=like.dtype, device=like.device)
    tensor.set_(storage, like.storage_offset(), like.size(), like.stride())
    return with_signs_of(like, tensor)


def with_signs_of(like: torch.Tensor, tensor: torch.Tensor) -> torch.Tensor:
    """Marks `tensor` as lazily conjugated or negated if `like` is."""
    torch._C._set_conj(tensor, like.is_conj())
    torch._C._set_neg(tensor, like.is_neg())
    return tensor


def copy_all(tensors: list[torch.Tensor]) -> list[torch.Tensor]:
    """Copies with a few kernels in all, if the tensors are dense and of one dtype."""
    copies = [torch.empty_like(tensor) for tensor in tensors]
    torch._foreach_copy_(copies, tensors)
    return copies
