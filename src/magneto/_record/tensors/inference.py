"""Works out the sizes of intermediates in terms of those of the inputs, when Python asks.

A graph of torch calls is right for any sizes, so this runs only as far as sizes are read.
"""

from __future__ import annotations

import contextlib
import operator
from types import BuiltinFunctionType, FunctionType
from typing import TYPE_CHECKING, Any

import torch

from magneto._record.stops import Stop
from magneto._record.tensors.arithmetic import Arithmetic, as_value, plain, sample
from magneto._record.tensors.shape_rules import RULES, NoRule, Shape
from magneto._record.values import Value
from magneto._trace.graph import BY_VALUES, FIXED, METHOD, Node, map_nodes

if TYPE_CHECKING:
    from magneto._record.recorder import Recorder


class SizeInference:
    def __init__(self) -> None:
        self._inferred: dict[Node, Any] = {}  # a Shape, a list of them, or a number
        self._formulas: dict[Any, Value] = {}
        self._by_torch: dict[Any, Any] = {}  # like layers repeat the same inferences

    def sizes(self, r: Recorder, node: Node) -> list[Value | None]:
        """None stands for a size that depends on tensor values."""
        self._infer_ancestors(r, node)
        return [None if size is None else as_value(size) for size in self._inferred[node]]

    def guard_success(self, r: Recorder, nodes: list[Node]) -> bool:
        """Guards all that these nodes need of sizes, up to one for which that cannot be had."""
        return all(self._guard_success(r, node) for node in nodes)

    def _guard_success(self, r: Recorder, node: Node) -> bool:
        if node in r.graph.sized_like:
            return self._is_part(node)
        if node.variance == FIXED or node in r.graph.numbers:
            return True
        try:
            self._infer_ancestors(r, node)
            return self._is_part(node) or self._ask_torch(r, node) is not None
        except Stop:  # it needs a number that no guard can have, such as a random one
            return False

    def find_forced_sizes(self, r: Recorder, nodes: list[Node]) -> None:
        """Lets marks object to a size that an operation forces, though Python never read it."""
        for node in nodes:
            if node in r.graph.sized_like:
                continue
            if node.variance != FIXED and node not in r.graph.numbers and not self._is_part(node):
                r.graph.dynamic.blamed = node.scope
                with contextlib.suppress(Stop):  # as in `_guard_success`
                    self._infer_ancestors(r, node)
                    self._ask_torch(r, node, only_equalities=True)

    def _infer_ancestors(self, r: Recorder, last: Node) -> None:
        pending = [last]
        while pending:
            node = pending[-1]
            missing: list[Node] = []
            if node not in self._inferred and node.variance != FIXED:
                if (known := self._known_outright(r, node)) is not None:
                    self._inferred[node] = known
            if node not in self._inferred and node.variance != FIXED:
                models = r.graph.sized_like.get(node)
                map_nodes((node.args, node.kwargs) if models is None else models, missing.append)
                missing = [each for each in missing if each not in self._inferred]
            if missing:
                pending += missing
            elif pending.pop() not in self._inferred:
                self._inferred[node] = self._infer(r, node)

    def _known_outright(self, r: Recorder, node: Node) -> Any:
        """Its sizes, if there is a way to have them without those of its operands."""
        return None

    def _is_part(self, node: Node) -> bool:
        return node.target is operator.getitem and type(node.args[0].result) is list

    def _infer(self, r: Recorder, node: Node) -> Any:
        if node in r.graph.numbers:
            number = r.graph.numbers[node]
            if type(number.real) is not int:
                return number.real  # it is given only where it has no bearing on sizes
            return plain(number) if number.step else None
        if node.variance == FIXED:
            return _as_recorded(node.result)
        if node in r.graph.sources:
            return Shape(map(plain, r.graph.sources[node].sizes))  # type: ignore[union-attr]
        if node in r.graph.given_sizes:
            sizes = r.graph.given_sizes[node]
            return Shape(plain(size) if size.fixed or size.step else None for size in sizes)
        if node in r.graph.sized_like:
            return self._common_shape(r, node)
        if self._is_part(node):
            return self._inferred[node.args[0]][node.args[1]]
        for infer in (self._apply_rule, self._ask_torch):
            found = infer(r, node)
            if found is not None and _agrees(found, node.result):
                return found
        if node.variance == BY_VALUES:
            return _unknown(node.result)
        r.graph.specialise(r)
        return _as_recorded(node.result)

    def _common_shape(self, r: Recorder, node: Node) -> Any:
        shapes = [self._operand(model) for model in r.graph.sized_like[node]]
        if not shapes or type(node.result) is not tuple:
            return _unknown(node.result)
        a = Arithmetic(r, self._formulas)
        return Shape(
            first
            if first is not None
            and all(size is not None and a.holds(operator.eq, first, size) for size in others)
            else None
            for first, *others in zip(*shapes, strict=True)
        )

    def _operand(self, node: Node) -> Any:
        """With any size that has been pinned since as a plain int."""
        found = self._inferred[node]
        if type(found) is Shape:
            return Shape(plain(size) if isinstance(size, Value) else size for size in found)
        return plain(found) if isinstance(found, Value) else found

    def _apply_rule(self, r: Recorder, node: Node) -> Any:
        is_method = node.kind == METHOD
        name = node.target if is_method else getattr(node.target, "__name__", "")
        is_torch = is_method or isinstance(node.target, (BuiltinFunctionType, FunctionType))
        if node.variance == BY_VALUES or "out" in node.kwargs or not is_torch:
            return None
        args, kwargs = map_nodes((node.args, node.kwargs), self._operand)
        if node.target is torch.nn.functional.embedding and len(args) >= 2:
            return Shape((*args[0], args[1][-1]))
        if is_method and name in _IN_PLACE:
            return args[0]
        try:
            return RULES[name](Arithmetic(r, self._formulas), *args, **kwargs)
        except (NoRule, KeyError, TypeError):  # a form that the rule does not take
            return None

    def _ask_torch(self, r: Recorder, node: Node, only_equalities: bool = False) -> Any:
        """The inference is about variables by their order, so it serves other nodes too."""
        from magneto._torch import shapes

        a, variables = Arithmetic(r, self._formulas), list[Value]()

        def number(size: Any) -> Any:
            if not isinstance(size, Value):
                return size
            if size.real < 2:
                return size.real if only_equalities else r.pin(size)
            if not only_equalities:
                a.holds(operator.ge, size, 2)
            if size not in variables:
                variables.append(size)
            return shapes.Variable(variables.index(size))

        def describe(operand: Node) -> _Described:
            found = self._operand(operand)
            if type(found) is Shape:
                return _Described(tuple(map(number, found)), *operand.result[1:])
            return _Described(number(found), None, None)

        def evaluate(formula: Any) -> Any:
            if type(formula) is shapes.Variable:
                return variables[formula.index]
            if type(formula) is shapes.Formula:
                first, *rest = map(evaluate, formula.operands)
                for operand in rest:
                    first = a.apply(formula.function, first, operand)
                return first if rest else a.apply(formula.function, first)
            return (
                type(formula)(map(evaluate, formula)) if type(formula) in (Shape, list) else formula
            )

        arguments = map_nodes((node.args, node.kwargs), describe)
        samples = [variable.real for variable in variables]
        key = node.target, repr(arguments), *samples
        if key not in self._by_torch:
            self._by_torch[key] = _run_on_fakes(node, arguments, samples)
        if self._by_torch[key] is None:
            return None
        result, conditions = self._by_torch[key]
        if only_equalities:
            conditions = [c for c in conditions if getattr(c, "function", None) is operator.eq]
        holding = [r.pin(as_value(evaluate(condition))) for condition in conditions]
        return (() if result is None else evaluate(result)) if all(holding) else None


_WRITES = "add sub mul div copy fill zero masked_fill clamp index_copy scatter"
_IN_PLACE = frozenset(f"{name}_" for name in _WRITES.split())


class _Described:
    """A tensor's sizes, or with no dtype a number, in terms of variables."""

    def __init__(self, sizes: Any, dtype: Any, device: Any) -> None:
        self.sizes, self.dtype, self.device = sizes, dtype, device

    def __repr__(self) -> str:
        return f"<{self.sizes} {self.dtype} {self.device}>"


def _run_on_fakes(node: Node, arguments: Any, samples: list[int]) -> tuple[Any, list[Any]] | None:
    from magneto._torch import shapes

    inference = shapes.Inference(samples)

    def number(size: Any) -> Any:
        if size is None:
            return inference.new_unknown()
        return inference.symbols[size.index] if type(size) is shapes.Variable else size

    def stand_in(operand: _Described) -> Any:
        if operand.dtype is None:
            return number(operand.sizes)
        # With one floating type, it does not matter whether autocast was on.
        dtype = torch.float32 if operand.dtype.is_floating_point else operand.dtype
        return torch.empty(list(map(number, operand.sizes)), dtype=dtype, device=operand.device)

    def sizes_of(result: Any) -> Any:
        if isinstance(result, (tuple, list)):
            return list(map(sizes_of, result))
        return (
            Shape(map(inference.size, result.shape)) if isinstance(result, torch.Tensor) else None
        )

    try:
        with inference.running():
            args, kwargs = map_nodes(arguments, stand_in, _Described)
            function = getattr(torch.Tensor, node.target) if node.kind == METHOD else node.target
            return sizes_of(function(*args, **kwargs)), inference.conditions()
    except Exception:
        return None


def _as_recorded(result: Any) -> Any:
    if type(result) is list:
        return list(map(_as_recorded, result))
    return Shape(result[0]) if type(result) is tuple else result


def _unknown(result: Any) -> Any:
    if type(result) is list:
        return list(map(_unknown, result))
    return Shape([None] * len(result[0])) if type(result) is tuple else None


def _agrees(found: Any, result: Any) -> bool:
    """The real operation has the last word on whether an inference is right."""
    if type(result) is list:
        same_count = type(found) is list and len(found) == len(result)
        return same_count and all(map(_agrees, found, result))
    if type(result) is not tuple:
        return True
    return (
        type(found) is Shape
        and len(found) == len(result[0])
        and all(
            size is None or sample(size) == real
            for size, real in zip(found, result[0], strict=True)
        )
    )
