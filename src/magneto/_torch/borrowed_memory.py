"""Tensors over memory that another library owns, so that two storages can overlap."""

from __future__ import annotations

import torch

from magneto._torch import tensors

CAUSE = "it writes to memory that two tensors with different storages share"


def overlapped(written: tuple[int, ...], *inputs: torch.Tensor) -> list[int]:
    """The written inputs that overlap another storage, which backends take to be impossible."""
    found = []
    for index in written:
        storage = inputs[index].untyped_storage()
        if storage.resizable() or not inputs[index].is_cpu:  # lending memory fixes its size too
            continue
        start, own = storage.data_ptr(), tensors.storage_id(inputs[index])
        end = start + storage.nbytes()
        others = (t.untyped_storage() for t in inputs if t.is_cpu and tensors.storage_id(t) != own)
        if any(max(start, s.data_ptr()) < min(end, s.data_ptr() + s.nbytes()) for s in others):
            found.append(index)
    return found
