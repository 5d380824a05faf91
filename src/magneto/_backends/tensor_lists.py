"""Restates operations on lists of tensors, where AOTAutograd or a float that varies needs it."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node

from magneto._backends import fused_updates
from magneto._backends.floats import tensor_nodes
from magneto._backends.inputs import GraphInput
from magneto._torch import foreach

_FUSED: dict[Any, tuple[Any, dict[str, Any]]] = {
    foreach.FUSED_ADAM: (fused_updates.adam, {}),
    foreach.FUSED_ADAMW: (fused_updates.adam, {"decoupled": True}),
    foreach.FUSED_SGD: (fused_updates.sgd, {}),
    foreach.FUSED_ADAGRAD: (fused_updates.adagrad, {}),
    foreach.UNSCALE: (fused_updates.unscale, {}),
    foreach.UPDATE_SCALE: (fused_updates.update_scale, {}),
}
_SCALED: dict[str, Any] = {"addcmul": torch.mul, "addcdiv": torch.div}


def may_restate(gm: GraphModule) -> bool:
    targets = {node.target for node in gm.graph.nodes}
    return not targets.isdisjoint((*_FUSED, *foreach.METHODS))


def restate(gm: GraphModule, inputs: Sequence[GraphInput]) -> None:
    """If one foreach call takes numbers that vary, all are unrolled, so that they still fuse."""
    graph = gm.graph
    calls = [node for node in graph.nodes if node.op == "call_function"]
    fused = [node for node in calls if node.target in _FUSED and _is_usual_call(node)]
    for node in fused:
        node.target, options = _FUSED[node.target]
        node.kwargs = {**node.kwargs, **options}
    listed = [node for node in calls if node.target in foreach.METHODS and _can_unroll(node)]
    tensors = tensor_nodes(graph, inputs) if listed else set()
    must_unroll = any(_takes_numbers(node, tensors) for node in listed)
    for node in listed if must_unroll else ():
        _unroll(graph, node, tensors)
    if fused or must_unroll:
        gm.recompile()


def _is_usual_call(node: Node) -> bool:
    """With the tensors by position, and with no use of what a release may give back."""
    is_unused = not node.users or node.target is foreach.UPDATE_SCALE
    takes_options = node.target not in (foreach.UNSCALE, foreach.UPDATE_SCALE)
    named_tensors = any(isinstance(value, list | tuple) for value in node.kwargs.values())
    return is_unused and not named_tensors and (takes_options or not node.kwargs)


def _can_unroll(node: Node) -> bool:
    return (
        bool(node.args)
        and isinstance(node.args[0], list | tuple)
        and node.kwargs.keys() <= {"alpha", "value"}
        and all(user.target is operator.getitem for user in node.users)
    )


def _takes_numbers(node: Node, tensors: set[Node]) -> bool:
    return _has_tensor_of_scalars(node, tensors) or not tensors.issuperset(node.all_input_nodes)


def _has_tensor_of_scalars(node: Node, tensors: set[Node]) -> bool:
    return len(node.args) == 4 and isinstance(node.args[3], Node) and node.args[3] in tensors


def _unroll(graph: Graph, node: Node, tensors: set[Node]) -> None:
    method, results = foreach.METHODS[node.target], []
    with graph.inserting_before(node):
        for index in range(len(node.args[0])):  # type: ignore[arg-type]
            args = [arg[index] if isinstance(arg, list | tuple) else arg for arg in node.args]
            kwargs = dict(node.kwargs)
            if _has_tensor_of_scalars(node, tensors):
                scalar = graph.call_function(operator.getitem, (args[3], index))
                combined = graph.call_function(_SCALED[method.rstrip("_")], (args[1], args[2]))
                update = graph.call_function(torch.mul, (combined, scalar))
                adding = "add_" if method.endswith("_") else "add"
                results.append(graph.call_method(adding, (args[0], update)))
                continue
            if len(args) == 4:
                kwargs["value"] = args.pop()
            results.append(graph.call_method(method, tuple(args), kwargs))
    tensors.update(results)
    for user in list(node.users):
        user.replace_all_uses_with(results[user.args[1]])  # type: ignore[index]
        graph.erase_node(user)
    graph.erase_node(node)
