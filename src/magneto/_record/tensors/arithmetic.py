"""Arithmetic on sizes. Each formula is made once, so that equal sizes are mostly one value."""

from __future__ import annotations

import functools
import operator
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from magneto._record.values import Constant, Input, Value
from magneto._trace import steps

if TYPE_CHECKING:
    from magneto._record.recorder import Recorder

Size = Any  # an int, or a value that varies


def plain(value: Value) -> Size:
    return value.real if value.fixed else value


def as_value(size: Size) -> Value:
    return size if isinstance(size, Value) else Constant(size)


def sample(size: Size) -> Any:
    return size.real if isinstance(size, Value) else size


class Arithmetic:
    def __init__(self, r: Recorder, made: dict[Any, Value]) -> None:
        self._r = r
        self._made = made

    def apply(self, function: Any, *operands: Size) -> Size:
        operands = tuple(plain(each) if isinstance(each, Value) else each for each in operands)
        if not any(isinstance(each, Value) for each in operands):
            return function(*operands)
        key = function, *operands
        if key not in self._made:
            self._made[key] = self._r.compute(function, *map(as_value, operands))
        return plain(self._made[key])

    def holds(self, comparison: Any, left: Size, right: Size) -> bool:
        """Guards the answer."""
        if left is right:
            return bool(comparison(0, 0))
        return bool(self._r.pin(as_value(self.apply(comparison, left, right))))

    def is_size(self, number: Size) -> bool:
        """Whether it cannot be negative, with no guard to say so."""
        if not isinstance(number, Value):
            return bool(number >= 0)
        if number.step is not None and number.step.expression == steps.SIZE:
            return True
        function, *operands = number.formula or (None,) if type(number) is Input else (None,)
        return function in (operator.add, operator.mul) and all(
            map(self.is_size, map(plain, operands))
        )

    def add(self, left: Size, right: Size) -> Size:
        if 0 in (left, right):
            return right if left == 0 else left
        return self.apply(operator.add, left, right)

    def subtract(self, left: Size, right: Size) -> Size:
        if left is right or right == 0:
            return 0 if left is right else left
        function, *terms = left.formula or (None,) if type(left) is Input else (None,)
        if function is operator.add and (terms := list(map(plain, terms))).count(right):
            return terms[1 - terms.index(right)]
        return self.apply(operator.sub, left, right)

    def product(self, sizes: Iterable[Size]) -> Size:
        return self._product(*_factors(sizes))

    def _product(self, constant: int, varying: list[Value]) -> Size:
        factors = varying if constant == 1 and varying else [*varying, constant]
        return functools.reduce(functools.partial(self.apply, operator.mul), factors)

    def quotient(self, dividend: Iterable[Size], divisor: Iterable[Size]) -> Size:
        """Of two products, where the second is known to divide the first and not to be 0."""
        (above, top), (below, bottom) = _factors(dividend), _factors(divisor)
        for factor in list(bottom):
            if factor in top:
                top.remove(factor)
                bottom.remove(factor)
        if above % below == 0:
            above, below = above // below, 1
        if below == 1 and not bottom:
            return self._product(above, top)
        return self.apply(
            operator.floordiv, self._product(above, top), self._product(below, bottom)
        )


def _factors(sizes: Iterable[Size]) -> tuple[int, list[Value]]:
    constant, varying, pending = 1, [], list(sizes)[::-1]
    while pending:
        size = pending.pop()
        if not isinstance(size, Value) or size.fixed:
            constant *= sample(size)
        elif type(size) is Input and size.formula[:1] == (operator.mul,):
            pending += size.formula[:0:-1]
        else:
            varying.append(size)
    return constant, varying
