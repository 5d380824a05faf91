"""Gives no gradient to an input that only feeds results which the backward never reached.

A compiled backward would give it zeros, and an optimiser steps a weight whose gradient is zero.
"""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch.fx import Graph, Node

_AUGMENTED = [name for name in dir(operator) if hasattr(operator, f"__{name}__") and name[0] == "i"]
_WRITING_NAMES = {"setitem", *_AUGMENTED} - {"index", "inv", "invert"}
_NEVER_WRITING = ("magneto._torch.checkpoints", "magneto._torch.transforms")
_LIBRARY_MODULES = ("torch", "_operator", "math", "builtins")


class Reach:
    """For each result, the tensor inputs that it may depend on, as a bit mask."""

    def __init__(self, graph: Graph, tensor_positions: Sequence[int]) -> None:
        inputs = list(graph.find_nodes(op="placeholder"))
        masks = {inputs[position]: 1 << bit for bit, position in enumerate(tensor_positions)}
        written = 0  # an alias can carry it to any result
        for node in graph.nodes:
            for operand in node.all_input_nodes:
                masks[node] = masks.get(node, 0) | masks.get(operand, 0)
            if node.op.startswith("call") and _may_write(node):
                written |= masks.get(node, 0)
        results: Any = graph.output_node().args[0]
        self._masks = [masks.get(result, 0) | written for result in results]
        self._inputs = len(tensor_positions)
        self.is_partial = len(set(self._masks)) > 1

    def drop_unreached(
        self, slots: dict[int, int], gradients: Sequence[Any], incoming: Sequence[Any]
    ) -> tuple[Any, ...] | None:
        """`slots` gives, for each incoming gradient, the position of its result."""
        reached = 0
        for slot, seed in enumerate(incoming):
            if seed is not None:
                if slot not in slots:
                    return None
                reached |= self._masks[slots[slot]]
        if len(gradients) != self._inputs:
            return None
        return tuple(each if reached >> bit & 1 else None for bit, each in enumerate(gradients))


def _may_write(node: Node) -> bool:
    target = node.target
    if isinstance(target, torch._ops.OpOverload):
        return bool(target._schema.is_mutable)
    name = target if isinstance(target, str) else getattr(target, "__name__", "")
    module = getattr(target, "__module__", None) or ""
    if module in _NEVER_WRITING:
        return False
    if node.op != "call_method" and (
        module.partition(".")[0] not in _LIBRARY_MODULES or module.startswith("torch._ops")
    ):
        return True
    if name.startswith("__"):
        return name.strip("_") in _WRITING_NAMES
    return name in _WRITING_NAMES or name.endswith("_") or "out" in node.kwargs
