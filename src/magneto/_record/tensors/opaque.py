"""Functions that go into the graph whole, and whose Python only the backend traces.

A backend keeps their tensor operations and nothing else. So the one run that a recording makes is
watched, and the call is a break if it turns out to do more.
"""

from __future__ import annotations

import random
import sys
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import torch

from magneto._record import pure, sequences, stops
from magneto._record.stops import Stop, name_of
from magneto._record.tensors import operations
from magneto._record.tensors.operands import AS_THEY_ARE
from magneto._record.values import NUMBER_TYPES, Arguments, Keywords, Value
from magneto._torch import ambient, dispatch, tensors
from magneto._trace.graph import BY_INPUT_SIZES, FUNCTION, map_nodes

if TYPE_CHECKING:
    from magneto._record.recorder import Recorder

_SEQUENCES = (list, tuple, torch.Size)
_LEAVES = {*operations.PLAIN_TENSORS, *NUMBER_TYPES, *AS_THEY_ARE}


def suits(r: Recorder, callee: Value, args: Arguments, kwargs: Keywords) -> bool:
    leaves = list(_leaves(r, [*args, *kwargs.values()]))
    has_tensor = any(type(leaf.real) in operations.PLAIN_TENSORS for leaf in leaves)
    return has_tensor and _objection(r, callee, leaves) is None


def call(r: Recorder, callee: Value, args: Arguments, kwargs: Keywords) -> Value:
    name, operands = name_of(callee.real), [*args, *kwargs.values()]
    leaves = list(_leaves(r, operands))
    if objection := _objection(r, callee, leaves):
        raise Stop(stops.NOT_ALLOWED, f"{name} {objection}")
    if r.hints.concrete:  # the backend has met a use of values, which may well be in here
        raise Stop(stops.VALUE_DEPENDENT, name)
    function = r.pin(callee)
    watcher = _Watcher(name, [each.real for each in operands])
    # With brackets, it is the name of none of torch's operations, for which there are rules.
    called = f"{name}()"
    result = operations.record(r, FUNCTION, function, function, called, args, kwargs, True, watcher)
    node = next(node for node in reversed(r.graph.nodes) if node.target is function)
    r.graph.last_fallible = len(r.graph.nodes)  # it may raise after a write of its own
    variances: list[int] = []
    map_nodes((node.args, node.kwargs), lambda operand: variances.append(operand.variance))
    if BY_INPUT_SIZES in variances and not r.is_export:
        r.graph.guard_sizes_suit(r, node)  # other sizes may give it other results
    return result


def _leaves(r: Recorder, operands: Arguments) -> Iterator[Value]:
    for value in operands:
        kind = r.type_of(value)
        if kind in _SEQUENCES:
            yield from _leaves(r, sequences.values(r, value))
        elif kind is slice:
            yield from _leaves(r, pure.slice_parts(r, value))
        else:
            yield value


def _objection(r: Recorder, callee: Value, leaves: list[Value]) -> str | None:
    if not issubclass(type(getattr(callee.real, "__name__", None)), str):
        return "has no __name__"
    if r.modes.mode_is_active():
        return "is called under a __torch_function__ mode"
    kinds = (type(leaf.real) for leaf in leaves)
    return next((f"is given a {kind.__name__}" for kind in kinds if kind not in _LEAVES), None)


class _Watcher(dispatch.ClosedProbe):
    def __init__(self, name: str, operands: list[Any]) -> None:
        self._name, self._given = name, operands
        self._items = _flat(operands)
        self._state = ambient.current(), _generator_states()
        super().__init__([each for each in self._items if isinstance(each, torch.Tensor)])

    def check(self, result: Any) -> None:
        self.may_fail = True
        if objection := self._objection(result):
            raise Stop(stops.NOT_ALLOWED, f"{self._name} {objection}")

    def _objection(self, result: Any) -> str | None:
        parts = [each for each in _flat([result]) if each is not None]
        for part in parts:
            if type(part) not in operations.PLAIN_TENSORS or not tensors.is_ordinary(part):
                return f"returns a {type(part).__name__}"
        if not parts and not self.written:
            return "returns no tensor"
        if self.uses_others or not all(map(self.knows, parts)):
            return "uses a tensor that is not among its arguments"
        if list(map(id, self._items)) != list(map(id, _flat(self._given))):
            return "changes a list that it is given"
        if self._state[0] != ambient.current():
            return "leaves one of torch's modes switched"
        if self._state[1] != _generator_states():
            return "draws from Python's or NumPy's generator"
        return None


def _flat(items: Any) -> list[Any]:
    flat = []
    for item in items:
        is_sequence = issubclass(type(item), (list, tuple))
        flat += _flat(item) if is_sequence else [item]
    return flat


def _generator_states() -> tuple[Any, ...]:
    numpy = sys.modules.get("numpy.random")
    return random.getstate(), numpy and (numpy.get_state()[1].tobytes(), numpy.get_state()[2])
