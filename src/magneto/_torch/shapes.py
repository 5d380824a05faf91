"""Symbolic shape inference with fake tensors. Importing this imports sympy and Dynamo."""

from __future__ import annotations

import contextlib
import logging
import math
import operator
import sys
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import sympy
import torch
from torch._dynamo.source import ConstantSource
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv, free_unbacked_symbols
from torch.utils._sympy import functions

from magneto._torch import ambient

Size = Any  # an int or a SymInt

_OPERATORS: dict[Any, Callable[..., Any]] = {
    sympy.Add: operator.add,
    sympy.Mul: operator.mul,
    sympy.Pow: operator.pow,
    sympy.Mod: operator.mod,
    sympy.Max: max,
    sympy.Min: min,
    sympy.Eq: operator.eq,
    sympy.Ne: operator.ne,
    sympy.Lt: operator.lt,
    sympy.Le: operator.le,
    sympy.Gt: operator.gt,
    sympy.Ge: operator.ge,
    sympy.And: operator.and_,
    sympy.Or: operator.or_,
    sympy.Not: operator.not_,
    functions.FloorDiv: operator.floordiv,
    functions.CleanDiv: operator.floordiv,
    functions.Mod: operator.mod,
    functions.PythonMod: operator.mod,
    functions.Max: max,
    functions.Min: min,
    functions.PowByNatural: operator.pow,
    functions.IntTrueDiv: operator.truediv,
    functions.FloatTrueDiv: operator.truediv,
    functions.ToFloat: float,
    functions.TruncToInt: int,
    functions.FloorToInt: math.floor,
    functions.CeilToInt: math.ceil,
}


class Inexpressible(Exception):
    """The expression is not one that Python's own arithmetic gives."""


class ShapeInference:
    def __init__(self) -> None:
        self._env = ShapeEnv(duck_shape=False, specialize_zero_one=False)
        self._mode = FakeTensorMode(shape_env=self._env, allow_non_fake_inputs=True)
        self._guards_taken = 0
        self._symbols = 0

    def new_symbol(self, value: int) -> Size:
        """It is taken to be at least 1."""
        self._symbols += 1
        source = ConstantSource(f"size{self._symbols}")
        symbol = self._env.create_symbol(value, source, DimDynamic.DYNAMIC)
        self._env.constrain_symbol_range(symbol, 1, sys.maxsize - 1)
        return self._env.create_symintnode(symbol, hint=value, source=source)

    def new_unknown(self) -> Size:
        size = self._env.create_unbacked_symint()
        torch._check(size >= 0)
        return size

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        """Operations in here see only shapes. They may fail, and do so quietly."""
        plain = ambient.Ambient(*ambient.current())._replace(
            grad=False, inference=False, autocast=()
        )
        log = logging.getLogger("torch._subclasses.fake_tensor")
        was_disabled, log.disabled = log.disabled, True
        try:
            with ambient.for_compiling(plain), self._mode, warnings.catch_warnings(action="ignore"):
                yield
        finally:
            log.disabled = was_disabled

    def take_new_guards(self) -> list[Any]:
        """The conditions under which what was inferred since the last call holds.

        Torch asks whether a size is 1 in order to broadcast it or to pick strides. Sizes that were
        taken not to be 1 have been guarded to be equal instead, so the answer is the same for 1.
        """
        guards = self._env.guards[self._guards_taken :]
        self._guards_taken += len(guards)
        return [guard.expr for guard in guards if not _only_rules_out_one(guard.expr)]


def _only_rules_out_one(condition: Any) -> bool:
    return isinstance(condition, sympy.Ne) and sympy.S.One in condition.args


def expression_of(size: Size) -> Any:
    return size.node.expr if isinstance(size, torch.SymInt) else size


def original_symbol(size: Size) -> Any:
    return size.node._expr


def depends_on_values(size: Size) -> bool:
    return isinstance(size, torch.SymInt) and bool(free_unbacked_symbols(size))


def recorded_value(size: Size) -> int | None:
    return size.node.hint if isinstance(size, torch.SymInt) else size  # type: ignore[no-any-return]


def take_apart(expression: Any) -> tuple[Callable[..., Any] | None, Any]:
    """A binary or unary function and its operands, to be folded from the left; or None and a number."""
    if isinstance(expression, (int, sympy.Integer)):
        return None, int(expression)
    if isinstance(expression, sympy.Float):
        return None, float(expression)
    if isinstance(expression, sympy.logic.boolalg.BooleanAtom):
        return None, bool(expression)
    function = _OPERATORS.get(type(expression))
    if function is None or (function is operator.pow and expression.args[1].is_negative):
        raise Inexpressible(str(expression))
    return function, expression.args
