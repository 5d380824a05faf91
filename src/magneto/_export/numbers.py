"""Arithmetic on sizes, and what was assumed of it, as nodes that torch can trace and save.

torch's symbolic numbers are not quite Python's. An operation is a node only where the two agree,
and any other needs its operands as constants.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import fx

from magneto._export import places
from magneto._export.places import Line
from magneto._export.recorder import Assumption, ExportRecorder
from magneto._record import stops
from magneto._record.values import NUMBER_TYPES
from magneto._trace import checks, steps
from magneto._trace.graph import FUNCTION, METHOD, Node
from magneto._trace.steps import Step, Weak

_OPERATORS = """add sub mul truediv floordiv mod pow and_ or_ lshift rshift neg pos abs
    lt le eq ne gt ge"""
_SYMBOLIC: dict[Any, Any] = {
    abs: operator.abs,
    pow: operator.pow,
    int: torch.sym_int,
    float: torch.sym_float,
    round: round,
    math.sqrt: torch.sym_sqrt,
    math.trunc: math.trunc,
    operator.index: operator.pos,
}
for _name in _OPERATORS.split():
    _function = getattr(operator, _name)
    _in_place = getattr(operator, f"i{_name.strip('_')}", _function)
    _SYMBOLIC[_function] = _SYMBOLIC[_in_place] = _function

# These give an int for ints, and a float if any operand is one.
_PROMOTING = frozenset(getattr(operator, n) for n in ("add", "sub", "mul", "pow", "neg", "pos"))
_PROMOTING |= {operator.abs, operator.floordiv, operator.mod}
# With how the chosen operand compares to an earlier one, and to a later one.
_CHOOSING: dict[Any, tuple[Any, Any, Any]] = {
    max: (torch.sym_max, operator.gt, operator.ge),
    min: (torch.sym_min, operator.lt, operator.le),
}
_NOT_FOR_BOOLS = (max, min, abs, round, math.floor, math.ceil)
_TESTS = {bool: operator.ne, operator.truth: operator.ne, operator.not_: operator.eq}
_COMPARING = {steps.SAME_VALUE: True, steps.EQUALS: True, steps.IS: True, steps.IS_NOT: False}
_HUGE = 2.0**200
_FINEST_EXACT_DIVISOR = 1 / 1024


def assume(holds: Any, message: str) -> None:
    """Stands in a graph for what the recording took for granted."""
    if not holds:
        raise RuntimeError(message)


def message_for(line: Line | None) -> str:
    return f"The exported code assumes otherwise of its sizes here:\n{line}"


class Numbers:
    """Each method gives a node of `graph`, or a constant. `line` is the user's current one."""

    def __init__(
        self,
        r: ExportRecorder,
        graph: fx.Graph,
        inputs: dict[Step, fx.Node],
        translate: Callable[[Node], Any],
        meta: dict[str, Any],
    ) -> None:
        self._r, self._graph, self._translate, self._meta = r, graph, translate, meta
        self._made: dict[Step, Any] = dict(inputs)
        self._ints: set[fx.Node] = set(inputs.values())
        # `max(n, 0.5)` is an int or a float as `n` has it, and for torch always a float. Each such
        # node is here with its step, and with the choices that decide its type.
        self._mixed: dict[fx.Node, tuple[Step, list[Step]]] = {}
        self.line: Line | None = None

    def of(self, operand: Any) -> Any:
        if type(operand) is not Step:
            return operand.ref() if type(operand) is Weak else operand
        if operand not in self._made:
            self._made[operand] = made = self._compute(operand)
            if type(made) is fx.Node and made not in self._mixed:
                if type(self._r.reals[operand]) is int:
                    self._ints.add(made)
        return self._made[operand]

    def with_pythons_type(self, made: Any) -> Any:
        """For a use that tells an int from a float. It assumes the example's choices."""
        if type(made) is not fx.Node or made not in self._mixed:
            return made
        step, choices = self._mixed[made]
        for choice in choices:
            self._assume_choice(choice)
        return self._call(torch.sym_int, made) if type(self._r.reals[step]) is int else made

    def _assume_choice(self, choice: Step) -> None:
        function, *operands = choice.args
        _, beats_earlier, beats_later = _CHOOSING[function]
        reals = list(map(self._real, operands))
        chosen = reals.index(self._r.reals[choice])
        for at, operand in enumerate(operands):
            if type(reals[at]) is not type(reals[chosen]):
                beats = beats_earlier if at < chosen else beats_later
                self._require(self._call(beats, self.of(operands[chosen]), self.of(operand)))

    def _real(self, operand: Any) -> Any:
        return self._r.reals.get(operand) if type(operand) is Step else operand

    def _compute(self, step: Step) -> Any:
        r = self._r
        if step not in r.reals:
            cause = stops.CHANGEABLE.cause.format("`random`, NumPy's generator or a clock")
            raise places.refusal(cause, self.line, stops.CHANGEABLE.remedy)
        if not r.is_symbolic(step):
            return r.reals[step]
        if step.expression == steps.SIZE:
            tensor = r.objects[id(r.reals[step.args[0]])]
            return self._call("size", self._translate(tensor.content.node), step.args[1])
        function, *operands = step.args
        if operands and type(operands[0]) is Node:
            return self._call(function.__name__, self._translate(operands[0]), operands[1])
        reals = list(map(self._real, operands))
        is_plain_call = step.expression == steps.CALL and not step.keywords
        if is_plain_call and NUMBER_TYPES.issuperset(map(type, reals)):
            given = list(map(self.of, operands))
            if (made := self._apply(function, given, reals)) is not None:
                self._note_choices(step, made, given, reals)
                return made
        self.fix_operands(step)
        return r.reals[step]

    def _note_choices(self, step: Step, made: Any, given: list[Any], reals: list[Any]) -> None:
        mixed = [self._mixed.get(each) for each in given]
        choices = [choice for each in mixed if each for choice in each[1]]
        if step.args[0] in _CHOOSING:
            choices += [step] if len(set(map(type, reals))) > 1 else []
        elif _SYMBOLIC.get(step.args[0]) not in _PROMOTING or any(
            type(real) is float and not each for real, each in zip(reals, mixed, strict=True)
        ):
            return
        if choices and type(made) is fx.Node:
            self._mixed[made] = step, choices

    def _apply(self, function: Any, given: list[Any], reals: list[Any]) -> Any:
        """None if torch has no operation that gives the same."""
        call, first = self._call, given[0]
        if function in _TESTS:
            return call(_TESTS[function], first, type(reals[0])())
        if function in _NOT_FOR_BOOLS and bool in map(type, reals):
            return None
        if function in _CHOOSING:
            return functools.reduce(functools.partial(call, _CHOOSING[function][0]), given)
        if function is math.floor or function is math.ceil:
            return self._floor(first) if function is math.floor else self._ceiling(first)
        if (function := _SYMBOLIC.get(function)) is None or len(given) > 2:
            return None
        has_float = float in map(type, reals)
        if function is round and not has_float:
            return call(operator.pos, first) if len(given) == 1 else None
        if function is operator.abs:  # which torch cannot save
            return call(torch.sym_max, first, call(operator.neg, first))
        if function in (operator.floordiv, operator.mod):
            if has_float:
                return self._divided(function, *given)
            given = list(map(self.with_pythons_type, given))
        return call(function, *given)

    def _floor(self, number: Any) -> Any:
        """torch cannot save `floor` or `ceil`."""
        call = self._call
        if self._is_ratio_of_ints(number):
            return call(operator.floordiv, *number.args)
        whole = call(math.trunc, number)
        # -1 if the fraction is negative, else 0. torch fails on one `sym_ite` inside another.
        scaled = call(operator.mul, call(operator.sub, number, whole), _HUGE)
        step = call(torch.sym_max, call(torch.sym_min, scaled, 0.0), -1.0)
        return call(operator.add, whole, call(math.trunc, step))

    def _ceiling(self, number: Any) -> Any:
        negated = functools.partial(self._call, operator.neg)
        if self._is_ratio_of_ints(number):
            top, bottom = number.args
            return negated(self._call(operator.floordiv, negated(top), bottom))
        return negated(self._floor(negated(number)))

    def _divided(self, function: Any, number: Any, divisor: Any) -> Any:
        """For torch, a float's remainder is an int. And `1 // 0.1` is not `floor(1 / 0.1)`."""
        if type(divisor) is fx.Node or divisor % _FINEST_EXACT_DIVISOR:
            return None
        call = self._call
        quotient = call(torch.sym_float, self._floor(call(operator.truediv, number, divisor)))
        if function is operator.floordiv:
            return quotient
        return call(operator.sub, number, call(operator.mul, quotient, divisor))

    def _is_ratio_of_ints(self, number: Any) -> bool:
        is_ratio = type(number) is fx.Node and number.target is operator.truediv
        return is_ratio and all(type(each) is int or each in self._ints for each in number.args)

    def _call(self, target: Any, *args: Any) -> Any:
        if not any(isinstance(each, fx.Node) for each in args):
            return target(*args)
        node = self._graph.create_node(METHOD if type(target) is str else FUNCTION, target, args)
        node.meta |= {"line": self.line, **self._meta}
        return node

    def fix_operands(self, step: Step) -> None:
        """Assumes that each has the example's value."""
        for operand in step.args:
            if type(operand) is Step and self._r.is_symbolic(operand):
                self._require(self._equals(self.of(operand), self._r.reals[operand]))

    def _equals(self, made: Any, real: Any) -> Any:
        if type(real) is bool:
            return made if real else self._call(torch.sym_not, made)
        return self._call(operator.eq, made, real)

    def add_assumption(self, assumption: Assumption) -> None:
        guard, place = assumption.guard, assumption.place
        self.line = place and Line(place.filename, place.line)
        if guard.expression == steps.CALL and guard.args[0] is checks.fit_64_bits:
            return
        if guard.expression in (steps.TRUE, steps.FALSE):
            left, right, is_equal = guard.args[0], 0, guard.expression == steps.FALSE
        elif guard.expression in _COMPARING:
            (left, right), is_equal = guard.args, _COMPARING[guard.expression]
        else:
            return self.fix_operands(guard)
        real, other = self._real(left), self._real(right)
        if guard.expression in (steps.IS, steps.IS_NOT) and type(real) is not type(other):
            return
        if type(real) not in NUMBER_TYPES or type(other) not in NUMBER_TYPES:
            return self.fix_operands(guard)
        left, right = self.of(left), self.of(right)
        if type(real) is bool and not isinstance(right, fx.Node):
            holds = self._equals(left, real)
        else:
            holds = self._call(operator.eq if is_equal else operator.ne, left, right)
        self._require(holds, assumption.is_asserted)

    def _require(self, holds: Any, is_asserted: bool = False) -> None:
        if isinstance(holds, fx.Node):
            self._call(assume, holds, message_for(self.line)).meta["is_asserted"] = is_asserted
