"""Shape inference for one operation, with fake tensors. Importing this imports sympy and Dynamo."""

from __future__ import annotations

import contextlib
import math
import operator
import warnings
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import sympy
import torch
from torch._dispatch.python import enable_python_dispatcher
from torch._dynamo.source import ConstantSource
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv, free_unbacked_symbols
from torch.utils._sympy import functions

from magneto._torch import ambient, transforms
from magneto._torch.patching import quiet_fakes

OPERATORS: dict[Any, Callable[..., Any]] = {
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


class Variable(NamedTuple):
    """The nth of the numbers that an inference was given."""

    index: int  # type: ignore[assignment]


class Formula(NamedTuple):
    """A function of one operand, or of several from left to right: numbers, variables, formulas."""

    function: Callable[..., Any]
    operands: tuple[Any, ...]


class Inference:
    def __init__(self, samples: list[int]) -> None:
        """Each variable is taken to be at least 2, and its sample decides the cases that arise."""
        self._env = ShapeEnv(duck_shape=False)
        self._mode = FakeTensorMode(shape_env=self._env, allow_non_fake_inputs=True)
        self._variables: dict[Any, Variable] = {}
        self.symbols: list[Any] = []
        for index, sample in enumerate(samples):
            source = ConstantSource(f"size{index}")
            symbol = self._env.create_symbol(sample, source, DimDynamic.DYNAMIC)
            self._variables[symbol] = Variable(index)
            self.symbols.append(self._env.create_symintnode(symbol, hint=sample, source=source))

    def new_unknown(self) -> Any:
        size = self._env.create_unbacked_symint()
        torch._check(size >= 0)
        return size

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        """Operations in here see only shapes. They may fail, and do so quietly."""
        now = ambient.Ambient(*ambient.current())
        plain = now._replace(grad=False, inference=False, autocast=())
        with (
            quiet_fakes(),
            ambient.for_compiling(plain),
            transforms.suspended(),
            self._mode,
            enable_python_dispatcher(),  # many kernels in C++ fix the sizes that they are given
            warnings.catch_warnings(action="ignore"),
        ):
            yield

    def conditions(self) -> list[Any]:
        """Under which the inference holds."""
        return [self._formula(guard.expr) for guard in self._env.guards]

    def size(self, size: Any) -> Any:
        """None if it depends on tensor values."""
        if not isinstance(size, torch.SymInt):
            return size
        return None if free_unbacked_symbols(size) else self._formula(size.node.expr)

    def _formula(self, expression: Any) -> Any:
        """Raises LookupError for what Python's own arithmetic cannot say."""
        if isinstance(expression, sympy.Symbol):
            return self._variables[expression]
        if isinstance(expression, sympy.Integer):
            return int(expression)
        if isinstance(expression, sympy.Float):
            return float(expression)
        if isinstance(expression, sympy.logic.boolalg.BooleanAtom):
            return bool(expression)
        function = OPERATORS[type(expression)]
        if function is operator.pow and expression.args[1].is_negative:
            raise LookupError(expression)
        return Formula(function, tuple(map(self._formula, expression.args)))
