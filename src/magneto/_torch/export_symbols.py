"""What torch's tracing knows of symbolic sizes."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import sympy
import torch
from torch.fx.experimental import symbolic_shapes
from torch.utils._sympy.numbers import int_oo
from torch.utils._sympy.value_ranges import ValueRanges, bound_sympy

DependsOnValues = symbolic_shapes.GuardOnDataDependentSymNode
is_proved: Any = symbolic_shapes.statically_known_true
_SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)
_LARGE = 1000


def require(holds: Any) -> None:
    """From now on it is taken for granted, and the program checks it if it may not hold."""
    torch._check(holds)


def check_when_run(holds: Any, message: str) -> None:
    torch._check(holds, lambda: message)


def expression(number: Any) -> Any:
    """With all that has been learnt so far; a plain value if it is constant."""
    if not isinstance(number, _SYMBOLIC):
        return number
    found = number.node.shape_env.replace(number.node.expr)
    if isinstance(number, torch.SymInt) and found.free_symbols:
        known = number.node.shape_env.bound_sympy(found)
        found = known.lower if known.is_singleton() else found
    is_int = isinstance(found, sympy.Integer) and not isinstance(number, torch.SymFloat)
    return int(found) if is_int else found


def symbols_of(number: Any) -> frozenset[Any]:
    return frozenset(getattr(expression(number), "free_symbols", ()))


def current(size: Any) -> Callable[[Any], Any]:
    """Gives the symbol that has come to stand for an earlier one."""
    return lambda symbol: next(iter(size.node.shape_env.replace(symbol).free_symbols), None)


def depends_on_values(number: Any) -> bool:
    return isinstance(number, _SYMBOLIC) and bool(symbolic_shapes.free_unbacked_symbols(number))


def bounds(size: Any) -> tuple[int, int | None]:
    if type(found := expression(size)) is int:
        return found, found
    known = size.node.shape_env.bound_sympy(found)
    return (-_LARGE if known.lower is -int_oo else int(known.lower)), (
        None if known.upper is int_oo else int(known.upper)
    )


def progress(size: Any) -> Any:
    """It changes whenever something is learnt."""
    env = size.node.shape_env if isinstance(size, _SYMBOLIC) else None
    return env and (len(env.guards), env.num_deferred_runtime_asserts, len(env.replacements))


def in_terms_of(formula: Any, named: Mapping[str, Any]) -> str | None:
    """Python for the formula, if it is made of the named symbols alone."""
    symbols = {s: sympy.Symbol(n) for n, s in named.items() if isinstance(s, sympy.Symbol)}
    return str(formula.xreplace(symbols)) if symbols.keys() >= formula.free_symbols else None


def least(size: Any, assumed: Sequence[tuple[Any, bool]]) -> tuple[int, int | None]:
    """How small a size can be, and the position of the assumption that keeps it from less.

    Each assumption is a condition, and whether it was proved for sizes from 2 on.
    """
    env, formula = size.node.shape_env, expression(size)
    if len(formula.free_symbols) != 1:
        return bounds(size)[0], None
    [symbol] = formula.free_symbols
    checked = [each.expr for group in env.deferred_runtime_asserts.values() for each in group]
    checked += [guard.expr for guard in env.guards]
    conditions = [(env.replace(sympy.sympify(each)), is_proved) for each, is_proved in assumed]
    conditions += [(env.replace(each), False) for each in checked]
    value, culprit = int(env.var_to_range[symbol].lower), None
    relations = (each for each, _ in conditions if each.is_Equality and len(each.free_symbols) > 1)
    if value > 2 and not any(symbol in each.free_symbols for each in relations):
        # No other size's least of 2 has raised it, so the code has.
        blamed = (not _holds_at(*each, symbol, value - 1) for each in conditions[: len(assumed)])
        culprit = next((index for index, fails in enumerate(blamed) if fails), len(conditions))
    while value > 1 and culprit is None:
        failing = (not _holds_at(*each, symbol, value - 1) for each in conditions)
        culprit = next((index for index, fails in enumerate(failing) if fails), None)
        value -= culprit is None
    if culprit is None and not assumed:  # sympy takes a size for positive, so cannot vouch for 0
        value = 0
    culprit = 0 if culprit is None else culprit
    found = max(int(formula.xreplace({symbol: sympy.Integer(value)})), int(bool(assumed)))
    return found, culprit if culprit < len(assumed) else None


def _holds_at(condition: Any, was_proved: bool, symbol: Any, value: int) -> bool:
    if symbol not in condition.free_symbols:
        return True
    rest = condition.xreplace({symbol: sympy.Integer(value)})
    if not rest.free_symbols or not was_proved:  # then the program has it as an assertion
        return bool(rest != sympy.false)
    return _holds_from_one(rest)


def _holds_from_one(condition: Any) -> bool:
    ranges = dict.fromkeys(condition.free_symbols, ValueRanges(1, int_oo))
    return bool(bound_sympy(condition, ranges).lower == sympy.true)
