"""Arithmetic that can raise, on numbers that come from tensors, such as `1 / loss.item()`.

The graph asserts that the number is one for which it cannot. If that fails on replay, the run is
undone and the call goes on natively.
"""

from __future__ import annotations

import math
import operator
import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from magneto._record.values import NUMBER_TYPES, Late, Value
from magneto._torch import tensors
from magneto._trace.graph import BY_VALUES, FIXED, FUNCTION

if TYPE_CHECKING:
    from magneto._record.recorder import Recorder

Conditions = list[tuple[Any, float]]  # each a comparison, and what the number is compared with

DIVISIONS = {getattr(operator, p + n) for p in ("", "i") for n in ("truediv", "floordiv", "mod")}
_POWERS = (operator.pow, operator.ipow, pow, math.pow)
_LARGEST_EXPONENT = 16
_LARGEST_BASE = 1024
_MESSAGE = "a number from a tensor is outside the range that was assumed"


def _within(limit: float) -> Conditions:
    return [(operator.gt, -limit), (operator.lt, limit)]


_DOMAINS: dict[Any, Conditions] = {
    math.sqrt: [(operator.ge, 0)],
    math.exp: [(operator.lt, int(math.log(sys.float_info.max)))],
    **{each: [(operator.gt, 0)] for each in (math.log, math.log2, math.log10)},
    **{each: _within(2**53) for each in (int, round, math.floor, math.ceil, math.trunc)},
    **{each: _within(2**53) for each in (math.sin, math.cos)},
    **{each: [] for each in (math.tanh, math.atan, math.fabs, math.isnan, math.isinf)},
    math.isfinite: [],
}


def assume_defined(r: Recorder, function: Any, args: Sequence[Value]) -> bool:
    """Whether the call now gives a result of the same type on every replay."""
    if r.hints.concrete or not NUMBER_TYPES.issuperset(type(arg.real) for arg in args):
        return False
    is_guess = False
    if function in DIVISIONS:
        number, conditions = args[1], [(operator.ne, 0.0 if type(args[1].real) is float else 0)]
    elif function in _POWERS and len(args) == 2 and not r.is_varying(args[1]):
        number, conditions = args[0], _for_power(r.pin(args[1]))
    elif function in _POWERS and len(args) == 2 and not r.is_varying(args[0]):
        number, conditions = args[1], _for_exponent(function, r.pin(args[0]), args[1].real)
        is_guess = type(args[0].real) is type(number.real) is int
    elif function in _DOMAINS and len(args) == 1:
        number, conditions = args[0], _DOMAINS[function]
    else:
        return False
    if type(number) is not Late or type(number.real) is bool or (is_guess and r.hints.no_guesses):
        return False
    if r.graph.communicates or not all(test(number.real, bound) for test, bound in conditions):
        return False
    _assume(r, number, conditions)
    r.graph.guesses |= is_guess
    return True


def assume_not_one(r: Recorder, size: Value) -> bool:
    """For the rank of a squeeze. The runtime drops a trace for which this turns out false."""
    if r.transaction:  # the assertion might not run, and the rank would be assumed outside it too
        return False
    if type(size) is not Late or size.real == 1 or r.hints.no_guesses or r.graph.communicates:
        return False
    _assume(r, size, [(operator.ne, 1)])
    r.graph.guesses = True
    return True


def _assume(r: Recorder, number: Value, conditions: Conditions) -> None:
    for compare, bound in conditions:
        holds = r.graph.add(r, FUNCTION, compare, (r.graph.number(r, number), bound), {}, BY_VALUES)
        holds.result = True
        r.graph.add(r, FUNCTION, tensors.assert_number, (holds, _MESSAGE), {}, FIXED)
        r.graph.last_fallible = len(r.graph.nodes) - 1


def _for_exponent(function: Any, base: float, exponent: float) -> Conditions:
    """A power of two ints is an int or a float by the exponent's sign, and has to fit 64 bits."""
    if not 1 / _LARGEST_BASE <= base <= _LARGEST_BASE or base == 1:
        return [(operator.lt, -math.inf)]
    bits = abs(math.log2(base))
    if function is math.pow or float in (type(base), type(exponent)):
        return _within(int(1000 / bits))
    if exponent < 0:
        return [(operator.gt, -int(1000 / bits)), (operator.lt, 0)]
    return [(operator.ge, 0), (operator.lt, int(53 / bits))]


def _for_power(exponent: float) -> Conditions:
    """A float overflows, 0 has no inverse, and Inductor takes the base to be positive."""
    if not abs(exponent) <= _LARGEST_EXPONENT:
        return [(operator.lt, -math.inf)]
    if exponent < 0:
        return [(operator.gt, 2.0**-53), (operator.lt, 2**53)]
    return _within(2**53) if exponent == 2 else [(operator.ge, 0), (operator.lt, 2**53)]
