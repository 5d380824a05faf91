"""Some of a graph's nodes as a graph of their own. What they used of the others is an input."""

from __future__ import annotations

import operator
from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, fx

from magneto._backends import GraphInput
from magneto._debug.outcomes import sandbox
from magneto._debug.snapshots import Snapshot
from magneto._torch import interception

_NUMBERS = (bool, int, float, complex)
_CONSTANTS = (*_NUMBERS, type(None), torch.Size, torch.dtype, torch.device)
_BOUND = object()  # a value that only its node can give, such as an open autocast block


class _Witness(fx.Interpreter):
    """Keeps what each node gave, at the time when it gave it."""

    def __init__(self, gm: fx.GraphModule) -> None:
        super().__init__(gm)
        self.values: dict[fx.Node, Any] = {}
        self.versions: list[tuple[fx.Node, Tensor, int]] = []

    def run_node(self, n: fx.Node) -> Any:
        value = super().run_node(n)
        if n.op != "output":
            self.values[n] = self._kept(n, value)
        return value

    def _kept(self, node: fx.Node, value: Any) -> Any:
        if isinstance(value, Tensor) and not interception.is_inside_transform(value):
            self.versions.append((node, value, interception.version_of(value)))
            if node.op == "placeholder":
                return None
            copy = Snapshot([value], ()).values()[0]
            return GraphInput(copy, value.requires_grad, value.is_leaf)
        if type(value) in _CONSTANTS:
            return value
        if isinstance(value, tuple | list) and value:
            return [self._kept(node, each) for each in value]
        return _BOUND


class Subject:
    """A graph that is to be shrunk. Making one runs it, on copies of its inputs."""

    def __init__(
        self, gm: fx.GraphModule, inputs: Sequence[GraphInput], snapshot: Snapshot
    ) -> None:
        self.gm = gm
        self.placeholders = list(gm.graph.find_nodes(op="placeholder"))
        self.calls = [node for node in gm.graph.nodes if node.op.startswith("call_")]
        witness = _Witness(gm)
        with sandbox():
            witness.run(*snapshot.tracked(snapshot.values()).inputs)
        self.values = witness.values
        self.written = {n for n, x, at in witness.versions if interception.version_of(x) != at}
        for node, described, value in zip(
            self.placeholders, inputs, snapshot.values(), strict=True
        ):
            self.values[node] = replace(described, example=value)

    def with_their_bonds(self, chosen: Collection[fx.Node]) -> set[fx.Node]:
        """A value that cannot be an input brings its node along, and that node's other users."""
        kept, pending = set(chosen), list(chosen)
        while pending:
            node = pending.pop()
            needed = [each for each in node.all_input_nodes if _is_bound(self.values[each])]
            if self.values[node] is _BOUND and node.op != "get_attr":
                needed += [each for each in node.users if each.op != "output"]
            pending += [each for each in needed if each not in kept]
            kept.update(needed)
        return kept


def _is_bound(value: Any) -> bool:
    return value is _BOUND or (type(value) is list and any(map(_is_bound, value)))


class Excerpt:
    """Unless `varying`, its sizes and numbers are the constants that they were in the run."""

    def __init__(self, subject: Subject, chosen: Collection[fx.Node], varying: bool) -> None:
        self._subject, self._varying = subject, varying
        self.graph = fx.Graph()
        self.inputs: list[GraphInput] = []
        self._made: dict[fx.Node, Any] = {}
        kept = subject.with_their_bonds([each for each in chosen if not self._is_constant(each)])
        nodes = [node for node in subject.gm.graph.nodes if node in kept]
        results = subject.gm.graph.output_node().all_input_nodes
        for node in nodes:
            for source in node.all_input_nodes:
                if source not in kept:
                    self._supply(source)
        for node in nodes:
            self._made[node] = self.graph.node_copy(node, self._made.__getitem__)
        outputs: list[fx.Node] = []
        for node in [*(n for n in results if n in kept), *(n for n in nodes if n not in results)]:
            if not kept.issuperset(node.users):
                outputs += self._results_of(node, self._made[node], subject.values[node])
        self.graph.output(tuple(outputs))

    @property
    def size(self) -> int:
        return sum(node.op.startswith("call_") for node in self.graph.nodes)

    def _is_constant(self, node: fx.Node) -> bool:
        sources = [self._subject.values[each] for each in node.all_input_nodes]
        return not self._varying and any(getattr(each, "is_float", False) for each in sources)

    def _supply(self, source: fx.Node) -> None:
        if source not in self._made:
            self._made[source] = self._stand_in(source, self._subject.values[source])

    def _stand_in(self, source: fx.Node, value: Any) -> Any:
        if type(value) is list:
            return [self._stand_in(source, each) for each in value]
        if type(value) is not GraphInput:
            return value
        if not self._varying and type(value.example) is int:
            return value.example
        dims = {}
        for dim, position in value.dynamic_dims.items() if self._varying else ():
            self._supply(holder := self._subject.placeholders[position])
            dims[dim] = list(self.graph.nodes).index(self._made[holder])
        written = value.written or source in self._subject.written
        self.inputs.append(replace(value, written=written, dynamic_dims=dims))
        placeholder = self.graph.placeholder(source.name)
        placeholder.target = placeholder.name
        return placeholder

    def _results_of(self, node: fx.Node, made: fx.Node, value: Any) -> list[fx.Node]:
        if type(value) is list:
            return [
                self.graph.call_function(operator.getitem, (made, index))
                for index, each in enumerate(value)
                if type(each) is GraphInput
            ]
        is_returned = any(user.op == "output" for user in node.users)
        return [made] if type(value) is GraphInput or (is_returned and value is not _BOUND) else []
