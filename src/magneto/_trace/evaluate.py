"""Steps through a segment's checks. Done a few times, that costs less than compiling them."""

from __future__ import annotations

import contextlib
import functools
import operator
from collections.abc import Callable
from typing import Any

from magneto._torch import tensors
from magneto._trace import checks, steps
from magneto._trace.segment import Segment
from magneto._trace.steps import Guard, Step, Weak

Values = dict[Step, Any]


def evaluate(
    segment: Segment,
    frames: Any,
    result: Any,
    tolerates: Callable[[Step, Any], bool] | None = None,
) -> Values | None:
    """The value of each check, or None if the segment does not fit.

    `tolerates` is given each guard that fails and its first operand, and may let it pass. It is
    told of a read that fails too.
    """
    values: Values = {}
    functions = functions_for(frames, result)
    with tensors.no_overrides() if segment.has_overrides else contextlib.nullcontext():
        try:
            for step in segment.needed_checks:
                operands = operands_of(step, values)
                if step.keywords:
                    count = len(step.keywords)
                    named = dict(zip(step.keywords, operands[-count:], strict=True))
                    value = operands[0](*operands[1:-count], **named)
                else:
                    value = functions[step.expression](*operands)
                if type(step) is not Guard:
                    values[step] = value
                elif not value and not (tolerates and tolerates(step, operands[0])):
                    return None
        except checks.Unreadable:
            if tolerates:
                tolerates(step, checks.ABSENT)
            return None
    return values


def functions_for(frames: Any, result: Any) -> dict[str, Callable[..., Any]]:
    return _Functions({steps.FRAME: lambda depth: frames[depth], steps.RESULT: lambda: result})


def operands_of(step: Step, values: Values) -> list[Any]:
    operands = []
    for arg in step.args:
        if type(arg) is Step:
            arg = values[arg]
        elif type(arg) is Weak:
            arg = checks.weak_target(arg.ref)
        operands.append(arg)
    return operands


class _Functions(dict[str, Callable[..., Any]]):
    """By the expression that each computes."""

    def __missing__(self, expression: str) -> Callable[..., Any]:
        function = self[expression] = _function_of(expression)
        return function


_FUNCTIONS: dict[str, Callable[..., Any]] = {
    steps.CALL: operator.call,
    steps.ITEM: operator.getitem,
    steps.IS: operator.is_,
    steps.TUPLE: lambda *items: items,
    steps.LIST: lambda *items: [*items],
    steps.ATTRIBUTE: getattr,
    steps.SAME_VALUE: checks.same_value,
    steps.TENSOR_IS: lambda tensor, spec: spec.matches(tensor),
}


@functools.cache
def _function_of(expression: str) -> Callable[..., Any]:
    if expression in _FUNCTIONS:
        return _FUNCTIONS[expression]
    source = f"lambda a, b=None, c=None: {expression.format('a', 'b', 'c')}"
    return eval(source, {"__builtins__": steps.BUILTINS})  # type: ignore[no-any-return]
