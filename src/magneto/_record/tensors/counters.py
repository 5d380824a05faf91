"""The scalars that torch's optimizers keep on the CPU, such as the count of steps.

An optimizer updates one, reads it back and does Python arithmetic on it. Here the number is worked
out from the tensor's value at entry, so the graph gets only the results, as floats. If nothing else
in the graph uses the tensor, its updates leave the graph and become an effect.
"""

from __future__ import annotations

import collections
import operator
from typing import TYPE_CHECKING, Any

import torch

from magneto._record.tensors import inputs
from magneto._record.values import Constant, Input, Value
from magneto._torch import optimizers, tensors
from magneto._trace import steps
from magneto._trace.graph import Node, map_nodes

if TYPE_CHECKING:
    from magneto._record.recorder import Recorder

_UPDATES: dict[Any, Any] = dict.fromkeys((operator.iadd, torch._foreach_add_), operator.add)
_UPDATES |= dict.fromkeys((operator.imul, torch._foreach_mul_), operator.mul)


def number_in(r: Recorder, tensor: Value) -> Value | None:
    """What `tensor.item()` gives now, if that can be known before the graph runs."""
    tensor = inputs.inspect(r, tensor)
    if type(tensor) is not Input:
        return None
    counters = _scanned(r)
    counter = counters.of(tensor.content.node)
    return counter.number(r, counters.entries) if counter and counters.is_alone(counter) else None


def hoist_updates(r: Recorder) -> None:
    counters = _scanned(r)
    moving = {each for each in counters.by_node.values() if each and counters.is_alone(each)}
    while staying := {  # an update moves whole, or not at all
        counter
        for members in counters.updates.values()
        if not moving.issuperset(members)
        for counter in moving.intersection(members)
    }:
        moving -= staying
    r.graph.hoisted |= {node for node, members in counters.updates.items() if members[0] in moving}
    by_value: dict[tuple[Value, torch.dtype], list[Value]] = {}
    for counter in dict.fromkeys(counters.by_node.values()):
        if counter in moving and counter and counter.changes:
            r.graph.side_inputs[counter.source.node] = None
            key = counter.number(r, counters.entries), counter.tensor.real.dtype
            by_value.setdefault(key, []).append(counter.tensor)
    earlier, r.effects[:] = list(r.effects), []
    for (number, _), group in by_value.items():
        r.effect(optimizers.fill_all, number, *group)
    r.effects += earlier


class _Counter:
    def __init__(self, source: inputs.TensorInput, tensor: Value) -> None:
        self.source, self.tensor = source, tensor
        self.changes: list[tuple[Any, Value]] = []
        self.is_disturbed = False  # another kind of node uses it
        self._entry: Value | None = None

    def number(self, r: Recorder, entries: dict[Any, Value]) -> Value:
        number, dtype = self._entry or self._read_entry(r, entries), self.source.example.dtype
        for function, amount in self.changes:
            number = r.compute(optimizers.UPDATES[function], number, amount, Constant(dtype))
        return number

    def _read_entry(self, r: Recorder, entries: dict[Any, Value]) -> Value:
        """Counters that go in step share one number, and so all that is computed from it."""
        source, item = self.source, tensors.TensorBase.item
        own = r.read(source.entry_value, steps.CALL, item, source.step)
        own.typed = own.varies = True
        key = repr(source.step.args[-1:]), own.real
        if (first := entries.setdefault(key, own)) is not own:
            r.guard(steps.EQUALS, own.step, first.step)
        r.graph.side_inputs[source.node] = None
        self._entry = first
        return first


class _Counters:
    def __init__(self) -> None:
        self.by_node: dict[Node, _Counter | None] = {}  # inputs, and results that are those again
        self.updates: dict[Node, list[_Counter]] = {}  # with the nodes that only serve them
        self.entries: dict[Any, Value] = {}
        self._values: dict[Node, Value] = {}
        self._storages: collections.Counter[int] = collections.Counter()
        self._nodes_seen = 0

    def of(self, node: Node) -> _Counter | None:
        if node not in self.by_node and (tensor := self._values.get(node)):
            is_scalar = tensor.content.entry_value is not None
            self.by_node[node] = _Counter(tensor.content, tensor) if is_scalar else None
        return self.by_node.get(node)

    def is_alone(self, counter: _Counter) -> bool:
        storage = tensors.storage_id(counter.source.example)
        return not counter.is_disturbed and self._storages[storage] == 1

    def scan(self, r: Recorder) -> None:
        for tensor in r.graph.outside_tensors[len(self._values) :]:
            self._values[tensor.content.node] = tensor
            self._storages[tensors.storage_id(tensor.content.example)] += 1
        for node in r.graph.nodes[self._nodes_seen :]:
            if not self._note_update(r, node):
                map_nodes((node.args, node.kwargs), self._disturb)
        self._nodes_seen = len(r.graph.nodes)

    def _disturb(self, node: Node) -> None:
        for counter in filter(None, [self.of(node), *self.updates.get(node, ())]):
            counter.is_disturbed = True

    def _note_update(self, r: Recorder, node: Node) -> bool:
        if node.target is operator.getitem and type(node.args[0].result) is list:
            if members := self.updates.get(node.args[0]):
                self.by_node[node] = members[node.args[1]]
                self.updates[node] = [members[node.args[1]]]
            return bool(members)
        if node.target not in _UPDATES or not optimizers.is_own_code(node.scope):
            return False
        if len(node.args) != 2 or node.kwargs not in ({}, {"alpha": 1}):
            return False
        targets, given = node.args
        targets = targets if type(targets) in (list, tuple) else [targets]
        operands = given if type(given) in (list, tuple) else [given] * len(targets)
        counters = list(filter(None, map(self.of, targets)))
        amounts = list(filter(None, (_early_number(r, operand) for operand in operands)))
        if not 0 < len(counters) == len(amounts) == len(targets):
            return False
        for counter, amount in zip(counters, amounts, strict=True):
            counter.changes.append((_UPDATES[node.target], amount))
        self.updates[node] = counters
        if type(node.result) is tuple:
            self.by_node[node] = counters[0]
        for operand in operands:
            if type(operand) is Node and operand.target is torch.tensor:
                self.updates[operand] = counters
        return True


def _early_number(r: Recorder, operand: Any) -> Value | None:
    if type(operand) is Node and operand.target is torch.tensor and operand.args == (1.0,):
        return Constant(1.0)  # which the foreach forms make for the purpose
    if type(operand) is not Node:
        return Constant(operand) if type(operand) in (int, float) else None
    number = r.graph.numbers.get(operand)
    return number if type(number) is Input else None


def _scanned(r: Recorder) -> _Counters:
    counters: _Counters = r.memo.get(_Counters) or r.memo.setdefault(_Counters, _Counters())
    counters.scan(r)
    return counters
