"""Where to cut a graph, and the pieces as graphs of their own."""

from __future__ import annotations

import copy
import itertools
import operator
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from magneto._backends import GraphInput
from magneto._torch import ambient, backward, tensors, transforms
from magneto._trace import steps
from magneto._trace.graph import BY_VALUES, FUNCTION, INPUT, SUBGRAPH, Graph, Node, map_nodes

# They give no tensor, and switch no state that a cut does not allow for.
_HARMLESS = (
    operator.setitem,
    tensors.assert_true,
    tensors.assert_number,
    ambient.set_grad_enabled,
    ambient.enter_autocast,
    ambient.exit_autocast,
)
_BACKWARD_PASSES = (backward.gradients, backward.leaf_gradients, transforms.differentiate)


class Piece(NamedTuple):
    graph: Graph
    taken: list[Node]  # the nodes of the whole graph that its inputs stand for
    given: list[Node]  # and those that its outputs do


def with_constants(graph: Graph, constants: Mapping[Node, int]) -> Graph:
    made: dict[Node, Any] = {node: constants.get(node, node) for node in graph.inputs}
    nodes = [_copied(node, made) for node in graph.nodes]
    inputs = [node for node in graph.inputs if node not in constants]
    return Graph(inputs, nodes, [made[node] for node in graph.outputs])


def can_be_cut(graph: Graph) -> bool:
    """A backward pass inside it needs all the history before it."""
    return not any(node.target in _BACKWARD_PASSES for node in graph.all_nodes())


def cut(graph: Graph, inputs: Sequence[GraphInput], caps: Sequence[int]) -> list[Piece]:
    """`caps` are the buckets' sizes. The graph begins with gradients on."""
    last_use = {operand: at for at, node in enumerate(graph.nodes) for operand in _operands(node)}
    cuts = _choose(_weights(graph, inputs), _costs(graph, last_use), caps)
    last_use |= dict.fromkeys(graph.outputs, len(graph.nodes))
    holders = {
        node: [graph.inputs[holder] for holder in described.dynamic_dims.values()]
        for node, described in zip(graph.inputs, inputs, strict=True)
    }
    pieces, blocks = [], list[Node]()
    for start, end in itertools.pairwise([0, *cuts, len(graph.nodes)]):
        own = graph.nodes[start:end]
        given = [node for node in own if last_use.get(node, 0) >= end and _is_tensor(node)]
        nodes = [*blocks, *own]
        blocks = [n for n in nodes if n.target is ambient.enter_autocast and last_use[n] >= end]
        nodes += [Node(FUNCTION, ambient.exit_autocast, (n,), scope=n.scope) for n in blocks[::-1]]
        pieces.append(_piece(nodes, given, holders))
    return pieces


def _operands(node: Node) -> list[Node]:
    found: list[Node] = []
    map_nodes((node.args, node.kwargs), found.append)
    return found


def _is_tensor(node: Node) -> bool:
    return type(node.result) is tuple


def _is_repeatable(node: Node) -> bool:
    """Arithmetic on the inputs' numbers is done again by each piece that needs it."""
    is_number = type(node.result) in (int, float) and node.variance != BY_VALUES
    return node.kind != INPUT and (is_number or node.kind == SUBGRAPH)


def _weights(graph: Graph, inputs: Sequence[GraphInput]) -> list[int]:
    """For each node, the bytes of gradient that are complete once its backward has run."""
    unused = {
        node: described.example.nbytes
        for node, described in zip(graph.inputs, inputs, strict=True)
        if described.requires_grad and described.is_parameter
    }
    return [sum(unused.pop(each, 0) for each in _operands(node)) for node in graph.nodes]


def _costs(graph: Graph, last_use: Mapping[Node, int]) -> Iterator[int | None]:
    """For a cut before each node, how many tensors cross it. None if there can be no cut."""
    switches = [at for at, node in enumerate(graph.nodes) if _may_switch_state(node)]
    in_block = range(switches[0] + 1, switches[-1] + 1) if switches else ()
    crossing: set[Node] = set()
    has_grad = True
    for at, node in enumerate(graph.nodes):
        is_free = has_grad and at not in in_block and all(map(_is_tensor, crossing))
        yield len(crossing) if is_free else None
        if node.target is ambient.set_grad_enabled:
            has_grad = node.args[0]
        crossing -= {each for each in _operands(node) if last_use[each] == at}
        if node in last_use and node.target is not ambient.enter_autocast:
            if not _is_repeatable(node):
                crossing.add(node)


def _may_switch_state(node: Node) -> bool:
    if node.result is not None or node.kind != FUNCTION:
        return False
    return not any(node.target is each for each in _HARMLESS)


def _choose(weights: list[int], costs: Iterator[int | None], caps: Sequence[int]) -> list[int]:
    """Goes the way of the backward. Once a bucket is full, cuts before the next weight."""
    cuts: list[int] = []
    filled, best = 0, None
    for at, cost in reversed(list(enumerate(costs))):
        if weights[at] and best:
            cuts.append(best[1])
            filled, best = 0, None
        filled += weights[at]
        is_full = filled > 0 and filled >= caps[min(len(cuts), len(caps) - 1)]
        if is_full and cost is not None and (best is None or cost < best[0]):
            best = cost, at
    return cuts[::-1]


def _piece(own: list[Node], given: list[Node], holders: Mapping[Node, list[Node]]) -> Piece:
    made: dict[Node, Any] = {}
    taken: list[Node] = []
    nodes: list[Node] = []

    def add(node: Node) -> None:
        for operand in _operands(node):
            bring(operand)
        nodes.append(_copied(node, made))

    def bring(node: Node) -> None:
        if node in made:
            return
        if _is_repeatable(node):
            return add(node)
        for holder in holders.get(node, ()):
            bring(holder)
        made[node] = new_input(node.result, node.variance, node if node.kind == INPUT else None)
        taken.append(node)

    for node in own:
        if not _is_repeatable(node):
            add(node)
    return Piece(Graph([made[n] for n in taken], nodes, [made[n] for n in given]), taken, given)


def new_input(result: Any, variance: int, like: Node | None = None) -> Node:
    source = steps.Step(steps.OUTPUT, ())
    source.label = "size" if type(result) is int else "activation"
    node = Node(INPUT, like.target if like else source, variance=variance)
    node.result = result
    return node


def _copied(node: Node, made: dict[Node, Any]) -> Node:
    made[node] = twin = copy.copy(node)
    twin.args, twin.kwargs = map_nodes((node.args, node.kwargs), made.__getitem__)
    return twin
