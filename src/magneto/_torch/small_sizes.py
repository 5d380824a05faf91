"""Finds where torch's inference of sizes has relied on a dynamic size being at least 2.

It takes `x[:2]` to have two rows, for one. So each operation is tried again on sizes of 1 and 0.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import sympy
import torch
from sympy.logic.boolalg import BooleanAtom
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map

from magneto._torch.export_symbols import bounds, expression
from magneto._torch.patching import quiet_fakes


class _Tensor:
    def __init__(self, tensor: torch.Tensor) -> None:
        self.sizes = [expression(size) for size in tensor.shape]
        self.options = {"dtype": tensor.dtype, "device": tensor.device}

    def __repr__(self) -> str:
        return f"{self.sizes}{self.options}"


class Operation(NamedTuple):
    target: Any  # a function, or the name of a method
    arguments: Any
    results: list[Any]
    symbols: frozenset[Any]

    @staticmethod
    def of(target: Any, args: Any, kwargs: Any, result: Any) -> Operation | None:
        """None if it has no dynamic size to get wrong."""
        arguments = tree_map(_described, (args, kwargs))
        results = [_described(each) for each in tree_leaves(result) if each is not None]
        symbols = frozenset(_symbols(tree_leaves(arguments)))
        return Operation(target, arguments, results, symbols) if results and symbols else None


def _described(value: Any) -> Any:
    if isinstance(value, slice):
        return slice(*map(expression, (value.start, value.stop, value.step)))
    return _Tensor(value) if isinstance(value, torch.Tensor) else expression(value)


def _symbols(values: Sequence[Any]) -> Iterator[Any]:
    for value in values:
        if isinstance(value, _Tensor | slice):
            parts = value.sizes if type(value) is _Tensor else (value.start, value.stop, value.step)  # type: ignore[union-attr]
            yield from _symbols(parts)
        elif isinstance(value, sympy.Basic):
            yield from value.free_symbols


def floors(operations: Sequence[Operation], sizes: Sequence[Any]) -> dict[Any, tuple[Any, int]]:
    """By symbol: a condition that keeps it large enough, and the operation that needs that."""
    symbolic = [size for size in sizes if isinstance(expression(size), sympy.Symbol)]
    hints = {expression(size): int(size.node.hint) for size in symbolic}
    env = symbolic[0].node.shape_env if symbolic else None
    trials = [(value, {symbol: value}) for value in (1, 0) for symbol in hints]
    lows = {symbol: bounds(size)[0] for size in symbolic if (symbol := expression(size))}
    trials[:0] = [(low - 1, {symbol: low - 1}) for symbol, low in lows.items() if low > 2]
    trials += [(1, dict.fromkeys(hints, 1))] * (len(hints) > 1)
    found: dict[Any, tuple[int, int]] = {}
    with quiet_fakes(), _disable_current_modes(), torch._C.DisableTorchFunction(), FakeTensorMode():
        seen = set()
        for index, operation in enumerate(operations):
            if (key := repr(operation[:3])) in seen:
                continue
            seen.add(key)
            own = (
                {s for each in operation.symbols for s in env.replace(each).free_symbols}
                if env
                else set()
            )
            for value, small in trials:
                open_ = [s for s in own.intersection(small) if found.get(s, (0,))[0] <= value]
                is_new = len(small) == 1 or len(open_) == len(own) > 1
                if open_ and is_new and not _agrees(operation, env, hints | small):
                    found |= dict.fromkeys(open_, (value + 1, index))
    # sympy would take `>= 1` for granted, which serves as well: any assumption rules out 0.
    return {symbol: (symbol >= least, index) for symbol, (least, index) in found.items()}


def _agrees(operation: Operation, env: Any, values: Mapping[Any, int]) -> bool:
    """One that raises for these sizes does so in the program too."""
    numbers = {symbol: sympy.Integer(value) for symbol, value in values.items()}

    def concrete(value: Any) -> Any:
        if type(value) is _Tensor:
            return torch.empty(list(map(concrete, value.sizes)), **value.options)  # type: ignore[call-overload]
        if isinstance(value, slice):
            return slice(*map(concrete, (value.start, value.stop, value.step)))
        if isinstance(value, sympy.Basic):
            number = env.replace(value).xreplace(numbers)
            if isinstance(number, BooleanAtom):
                return bool(number)
            return int(number) if number.is_Integer else float(number)
        return value

    try:
        args, kwargs = tree_map(concrete, operation.arguments)
        expected = [_summary(concrete(each)) for each in operation.results]
        target = operation.target
        result = (getattr(torch.Tensor, target) if type(target) is str else target)(*args, **kwargs)
    except Exception:
        return True
    return expected == [_summary(each) for each in tree_leaves(result) if each is not None]


def _summary(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return list(value.shape)
    return f"{value:.6g}" if isinstance(value, int | float) else None
