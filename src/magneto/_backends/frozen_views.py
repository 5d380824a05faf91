"""Finds results that are views, made with grad off, of tensors that require grad.

Eager sends no gradient through such a view. AOTAutograd makes it again with grad on.
"""

from __future__ import annotations

import operator
from collections.abc import Sequence

import torch
from torch.fx import GraphModule, Node

from magneto._backends.inputs import GraphInput, placeholders
from magneto._torch import ambient
from magneto._torch.autograd_state import may_give_view


def returns_frozen_view(gm: GraphModule, inputs: Sequence[GraphInput]) -> bool:
    pairs = zip(placeholders(gm), inputs, strict=True)
    tracked = {node for node, described in pairs if described.requires_grad}
    frozen: set[Node] = set()
    grad = torch.is_grad_enabled()
    for node in gm.graph.nodes:
        operands = node.all_input_nodes
        if node.op == "output":
            return not frozen.isdisjoint(operands)
        if node.target is ambient.set_grad_enabled:
            grad = bool(node.args[0])
        elif operands and (operands[0] in frozen or (operands[0] in tracked and not grad)):
            if _may_be_view(node):
                frozen.add(node)
        if grad and not tracked.isdisjoint(operands):
            tracked.add(node)
    return False


def _may_be_view(node: Node) -> bool:
    if node.target is getattr:
        return node.args[1] in ("T", "mT", "H", "mH", "real", "imag")
    name = node.target if node.op == "call_method" else getattr(node.target, "__name__", "")
    return node.target is operator.getitem or may_give_view(str(name).partition(".")[0])
