"""Finds the marked calls in a graph that can become calls of a subgraph, by running it on fakes."""

from __future__ import annotations

import itertools
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import GraphModule, Interpreter, Node

from magneto._backends.inputs import placeholders, require_grad
from magneto._backends.isolation import isolated
from magneto._torch import ambient, subgraphs
from magneto._torch.dispatch import Probe
from magneto._torch.history import nodes_behind
from magneto._torch.storages import storage_id

_SWITCHES = (ambient.set_grad_enabled, ambient.enter_autocast, ambient.exit_autocast)
_UNSEEN_EFFECTS = (*_SWITCHES, "requires_grad_", "detach_")  # no ATen write shows these
_ALIGNMENT = 16  # bytes; a kernel may assume it of an input if its example had it


@dataclass
class Use:
    """One marked call. Those with equal keys can share a subgraph."""

    nodes: list[Node]
    operands: list[Node]
    results: list[Node]
    constants: dict[Node, int]  # ints from outside that are the same on every run
    without_history: set[Node]  # results that need no gradient, though an operand does
    autocast: ambient.Autocast
    key: Hashable


def find_uses(gm: GraphModule, fakes: Sequence[Any]) -> list[Use]:
    survey = _Survey(gm, fakes)
    runs = itertools.groupby(gm.graph.nodes, lambda node: node.meta.get("region"))
    uses = (survey.use_of(list(run)) for region, run in runs if region is not None)
    return [use for use in uses if use is not None]


@dataclass
class _Step:
    """What running one node showed."""

    position: int
    grad: bool
    autocast: ambient.Autocast
    wanting_grad: set[Node]  # among its operands, before it ran
    probe: Probe


class _Survey:
    def __init__(self, gm: GraphModule, fakes: Sequence[Any]) -> None:
        self._inputs = placeholders(gm)
        self._steps: dict[Node, _Step] = {}
        self._last_write: dict[int | None, int] = {}  # by storage
        runner = Interpreter(gm, garbage_collect_values=False)
        self._values: dict[Node, Any] = runner.env
        with isolated(()), subgraphs.on_fakes():
            self._values.update(zip(self._inputs, map(_own_copy, fakes), strict=True))
            for node in gm.graph.nodes:
                if node.op not in ("placeholder", "output") and not self._run(runner, node):
                    break
        # What a result depends on is unknown after a stop, so anything that is used may count.
        ends = [
            value
            for node, value in self._values.items()
            if any(user not in self._steps for user in node.users)
        ]
        self._reached = set(
            nodes_behind(each.grad_fn for each in ends if isinstance(each, torch.Tensor))
        )

    def _run(self, runner: Interpreter, node: Node) -> bool:
        """False if what has been learnt of sizes and strides does not hold from here on."""
        wanting = {each for each in node.all_input_nodes if _wants_grad(self._values[each])}
        state = torch.is_grad_enabled(), ambient.autocast()
        step = _Step(len(self._steps), *state, wanting, Probe([], indexing=False))
        value = step.probe.run(runner.run_node, (node,), {})
        if step.probe.reshaped:
            self._steps.clear()  # The fakes no longer show what earlier nodes were given.
        if step.probe.reshaped or step.probe.reads_values:
            return False
        self._values[node], self._steps[node] = value, step
        self._last_write.update(dict.fromkeys(map(storage_id, step.probe.written), step.position))
        return True

    def use_of(self, run: list[Node]) -> Use | None:
        if not all(node in self._steps for node in run) or not (nodes := self._body_of(run)):
            return None
        inside = set(nodes)
        given = dict.fromkeys(n for node in nodes for n in node.all_input_nodes if n not in inside)
        constants = {node: value for node in given if type(value := self._values[node]) is int}
        operands = [node for node in given if node not in constants]
        results = [node for node in nodes if not inside.issuperset(node.users)]
        if not (self._can_cross(operands, results) and self._is_pure(nodes, operands, results)):
            return None
        first = self._steps[nodes[0]]
        wanting = {each for node in nodes for each in self._steps[node].wanting_grad}
        wanting &= set(operands) if first.grad else set()
        trains = bool(wanting)
        if trains and not self._keeps_gradients(first, operands, results):
            return None
        without_history = {node for node in results if not _wants_grad(self._values[node])}
        # A compiler drops a call that nothing needs, and would drop its draws with it.
        is_needed = trains and len(without_history) < len(results)
        if not is_needed and any(self._steps[node].probe.random for node in nodes):
            return None
        operands = [*self._symbol_inputs(operands), *operands]
        names: dict[Node, Hashable] = {node: _frozen(n, {}) for node, n in constants.items()}
        names |= {node: (Node, index) for index, node in enumerate(operands + nodes)}
        by_offset = any("as_strided" in str(node.target) for node in nodes)
        key = (
            tuple((_layout(self._values[node], by_offset), node in wanting) for node in operands),
            tuple((node.target, _frozen((node.args, node.kwargs), names)) for node in nodes),
            tuple(names[node] for node in results),
            first.grad,
            first.autocast,
        )
        detached = without_history if trains else set()
        return Use(nodes, operands, results, constants, detached, first.autocast, key)

    def _body_of(self, run: list[Node]) -> list[Node]:
        """Leaves out the caller's switches of mode, and the numbers that need nothing made here.

        A switch is recorded with the operation next to it, and a size where it is first used.
        """
        body: dict[Node, None] = {}
        for node in run:
            is_number = isinstance(self._values[node], int | torch.SymInt)
            if is_number and body.keys().isdisjoint(node.all_input_nodes):
                continue
            if body or node.target not in _SWITCHES:
                body[node] = None
        while body and next(reversed(body)).target in _SWITCHES:
            body.popitem()
        return list(body)

    def _can_cross(self, operands: list[Node], results: list[Node]) -> bool:
        """Whether the operator takes and gives such values."""
        given = [self._values[node] for node in operands]
        tensors = [value for value in given if not isinstance(value, torch.SymInt)]
        made = [self._values[node] for node in results]
        return bool(tensors and made) and all(map(subgraphs.is_plain_fake, tensors + made))

    def _is_pure(self, nodes: list[Node], operands: list[Node], results: list[Node]) -> bool:
        """Whether all that the nodes do is to give results, each in new memory of its own."""
        outside, made = self._storages(operands), self._storages(results)
        if len(made) < len(results) or made & outside:
            return False
        for node in nodes:
            written = self._steps[node].probe.written
            only_acts = self._values[node] is None and not written  # such as an assertion
            if only_acts or node.target in _UNSEEN_EFFECTS or node.op == "get_attr":
                return False
            if not outside.isdisjoint(map(storage_id, written)):
                return False
        return True

    def _keeps_gradients(self, first: _Step, operands: list[Node], results: list[Node]) -> bool:
        """The operator saves every operand, and gives zeros for a result that gets no gradient."""
        if any(
            self._last_write.get(each, -1) > first.position for each in self._storages(operands)
        ):
            return False
        made = [self._values[node] for node in results]
        return all(value.grad_fn in self._reached for value in made if value.requires_grad)

    def _storages(self, nodes: list[Node]) -> set[int | None]:
        return {storage_id(self._values[node]) for node in nodes} - {None}

    def _symbol_inputs(self, operands: list[Node]) -> list[Node]:
        """A subgraph cannot work a symbol out from a size such as `2 * n`."""
        wanted = subgraphs.symbols_in(self._values[node] for node in operands)
        return [
            node
            for node in self._inputs
            if isinstance(value := self._values[node], torch.SymInt)
            and subgraphs.expression_of(value) in wanted
            and node not in operands
        ]


def _own_copy(fake: Any) -> Any:
    """On the same storage, and free to gain a history or a version."""
    if not isinstance(fake, torch.Tensor):
        return fake
    copy = fake.data
    if fake.requires_grad:
        require_grad(copy, fake.is_leaf)
    return copy


def _wants_grad(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.requires_grad


def _layout(value: Any, by_offset: bool) -> Hashable:
    if isinstance(value, torch.SymInt):
        return subgraphs.expression_of(value)
    offset = value.storage_offset()
    if type(offset) is int and not by_offset:
        offset = offset * value.element_size() % _ALIGNMENT
    numbers = map(subgraphs.expression_of, (*value.shape, *value.stride(), offset))
    return value.dtype, value.device, *numbers


def _frozen(arg: Any, names: dict[Node, Hashable]) -> Hashable:
    """Unlike `==`, it tells 1 from 1.0 and from True, and 0.0 from -0.0."""
    if isinstance(arg, Node):
        return names[arg]
    if isinstance(arg, tuple | list):
        return type(arg), *(_frozen(item, names) for item in arg)
    if isinstance(arg, dict):
        return dict, *((name, _frozen(item, names)) for name, item in arg.items())
    if isinstance(arg, slice):
        return slice, _frozen((arg.start, arg.stop, arg.step), names)
    if isinstance(arg, int | float | complex | str | range | torch.device):
        return type(arg).__name__, repr(arg)
    return id(arg)
