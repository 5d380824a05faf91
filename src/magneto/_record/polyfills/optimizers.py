"""What `torch.optim` does in C."""

from __future__ import annotations

from typing import Any


def grouped(lists: Any, places: Any, with_indices: bool) -> Any:
    """`places` has each device and dtype, with the positions of its tensors."""
    return {
        key: (
            [[each[index] for index in indices] if each else [] for each in lists],
            list(indices) if with_indices else [],
        )
        for key, indices in places
    }


def step_without_overflow(optimizer: Any, state: Any, args: Any, kwargs: Any) -> Any:
    for found in state["found_inf_per_device"].values():
        if overflowed(found):
            return None
    return optimizer.step(*args, **kwargs)


def overflowed(found: Any) -> bool:
    return bool(found.item())
