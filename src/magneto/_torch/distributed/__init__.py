"""The private parts of `torch.distributed`. Its modules load only once there is a process group."""

from __future__ import annotations

from typing import Any

import torch

# The namespaces of operators that talk to other ranks.
NAMESPACES = frozenset(
    {"c10d", "c10d_functional", "_c10d_functional", "_c10d_functional_autograd", "_dtensor"}
)
# The functional ones that a graph can hold.
_NAMES = """all_reduce all_reduce_coalesced all_gather_into_tensor all_gather_into_tensor_coalesced
    reduce_scatter_tensor reduce_scatter_tensor_coalesced all_to_all_single broadcast"""
COLLECTIVE_NAMES = _NAMES.split()
WAIT_NAMES = ["wait_tensor", "wait_tensors"]


def is_functional_operator(namespace: str, name: str) -> bool:
    return namespace.startswith("_c10d_functional") and name in COLLECTIVE_NAMES + WAIT_NAMES


def is_initialized() -> bool:
    return torch.distributed.is_available() and torch.distributed.is_initialized()


def default_store() -> Any:
    return torch.distributed.distributed_c10d._get_default_store()
