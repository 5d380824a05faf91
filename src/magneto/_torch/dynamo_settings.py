"""What bears on a call of `torch.compile`, besides its arguments. Nothing is imported to ask."""

from __future__ import annotations

import os
import sys
from collections.abc import Mapping
from typing import Any

_HOMES_OF_OPERATORS = (
    "torch._higher_order_ops.",
    "torch.ops.higher_order",
    "torch.nn.attention.flex_attention",
)


def default_backend() -> Any:
    registry = sys.modules.get("torch._dynamo.backends.registry")
    chosen = getattr(registry, "get_default_backend", None)
    return chosen() if chosen else "inductor"


def is_disabled() -> bool:
    if config := sys.modules.get("torch._dynamo.config"):
        return bool(config.disable)
    return os.environ.get("TORCH_COMPILE_DISABLE") == "1"


def is_for_eager_operator(target: Any, arguments: Mapping[str, Any]) -> bool:
    """Whether `cond` or its like is calling, to have Dynamo turn closures into operands.

    That is how such an operator runs in eager, and so what a graph break at one relies on.
    """
    if not str(getattr(target, "__module__", "")).startswith(_HOMES_OF_OPERATORS):
        return False
    utilities = sys.modules.get("torch._higher_order_ops.utils")
    if is_inside := getattr(utilities, "_in_hop_compile", None):
        return bool(is_inside())
    # Older releases do not say. An operator passes itself, or a function that it has just defined.
    is_local = "<locals>" in getattr(target, "__qualname__", "<locals>")
    return is_local and arguments.keys() == {"backend", "fullgraph"}
