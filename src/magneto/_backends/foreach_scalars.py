"""Restates the foreach operations that take a tensor of scalars, which AOTAutograd cannot trace."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch.fx import GraphModule, Node

from magneto._backends.floats import tensor_nodes
from magneto._backends.inputs import GraphInput
from magneto._torch.foreach import SCALED_UPDATES


def restate(gm: GraphModule, inputs: Sequence[GraphInput]) -> None:
    graph = gm.graph
    calls = [
        n for each in SCALED_UPDATES for n in graph.find_nodes(op="call_function", target=each)
    ]
    tensors = tensor_nodes(graph, inputs) if calls else set()
    found = [node for node in calls if _has_tensor_of_scalars(node, tensors)]
    for node in found:
        combine, is_in_place = SCALED_UPDATES[node.target]
        arguments: Any = node.args
        *lists, scalars = arguments
        with graph.inserting_before(node):
            results = []
            for index, (tensor, left, right) in enumerate(zip(*lists, strict=True)):
                scalar = graph.call_function(operator.getitem, (scalars, index))
                combined = graph.call_function(combine, (left, right))
                update = graph.call_function(torch.mul, (combined, scalar))
                results.append(
                    graph.call_method("add_" if is_in_place else "add", (tensor, update))
                )
        for user in list(node.users):
            user.replace_all_uses_with(results[user.args[1]])
            graph.erase_node(user)
        graph.erase_node(node)
    if found:
        gm.recompile()


def _has_tensor_of_scalars(node: Node, tensors: set[Node]) -> bool:
    *lists, last = node.args or [None]
    if node.kwargs or len(lists) != 3 or not all(isinstance(each, list | tuple) for each in lists):
        return False
    is_unpacked = all(user.target is operator.getitem for user in node.users)
    return is_unpacked and isinstance(last, Node) and last in tensors
