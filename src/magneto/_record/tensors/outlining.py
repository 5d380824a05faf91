"""Moves a stretch of the graph's nodes into a subgraph, whose free variables become operands.

    stretch = Stretch(r)
    ...  # operations are recorded as usual
    outline = stretch.cut(results)
    args = outline.subgraph(r, outline.free), *outline.free
    parts = add_call(r, operator, args, {}, [outline], [[node] for node in results])

The subgraph holds copies. The nodes that were cut still answer for their sizes, but no later node
may use one: the caller points each tensor that lives on at its part.
"""

from __future__ import annotations

import operator
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from magneto._record.values import Value
from magneto._trace.graph import BY_VALUES, FIXED, FUNCTION, INPUT, SUBGRAPH, Graph, Node, map_nodes

if TYPE_CHECKING:
    from magneto._record.recorder import Recorder


@dataclass(eq=False)
class Outline:
    parameters: list[Node]
    nodes: list[Node]
    outputs: list[Node]
    free: list[Node]  # what it uses of the enclosing graph, in the order of first use
    written: list[int]  # the storages that were first written in it
    writes: bool
    may_fail: bool
    is_random: bool
    _substitutes: dict[Node, Any] = field(default_factory=dict)

    def substitute(self, free: Node, other: Any) -> None:
        """`other` is a constant, or a new node that comes first and whose operands are free."""
        if free in self.free:
            self._substitutes[free] = other
            self.free.remove(free)
            if type(other) is Node:
                self.nodes.insert(0, other)
                map_nodes(other.args, self.free.append)

    def graph(self, operands: Sequence[Node], gives_tuple: bool = True) -> Graph:
        """It takes its parameters and then `operands`, which must include all of `free`."""
        copies: dict[Node, Node] = {}
        inputs = []
        for node in (*self.parameters, *operands):
            inputs.append(copy := Node(INPUT, None, variance=node.variance))
            copy.result = node.result
            copies.setdefault(node, copy)

        def copy_of(node: Node) -> Any:
            other = self._substitutes.get(node, node)
            return copies[other] if type(other) is Node else other

        for node in self.nodes:
            args, kwargs = map_nodes((node.args, node.kwargs), copy_of)
            copies[node] = Node(node.kind, node.target, args, kwargs, node.scope, node.variance)
            copies[node].result = node.result
        nodes, outputs = ([copies[node] for node in each] for each in (self.nodes, self.outputs))
        return Graph(inputs, nodes, outputs, gives_tuple)

    def subgraph(self, r: Recorder, operands: Sequence[Node], gives_tuple: bool = True) -> Node:
        """Adds the node that holds `graph(operands)`."""
        return r.graph.add(r, SUBGRAPH, self.graph(operands, gives_tuple), (), {}, FIXED)


class Stretch:
    """The nodes from now on. End it with `cut`, `drop` or `keep`, an inner one before an outer."""

    def __init__(self, r: Recorder) -> None:
        self._r, graph = r, r.graph
        self._outer_modes = graph.begin_own_modes(r)
        self.start = len(graph.nodes)
        self._parameters: list[Node] = []
        self._last_fallible, self._was_random = graph.last_fallible, graph.is_random
        self._outer_rebound, graph.rebound = graph.rebound, []
        graph.is_random = False

    def parameter(self, result: Any, like: Node | None = None) -> Node:
        """An argument that the operator itself supplies, with the sizes of `like` if given."""
        node = Node(INPUT, None, variance=like.variance if like else FIXED)
        node.result = result
        if like:
            self._r.graph.sized_like[node] = [like]
        self._parameters.append(node)
        return node

    def keep(self) -> None:
        """Leaves the nodes where they are."""
        rebound = self._end()
        if self._outer_rebound is not None:
            self._outer_rebound += rebound

    def drop(self) -> None:
        """As if the nodes had never been added."""
        self._remove(hoists=False)
        self._r.graph.is_random = self._was_random

    def cut(self, outputs: Sequence[Node]) -> Outline:
        """Arithmetic on the enclosing graph's numbers stays there."""
        graph = self._r.graph
        may_fail = graph.last_fallible != self._last_fallible
        is_random, writers = graph.is_random, len(graph.writers)
        nodes, written = self._remove(hoists=True)
        used: dict[Node, None] = {}
        map_nodes([[(node.args, node.kwargs) for node in nodes], list(outputs)], used.setdefault)
        own = {*nodes, *self._parameters}
        free = [node for node in used if node not in own]
        writes = len(graph.writers) < writers or bool(written)
        effects = written, writes, may_fail, is_random
        return Outline(self._parameters, nodes, list(outputs), free, *effects)

    def _end(self) -> list[tuple[Value, Node | None]]:
        graph = self._r.graph
        graph.end_own_modes(self._r, self._outer_modes)
        graph.is_random |= self._was_random
        rebound, graph.rebound = graph.rebound, self._outer_rebound
        return rebound or []

    def _remove(self, hoists: bool) -> tuple[list[Node], list[int]]:
        graph, start = self._r.graph, self.start
        rebound = self._end()
        stretch = graph.nodes[start:]
        del graph.nodes[start:]
        inner = set(self._parameters)
        for node in stretch:
            operands: list[Node] = []
            map_nodes(node.args, operands.append)
            is_number = node in graph.numbers
            if hoists and is_number and node.variance != BY_VALUES and inner.isdisjoint(operands):
                graph.nodes.append(node)
                continue
            inner.add(node)
            if is_number:
                graph.numbers[node].node = None  # it is worked out again if it is needed
        for tensor, before in reversed(rebound):
            if before not in inner:
                tensor.node = before
        written = [storage for storage, index in graph.writes.items() if index >= start]
        for storage in written:
            del graph.writes[storage]
        for index in range(start, start + len(stretch)):
            graph.places.pop(index, None)
        graph.last_fallible = self._last_fallible
        graph.fallible[:] = [node for node in graph.fallible if node not in inner]
        graph.writers[:] = [node for node in graph.writers if node not in inner]
        return [node for node in stretch if node in inner], written


def model(r: Recorder, sizes: list[Value], sources: list[Value]) -> Node:
    """For `add_call`: a node outside the graph, with sizes that were taken from these tensors."""
    node = Node(INPUT, None, variance=max(each.node.variance for each in sources if each.node))
    node.result = tuple(size.real for size in sizes), sources[0].real.dtype, sources[0].real.device
    r.graph.given_sizes[node] = sizes
    return node


def operands_of(outlines: Sequence[Outline]) -> list[Node]:
    """For subgraphs that must all take the same."""
    return list(dict.fromkeys(node for outline in outlines for node in outline.free))


def add_call(
    r: Recorder,
    target: Any,
    args: Sequence[Any],
    kwargs: dict[str, Any],
    outlines: Sequence[Outline],
    models: Sequence[list[Node]],
) -> list[Node]:
    """Adds an operator that runs the outlines and gives a tuple. Gives a node for each part.

    A part has the metadata of its first model, and the sizes on which all its models agree.
    """
    graph = r.graph
    variances = [_variance(each) for each in models]
    inner = (node.variance for outline in outlines for node in outline.nodes)
    call = graph.add(r, FUNCTION, target, args, kwargs, max((FIXED, *variances, *inner)))
    call.result = [each[0].result for each in models]
    graph.sized_like[call] = []
    index = len(graph.nodes) - 1
    if may_fail := any(outline.may_fail for outline in outlines):
        graph.last_fallible = index
    if any(outline.writes for outline in outlines):
        graph.writers.append(call)
    if may_fail:
        graph.fallible.append(call)
    for storage in (storage for outline in outlines for storage in outline.written):
        graph.writes.setdefault(storage, index)
    parts = []
    for position, (each, variance) in enumerate(zip(models, variances, strict=True)):
        parts.append(
            part := graph.add(r, FUNCTION, operator.getitem, (call, position), {}, variance)
        )
        part.result, graph.sized_like[part] = each[0].result, each
    return parts


def _variance(models: list[Node]) -> int:
    if any(model.result != models[0].result for model in models):
        return BY_VALUES
    return max(model.variance for model in models)
