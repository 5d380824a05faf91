"""Takes `inference_mode` blocks out of a graph, since AOTAutograd cannot trace a view inside one.

A trace that fails there also leaves the block open, and with it the thread's dispatch keys wrong.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.fx import GraphModule, Node

from magneto._backends.attempt import Compiled
from magneto._backends.inputs import GraphInput
from magneto._backends.layers import add_layer
from magneto._backends.variants import SavedGraph
from magneto._torch import ambient


def entries(gm: GraphModule) -> list[Node]:
    return list(gm.graph.find_nodes(op="call_function", target=ambient.enter_inference_mode))


def compile_without_blocks(
    compiler: Callable[[GraphModule], Compiled], gm: GraphModule, inputs: Sequence[GraphInput]
) -> Compiled:
    plain, gm = gm.forward, SavedGraph(gm).rebuild()
    blocks = [(entry, next(iter(entry.users))) for entry in entries(gm)]
    operations = [node for node in gm.graph.nodes if node.op not in ("placeholder", "output")]
    mode = bool(blocks[0][0].args[0])
    if blocks[0] == (operations[0], operations[-1]):
        for node in reversed(blocks[0]):
            gm.graph.erase_node(node)
        gm.recompile()
        with torch.inference_mode(mode):
            return add_layer(_in_mode, compiler(gm), mode)
    if not mode or any(each.written and each.example.is_inference() for each in inputs):
        return plain  # type: ignore[no-any-return]
    for entry, leaving in blocks:
        for node, grad in ((leaving, torch.is_grad_enabled()), (entry, False)):
            with gm.graph.inserting_before(node):
                gm.graph.call_function(ambient.set_grad_enabled, (grad,))
            gm.graph.erase_node(node)
    gm.recompile()
    return compiler(gm)


def _in_mode(compiled: Compiled, mode: bool) -> Compiled:
    def run(*args: Any) -> Sequence[Any]:
        with torch.inference_mode(mode):
            return compiled(*args)

    return run
