"""Eager's batch norm updates its running statistics and leaves their version counters alone.

AOTAutograd raises them. The backward of an earlier, uncompiled call, which has saved them, would
then refuse to run.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from torch.fx import GraphModule, Node

from magneto._backends.attempt import Compiled
from magneto._backends.inputs import GraphInput
from magneto._backends.variants import SavedGraph
from magneto._torch.autograd_state import set_versions, versions_of


def positions_of_statistics(
    gm: GraphModule | SavedGraph, inputs: Sequence[GraphInput]
) -> list[int]:
    return [
        at
        for at, node in enumerate(gm.graph.find_nodes(op="placeholder"))
        if inputs[at].written and node.users and all(map(_is_batch_norm, node.users))
    ]


def _is_batch_norm(node: Node) -> bool:
    module = getattr(node.target, "__module__", None) or ""
    return module.startswith("torch") and "batch_norm" in getattr(node.target, "__name__", "")


def keeping_versions(compiled: Compiled, positions: list[int]) -> Compiled:
    def run(*args: Any) -> Sequence[Any]:
        statistics = [args[at] for at in positions if not args[at].is_inference()]
        versions = versions_of(statistics)
        results = compiled(*args)
        set_versions(statistics, versions)
        return results

    return run
