"""The private parts of `torch.distributed`. Its modules load only once there is a process group."""

from __future__ import annotations

from typing import Any

import torch

# The namespaces of operators that talk to other ranks.
NAMESPACES = frozenset(
    {"c10d", "c10d_functional", "_c10d_functional", "_c10d_functional_autograd", "_dtensor"}
)


def is_initialized() -> bool:
    return torch.distributed.is_available() and torch.distributed.is_initialized()


def default_store() -> Any:
    return torch.distributed.distributed_c10d._get_default_store()
