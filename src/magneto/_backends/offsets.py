"""`as_strided` counts an offset from the start of a storage, and kernels from an input's address.

No guard covers where an input lies in its storage, so such kernels serve only those at its start.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from torch import Tensor
from torch.fx import GraphModule, Node

from magneto._backends.attempt import Compiled
from magneto._backends.inputs import GraphInput, placeholders
from magneto._backends.variants import SavedGraph


def inputs_whose_offsets_matter(gm: GraphModule, inputs: Sequence[GraphInput]) -> list[int]:
    feeding: set[Node] = set()
    for node in reversed(gm.graph.nodes):
        if node in feeding or _is_given_an_offset(node):
            feeding.update(node.all_input_nodes)
    return [
        index
        for index, node in enumerate(placeholders(gm))
        if node in feeding and isinstance(inputs[index].example, Tensor)
    ]


def _is_given_an_offset(node: Node) -> bool:
    name = node.target if node.op == "call_method" else getattr(node.target, "__name__", "")
    if not str(name).startswith("as_strided"):
        return False
    position = 4 if "scatter" in str(name) else 3
    given = [*node.args[position:], node.kwargs.get("storage_offset")]
    return any(offset is not None for offset in given)


def only_at_offset_zero(compiled: Compiled, positions: list[int], graph: SavedGraph) -> Compiled:
    def run(*args: Any) -> Sequence[Any]:
        is_moved = any(args[index].storage_offset() for index in positions)
        return (graph.forward if is_moved else compiled)(*args)

    return run
