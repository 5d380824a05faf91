"""Works out the sizes of intermediates in terms of those of the inputs, when Python asks.

A graph of torch calls is right for any sizes, so this runs only as far as sizes are read.
"""

from __future__ import annotations

import functools
import operator
from typing import TYPE_CHECKING, Any

import torch

from magneto._record.values import Constant, Value
from magneto._torch import shapes
from magneto._trace.graph import BY_VALUES, FIXED, INPUT, METHOD, Node, map_nodes

if TYPE_CHECKING:
    from magneto._record.recorder import Recorder


class _Shape(tuple[Any, ...]):
    """Tells a tensor's sizes from a tuple of results."""


class SizeInference:
    def __init__(self) -> None:
        self._torch = shapes.ShapeInference()
        self._inferred: dict[Node, Any] = {}
        self._by_signature: dict[Any, Any] = {}  # like layers repeat the same inferences
        self._values: dict[Any, Value] = {}  # by expression

    def sizes(self, r: Recorder, node: Node) -> list[Value | None]:
        """None stands for a size that depends on tensor values."""
        self._infer_ancestors(r, node)
        try:
            return [
                None
                if shapes.depends_on_values(size)
                else self._value(r, shapes.expression_of(size))
                for size in self._inferred[node]
            ]
        except shapes.Inexpressible:
            r.graph.specialise(r)
            known = node.variance != BY_VALUES
            return [Constant(size) if known else None for size in node.result[0]]

    def cover(self, r: Recorder, nodes: list[Node]) -> None:
        for node in list(nodes):
            self._infer_ancestors(r, node)

    def _guard_assumptions(self, r: Recorder, node: Node) -> None:
        r.graph.dynamic.blamed = node.scope
        try:
            for guard in self._torch.take_new_guards():
                r.pin(self._value(r, guard))
        except shapes.Inexpressible:
            r.graph.specialise(r)
        finally:
            r.graph.dynamic.blamed = None

    def _value(self, r: Recorder, expression: Any) -> Value:
        if expression not in self._values:
            function, parts = shapes.take_apart(expression)
            if function is None:
                return Constant(parts)
            operands = [self._value(r, part) for part in parts]
            if len(operands) == 1:
                self._values[expression] = r.compute(function, *operands)
            else:
                self._values[expression] = functools.reduce(
                    functools.partial(r.compute, function), operands
                )
        return self._values[expression]

    def _infer_ancestors(self, r: Recorder, last: Node) -> None:
        pending = [last]
        while pending:
            node = pending[-1]
            missing: list[Node] = []
            if node not in self._inferred and node.variance != FIXED:
                map_nodes((node.args, node.kwargs), missing.append)
                missing = [each for each in missing if each not in self._inferred]
            if missing:
                pending += missing
            elif pending.pop() not in self._inferred:
                self._inferred[node] = self._infer(r, node)

    def _infer(self, r: Recorder, node: Node) -> Any:
        if node.variance == FIXED:
            return _as_recorded(node.result)
        if node.kind == INPUT:
            source = r.graph.sources[node]
            if isinstance(source, Value):
                return self._symbol(r, source)
            return _Shape(self._symbol(r, size) for size in source.sizes)
        if node.target is operator.getitem and type(self._inferred.get(node.args[0])) is list:
            return self._inferred[node.args[0]][node.args[1]]
        signature = node.target, repr(map_nodes((node.args, node.kwargs), self._summary))
        if (found := self._by_signature.get(signature)) is None:
            found = self._run(node)
            self._guard_assumptions(r, node)
        if found is not None and _agrees(found, node.result):
            if node.variance != BY_VALUES:
                self._by_signature[signature] = found
            return found
        if node.variance != BY_VALUES:
            r.graph.specialise(r)
            return _as_recorded(node.result)
        return self._unknown(node.result)

    def _symbol(self, r: Recorder, number: Value) -> Any:
        if number.fixed or number.real < 2:  # so small a sample would settle too much
            return r.pin(number)
        if number not in self._by_signature:
            r.pin(r.compute(operator.ge, number, Constant(1)))
            self._by_signature[number] = symbol = self._torch.new_symbol(number.real)
            self._values[shapes.original_symbol(symbol)] = number
        return self._by_signature[number]

    def _summary(self, node: Node) -> Any:
        found = self._inferred[node]
        return {0: found, 1: node.result[1:]} if type(found) is _Shape else {2: found}

    def _run(self, node: Node) -> Any:
        def stand_in(operand: Node) -> Any:
            found = self._inferred[operand]
            if type(found) is not _Shape:
                return found
            _, dtype, device = operand.result
            # With one floating type, it does not matter whether autocast was on.
            dtype = torch.float32 if dtype.is_floating_point else dtype
            return torch.empty(found, dtype=dtype, device=device)

        try:
            with self._torch.running():
                args, kwargs = map_nodes((node.args, node.kwargs), stand_in)
                if node.kind == METHOD:
                    return _sizes_of(getattr(args[0], node.target)(*args[1:], **kwargs))
                return _sizes_of(node.target(*args, **kwargs))
        except Exception:
            return None

    def _unknown(self, result: Any) -> Any:
        if type(result) is list:
            return [self._unknown(each) for each in result]
        if type(result) is tuple:
            return _Shape(self._torch.new_unknown() for _ in result[0])
        return self._torch.new_unknown() if type(result) is int else result


def _as_recorded(result: Any) -> Any:
    if type(result) is list:
        return list(map(_as_recorded, result))
    return _Shape(result[0]) if type(result) is tuple else result


def _sizes_of(result: Any) -> Any:
    if isinstance(result, (tuple, list)):
        return list(map(_sizes_of, result))
    return _Shape(result.shape) if isinstance(result, torch.Tensor) else result


def _agrees(found: Any, result: Any) -> bool:
    """The real operation has the last word on whether an inference is right."""
    if type(result) is list:
        return (
            type(found) is list and len(found) == len(result) and all(map(_agrees, found, result))
        )
    if type(result) is tuple:
        return type(found) is _Shape and _agrees(list(found), list(result[0]))
    return (
        type(result) is not int
        or shapes.depends_on_values(found)
        or shapes.recorded_value(found) == result
    )
