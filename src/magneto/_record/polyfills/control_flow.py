"""The parts of torch's control flow that are plain Python."""

from __future__ import annotations

from typing import Any


def choose(pred: Any, true_fn: Any, false_fn: Any, operands: Any) -> Any:
    return (true_fn if pred else false_fn)(*operands)


def are_alike(left: Any, right: Any) -> bool:
    """Of two pytree specs. Their own `==` prints their types."""
    if left.type is not right.type or left.num_children != right.num_children:
        return False
    same_context = left.context is right.context or left.context == right.context
    return bool(same_context) and all(map(are_alike, left.children(), right.children()))
