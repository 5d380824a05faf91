"""Inductor drops two copies of one tensor, and then gives that tensor for both results."""

from __future__ import annotations

from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import fx

from magneto._torch.patching import replaced
from magneto._torch.storages import storage_id


def keeping_results_apart() -> AbstractContextManager[None]:
    from torch._inductor.fx_passes import post_grad

    original = post_grad.remove_noop_ops

    def remove_noop_ops(graph: fx.Graph) -> Any:
        before = _results(graph)
        outcome = original(graph)
        _copy_merged(graph, before)
        return outcome

    return replaced(post_grad, "remove_noop_ops", remove_noop_ops)


def _results(graph: fx.Graph) -> list[fx.Node]:
    found: list[fx.Node] = []
    fx.node.map_arg(graph.output_node().args, found.append)
    return found


def _copy_merged(graph: fx.Graph, before: list[fx.Node]) -> None:
    output, owners, earlier = graph.output_node(), dict[Any, Any](), iter(before)
    copies: dict[fx.Node, fx.Node] = {}

    def apart(node: fx.Node) -> fx.Node:
        old = next(earlier)
        now, then = (storage_id(each.meta.get("val")) for each in (node, old))
        if now is None or owners.setdefault(now, then) == then:
            return node
        if old not in copies:
            with graph.inserting_before(output):
                copies[old] = graph.call_function(torch.ops.aten.clone.default, (node,))
            copies[old].meta.update(old.meta)
        return copies[old]

    output.args = fx.node.map_arg(output.args, apart)
