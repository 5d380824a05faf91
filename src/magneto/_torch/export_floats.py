"""Conditions on sizes that have a float in them, as `int(0.5 * n) > 1` does.

torch's tracing takes them for granted like any other, and then leaves them out of the program.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable
from typing import Any

import sympy
import torch
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols
from torch.utils._sympy import functions

from magneto._torch import shapes, tensors

_SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)
_OPERATORS: dict[Any, Any] = shapes.OPERATORS | {
    sympy.Not: torch.sym_not,
    sympy.Max: torch.sym_max,
    sympy.Min: torch.sym_min,
    functions.Max: torch.sym_max,
    functions.Min: torch.sym_min,
    functions.ToFloat: torch.sym_float,
    functions.TruncToInt: math.trunc,
}


def has_floats(number: Any) -> bool:
    return isinstance(number, _SYMBOLIC) and _has_floats(number.node.expr)


def _has_floats(formula: Any) -> bool:
    parts = sympy.preorder_traversal(formula)
    return any(isinstance(part, sympy.Expr) and not part.is_integer for part in parts)


def check_when_run(holds: Any, message: str) -> None:
    tensors.assert_true(torch.scalar_tensor(holds, dtype=torch.bool, device="cpu"), message)


class Dropped:
    """Those that torch's own inference of sizes has relied on."""

    def __init__(self, sizes: Iterable[Any]) -> None:
        self._env: Any = None
        self._traced: dict[Any, Any] = {}  # the numbers that the graph has, by their formulas
        self._seen: set[Any] = set()
        for size in sizes:
            self.note(size)

    def note(self, number: Any) -> None:
        if isinstance(number, _SYMBOLIC):
            self._env = number.node.shape_env
            self._traced.setdefault(number.node._expr, number)

    def take(self) -> list[Any]:
        """The new ones, each traced as a bool."""
        if self._env is None:
            return []
        deferred = self._env.deferred_runtime_asserts.get(None, ())
        new = [each.expr for each in (*self._env.guards, *deferred) if each.expr not in self._seen]
        self._seen.update(new)
        return [self._trace(e) for e in new if _has_floats(e) and not free_unbacked_symbols(e)]

    def _trace(self, formula: Any) -> Any:
        if formula in self._traced:
            return self._traced[formula]
        if formula.is_Number:
            return int(formula) if formula.is_Integer else float(formula)
        function, operands = _OPERATORS[type(formula)], list(map(self._trace, formula.args))
        return function(*operands) if len(operands) == 1 else functools.reduce(function, operands)
