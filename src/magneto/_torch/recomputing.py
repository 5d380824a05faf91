"""Makes a backward pass inside a graph compute checkpointed tensors again.

A graph that holds its own backward is never partitioned, so nothing else acts on the tags that a
checkpoint leaves. What is drawn at random is kept, which for dropout is only the mask.
"""

from __future__ import annotations

import importlib
import operator
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch._functorch.partitioners import must_recompute
from torch._inductor import config as inductor_config
from torch.fx import GraphModule, Node
from torch.fx.node import map_arg

from magneto._torch import backward, checkpoints, dispatch

_TORCHS_PASS = "remat_using_tags_for_fwd_loss_bwd_graph"
_BACKWARDS = (backward.gradients, backward.leaf_gradients)
_aten = torch.ops.aten


@contextmanager
def in_inference_graphs(gm: GraphModule) -> Iterator[None]:
    """It takes the place of torch's own pass, which refuses a checkpoint that draws."""
    targets = {node.target for node in gm.graph.nodes}
    if checkpoints.checkpoint not in targets:
        yield
        return
    # Inductor would put off each gradient's last step, and keep its operands, until the end.
    settings = {} if targets.isdisjoint(_BACKWARDS) else {"reorder_for_locality": False}
    module = importlib.import_module(
        f"torch._functorch._activation_checkpointing.{_TORCHS_PASS}_pass"
    )
    original = getattr(module, _TORCHS_PASS)
    setattr(module, _TORCHS_PASS, recompute)
    try:
        with inductor_config.patch(settings):
            yield
    finally:
        setattr(module, _TORCHS_PASS, original)


def recompute(gm: GraphModule) -> GraphModule:
    nodes = list(gm.graph.nodes)
    dropped = {node for node in nodes if _is_dropped(node)}
    if not dropped:
        return gm
    order = {node: index for index, node in enumerate(nodes)}
    copies: dict[Node, Node] = {}

    def again(node: Node) -> Node:
        return copies.get(node, node)

    for user in filter(_is_backward, nodes):
        with gm.graph.inserting_before(user):
            for node in sorted(_needed(user, dropped, copies), key=order.__getitem__):
                copies[node] = _copy(node, again)
        user.args, user.kwargs = map_arg(user.args, again), map_arg(user.kwargs, again)
    for node in reversed(nodes):
        if node in copies and not node.users:
            gm.graph.erase_node(node)
    gm.recompile()
    return gm


def _is_backward(node: Node) -> bool:
    source = (node.meta.get("source_fn_stack") or [(None, None)])[-1][1]
    return source in _BACKWARDS and node.op == "call_function"


def _is_dropped(node: Node) -> bool:
    """Whether it lies inside a checkpoint, and can be had again."""
    if node.op != "call_function" or not must_recompute(node) or _is_backward(node):
        return False
    region = node.meta.get("ac_graph_id")
    if any(not _is_backward(u) and u.meta.get("ac_graph_id") != region for u in node.users):
        return False
    if node.target is operator.getitem:
        whole: Any = node.args[0]
        return _is_dropout_result(node) or (must_recompute(whole) and _is_repeatable(whole))
    return _is_repeatable(node)


def _is_repeatable(node: Node) -> bool:
    target = node.target
    if not isinstance(target, torch._ops.OpOverload) or target.namespace not in ("aten", "prims"):
        return False
    has_tensors = isinstance(node.meta.get("val"), (torch.Tensor, tuple, list))
    return has_tensors and dispatch.gives_the_same_again(target, node.args, node.kwargs)


def _is_dropout_result(node: Node) -> bool:
    whole: Any = node.args[0] if node.target is operator.getitem and node.args[1] == 0 else None
    if whole is None or whole.target is not _aten.native_dropout.default:
        return False
    return whole.args[2] is True and type(whole.args[1]) is float and whole.args[1] < 1


def _needed(user: Node, dropped: set[Node], copies: dict[Node, Node]) -> set[Node]:
    found, pending = set[Node](), list(user.all_input_nodes)
    while pending:
        node: Any = pending.pop()
        if node in dropped and node not in copies and node not in found:
            found.add(node)
            pending += (node.args[0] if _is_dropout_result(node) else node).all_input_nodes
    return found


def _copy(node: Any, again: Any) -> Node:
    graph: torch.fx.Graph = node.graph
    if not _is_dropout_result(node):
        return graph.node_copy(node, again)
    dropout = node.args[0]
    mask = graph.call_function(operator.getitem, (dropout, 1))
    mask.meta["val"] = dropout.meta["val"][1]
    masked = graph.call_function(_aten.mul.Tensor, (again(dropout.args[0]), mask))
    scaled = graph.call_function(_aten.mul.Tensor, (masked, 1 / (1 - dropout.args[1])))
    masked.meta["val"] = scaled.meta["val"] = node.meta["val"]
    return scaled
