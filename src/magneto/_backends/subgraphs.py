"""Restates subgraphs, and the operators that take them, where torch's compilers would fail."""

from __future__ import annotations

import logging
from collections.abc import Callable, Sequence

import torch
from torch.fx import GraphModule, Node

from magneto._backends.attempt import Compiled
from magneto._backends.inputs import GraphInput
from magneto._backends.variants import SavedGraph
from magneto._torch import ambient, higher_order
from magneto._torch.compile_errors import headline

log = logging.getLogger("magneto.backends")


def _calls(gm: GraphModule, name: str) -> list[Node]:
    """Of the operator with this name, at any depth."""
    return [node for node in _nodes(gm) if higher_order.name_of(node.target) == name]


def _nodes(gm: GraphModule) -> list[Node]:
    return [node for module in _modules(gm) for node in module.graph.nodes]


def _modules(gm: GraphModule) -> list[GraphModule]:
    return [each for each in gm.modules() if isinstance(each, GraphModule)]


def with_floats_as_tensors(gm: GraphModule, inputs: Sequence[GraphInput]) -> GraphModule:
    """A float enters a subgraph in a tensor. Operations that have a rule use that directly."""
    if not any(gm.children()) or all(n.target is not higher_order.float_in for n in _nodes(gm)):
        return gm
    gm = SavedGraph(gm).rebuild()  # The caller may still run its own.
    _restate_floats(gm, inputs)
    return gm


def _restate_floats(gm: GraphModule, inputs: Sequence[GraphInput]) -> None:
    from magneto._backends import floats  # slow to import

    graph = gm.graph
    carriers = {n: n.args[0] for n in graph.nodes if n.target is higher_order.float_in}
    for number in carriers:
        number.op, number.target = "call_method", "item"  # as which `tensor_nodes` knows it
    tensors = floats.tensor_nodes(graph, inputs)
    for node in list(graph.nodes):
        if node in tensors and floats.restate(node, carriers.__contains__):
            floats.substitute(node, lambda used: carriers.get(used, used))
        if (name := higher_order.name_of(node.target)) in ("cond", "while_loop"):
            operands = node.args[3] if name == "cond" else (*node.args[2], *node.args[3])
            kinds = [GraphInput(torch.empty(0) if each in tensors else 0) for each in operands]
            for held in node.all_input_nodes:
                if held.op == "get_attr":
                    _restate_floats(getattr(gm, held.target), kinds)
    for number in carriers:
        number.op, number.target = "call_function", higher_order.number_in
        if not number.users:
            graph.erase_node(number)
    gm.recompile()


def compile_attention(compiler: Callable[[GraphModule], Compiled], gm: GraphModule) -> Compiled:
    """Inductor's kernels for `flex_attention` leave out much that eager takes, such as float64.

    The operator is then spelt out as eager computes it, so that the rest is still compiled.
    """
    if not any(gm.children()) or not _calls(gm, "flex_attention"):
        return compiler(gm)
    saved = SavedGraph(gm)
    casts = ambient.autocast() or any(n.target is ambient.enter_autocast for n in _nodes(gm))
    try:
        return compiler(gm)
    except Exception as error:
        if casts:  # which the operator does in a way of its own
            raise
        log.info("flex_attention is compiled without its fused kernel: %s", headline(error))
    from magneto._torch import flex

    gm = saved.rebuild()
    for node in _calls(gm, "flex_attention"):
        node.target = flex.unfused
    for module in _modules(gm):
        module.recompile()
    return compiler(gm)
