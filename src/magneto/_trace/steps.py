"""Steps: the straight-line Python around a graph.

A step is an expression over operands. An operand is an earlier step, a `Weak`, or a constant.
"""

from __future__ import annotations

import builtins
import weakref
from collections.abc import Iterable
from typing import Any

# An expression is a format string over its operands.
FRAME = "frames[{0}]"
RESULT = "result"
ITEM = "{0}[{1}]"
NAMESPACE = "{0}.__dict__"
GLOBALS = "{0}.__globals__"
ATTRIBUTE = "{0}.{1}"  # the second operand is a Name
LENGTH = "len({0})"
TYPE = "type({0})"
SIZE = "{0}.size({1})"
CALL = "call"  # the callee, then its arguments
TUPLE = "tuple"
LIST = "list"
OUTPUT = "output"  # a result of the graph
SET_ITEM = "{0}[{1}] = {2}"

IS = "{0} is {1}"
IS_NOT = "{0} is not {1}"
TYPE_IS = "type({0}) is {1}"
EQUALS = "{0} == {1}"
LENGTH_IS = "len({0}) == {1}"
NAMES_ARE = "{{*map(type, {0})}} <= {{str}} and {0} == {1}"  # a list of plain strings
HAS = "{1} in {0}"
LACKS = "{1} not in {0}"
TRUE = "{0}"
FALSE = "not {0}"
SAME_VALUE = "same value"  # a literal of the same type and bits
TENSOR_IS = "tensor"  # a tensor that matches a TensorSpec

# All that generated code may use. A copy, since a program may patch builtins.
BUILTINS = {name: vars(builtins)[name] for name in ("type", "len", "map", "str", "BaseException")}


class Step:
    __slots__ = ("args", "expression", "keywords", "label", "required")

    def __init__(
        self,
        expression: str,
        args: tuple[Any, ...],
        required: bool = False,
        keywords: tuple[str, ...] = (),
    ) -> None:
        self.expression = expression
        self.args = args
        self.required = required  # it runs even if nothing uses it: it can fail, or has an effect
        self.keywords = keywords  # names for a call's last arguments
        self.label: str | None = None  # what the user calls it


class Guard(Step):
    """A condition for replaying the trace."""

    __slots__ = ()


class Recall(Step):
    """A call that gives the results of other steps, or None if they have to be run again."""

    __slots__ = ("gives",)
    gives: list[Step]


class Name(str):
    """An attribute name, which is known to be an identifier."""

    __slots__ = ()


class Weak:
    """An object that a trace must recognise but not keep alive, such as a class."""

    __slots__ = ("name", "ref")

    def __init__(self, target: Any) -> None:
        self.ref = weakref.ref(target)
        self.name = target.__name__ if isinstance(target, type) else type(target).__name__


def used_by(sequence: Iterable[Step], roots: Iterable[Any]) -> set[Step]:
    """The steps whose results are needed, by the required ones or as roots."""
    used = {root for root in roots if type(root) is Step}
    for step in reversed(tuple(sequence)):
        if step.required or step in used:
            for arg in step.args:
                if type(arg) is Step:
                    used.add(arg)
    return used
