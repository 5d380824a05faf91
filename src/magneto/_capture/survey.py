"""Runs a recording on fake tensors, to learn its sizes and what they must meet."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import fx

from magneto._export.dims import Axis, Rules
from magneto._export.forms import Leaf
from magneto._export.places import Line
from magneto._export.proving import Prover
from magneto._export.translation import Captured
from magneto._torch import capture_tracing as tracing
from magneto._torch.capture_tracing import Fakes, Layout


def tensors_of(captured: Captured) -> dict[str, torch.Tensor]:
    """The parameters, buffers and constants that the graph uses."""
    names = (str(node.target) for node in captured.graph.find_nodes(op="get_attr"))
    held = {name: operator.attrgetter(name)(captured.root) for name in names}
    return {name: value for name, value in held.items() if isinstance(value, torch.Tensor)}


class FakeRun(Prover):
    """`state` has the fakes that stand for the model's tensors."""

    _checks_floats = False  # every condition on the inputs is checked before the graph

    def __init__(
        self, captured: Captured, rules: Rules, leaves: Sequence[Leaf], state: dict[str, Any]
    ) -> None:
        super().__init__(captured, rules, leaves)
        self.state = state

    def get_attr(self, target: Any, args: Any, kwargs: Any) -> Any:
        return self.state[target] if target in self.state else self.fetch_attr(target)


class Survey(FakeRun):
    def __init__(
        self, captured: Captured, rules: Rules, leaves: Sequence[Leaf], fakes: Fakes
    ) -> None:
        state = {name: fakes.like(tensor) for name, tensor in tensors_of(captured).items()}
        super().__init__(captured, rules, leaves, state)
        self.fakes = fakes
        self.symbols: dict[Axis, Any] = {}
        self.inputs = [self._fake(at, leaf.value, rules) for at, leaf in enumerate(leaves)]
        self.values: dict[fx.Node, Any] = {}
        self.by_values: set[fx.Node] = set()  # what follows a size that tensor values decide
        self.conditions: list[tuple[Any, Line | None]] = []

    def _fake(self, index: int, value: Any, rules: Rules) -> Any:
        def number(dim: int | None, size: Any) -> Any:
            if (axis := Axis(index, dim)) not in rules:
                return size
            made = self.fakes.symbol(f"input_{index}_{dim}", size, is_size=dim is not None)
            [self.symbols[axis]] = tracing.formulas_in(made)
            return made

        if not isinstance(value, torch.Tensor):
            return number(None, value)
        if not tracing.is_plain(value):
            return self.fakes.like(value)
        return self.fakes.tensor(Layout.of(value), [number(*e) for e in enumerate(value.shape)])

    def run_node(self, node: fx.Node) -> Any:
        self._note_conditions(None)  # the declared ones
        result = super().run_node(node)
        self._note_conditions(node.meta.get("line"))
        if node.op != "output":
            self.values[node] = tracing.snapshot(result)
        follows = not self.by_values.isdisjoint(node.all_input_nodes)
        if follows or tracing.depends_on_values(result):
            self.by_values.add(node)
        return result

    def _note_conditions(self, line: Line | None) -> None:
        self.conditions += [(each, line) for each in self.fakes.conditions(len(self.conditions))]
