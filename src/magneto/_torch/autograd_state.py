"""What the backends need to know of autograd's state."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch.autograd import forward_ad


def saved_tensor_hooks_are_active() -> bool:
    return torch._C._autograd._top_saved_tensors_default_hooks(True) is not None


def forward_ad_is_active() -> bool:
    return forward_ad._current_level >= 0


def sets_grad_mode(graph: torch.fx.Graph, enabled: bool) -> bool:
    nodes = graph.find_nodes(op="call_function", target=torch._C._set_grad_enabled)
    return any(node.args[0] == enabled for node in nodes)


def may_give_view(name: str) -> bool:
    """Whether the operator of this name can give a view that autograd knows of."""
    schemas = torch._C._jit_get_schemas_for_operator(f"aten::{name}")
    aliases = (result.alias_info for schema in schemas for result in schema.returns)
    return name != "detach" and any(alias and not alias.is_write for alias in aliases)


def versions_of(tensors: Sequence[torch.Tensor]) -> list[int]:
    try:
        return [tensor._version for tensor in tensors]
    except RuntimeError:
        return [0 if tensor.is_inference() else tensor._version for tensor in tensors]


def set_versions(tensors: Sequence[torch.Tensor], versions: Sequence[int]) -> None:
    torch._C._autograd._unsafe_set_version_counter(tuple(tensors), tuple(versions))
