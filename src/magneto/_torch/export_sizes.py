"""Reads from an exported program what it needs of the sizes of its inputs."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import sympy
import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind
from torch.utils._sympy.numbers import int_oo
from torch.utils._sympy.printers import PythonPrinter
from torch.utils._sympy.solve import try_solve

from magneto._torch.tensors import assert_number

SMALLEST_TRACED = 2  # torch takes a size of 0 or 1 for a constant

Axis = tuple[int, int | None]  # an input and its dimension, or None if it is an int
Namer = Callable[[int, int | None], str]


def user_inputs(program: ExportedProgram) -> list[torch.fx.Node]:
    nodes, specs = program.graph.find_nodes(op="placeholder"), program.graph_signature.input_specs
    return [
        node for node, spec in zip(nodes, specs, strict=True) if spec.kind is InputKind.USER_INPUT
    ]


class InputSizes:
    """The constants, ranges and relations that tracing has left on the sizes of the inputs."""

    def __init__(self, program: ExportedProgram) -> None:
        self._ranges = program.range_constraints
        self._sizes: dict[Axis, Any] = {}
        for index, node in enumerate(user_inputs(program)):
            value = node.meta.get("val")
            if isinstance(value, torch.Tensor):
                self._sizes |= {
                    (index, dim): formula_of(size) for dim, size in enumerate(value.shape)
                }
            elif type(value) is int or isinstance(value, torch.SymInt):
                self._sizes[index, None] = formula_of(value)
        self._axes = {formula: axis for axis, formula in reversed(self._sizes.items())}
        assertions = program.graph.find_nodes(op="call_function", target=assert_number)
        values = (
            node.all_input_nodes[0].meta.get("val") for node in assertions if node.all_input_nodes
        )
        asserted = (each.node.expr for each in values if isinstance(each, torch.SymBool))
        self.conditions = [
            each
            for each in asserted
            if each.free_symbols and each.free_symbols <= self._axes.keys()
        ]

    def axes_in(self, condition: Any) -> list[Axis]:
        return sorted(map(self._axes.__getitem__, condition.free_symbols), key=str)

    def text_of(self, condition: Any, name: Namer) -> str:
        names = {each: sympy.Symbol(name(*self._axes[each])) for each in condition.free_symbols}
        with sympy.evaluate(False):
            return str(PythonPrinter().doprint(condition.xreplace(names)))

    def violation(self, values: Sequence[Any], name: Namer) -> tuple[str, str, str] | None:
        """The path of a size that does not fit, what was expected, and what it is."""
        known: dict[Any, Any] = {}
        sources: dict[Any, str] = {}
        for axis, formula in sorted(self._sizes.items(), key=lambda each: not _is_simple(each[1])):
            size = values[axis[0]] if axis[1] is None else values[axis[0]].shape[axis[1]]
            if type(formula) is int:
                if size != formula:
                    return name(*axis), str(formula), str(size)
                continue
            if unknown := formula.free_symbols - known.keys():
                symbol = unknown.pop()
                solved = (
                    None if unknown else try_solve(sympy.Eq(formula.xreplace(known), size), symbol)
                )
                if formula is symbol or (solved and solved[1].is_Integer):
                    known[symbol] = sympy.Integer(size) if formula is symbol else solved[1]  # type: ignore[index]
                    sources[symbol] = f"{name(*axis)} is {size}"
            elif (expected := formula.xreplace(known)) != size:
                causes = " and ".join(sorted(sources[each] for each in formula.free_symbols))
                return name(*axis), f"{expected}, as {causes}", str(size)
            if limit := self._broken_limit(formula, size):
                return name(*axis), limit, str(size)
        for condition in self.conditions:
            if condition.xreplace(known) == sympy.false:
                axes = self.axes_in(condition)
                found = tuple(known[self._sizes[axis]] for axis in axes)
                paths = ", ".join(name(*axis) for axis in axes)
                return paths, self.text_of(condition, name), str(found)
        return None

    def _broken_limit(self, formula: Any, size: int) -> str | None:
        limits = self._ranges.get(formula) if formula.is_Symbol else None
        if limits and limits.lower > SMALLEST_TRACED and size < limits.lower:
            return f"at least {limits.lower}"
        return (
            f"at most {limits.upper}"
            if limits and limits.upper is not int_oo and size > limits.upper
            else None
        )


def formula_of(size: Any) -> Any:
    found = size.node.expr if isinstance(size, torch.SymInt) else size
    return int(found) if isinstance(found, sympy.Integer) else found


def _is_simple(formula: Any) -> bool:
    return type(formula) is int or bool(formula.is_Symbol)
