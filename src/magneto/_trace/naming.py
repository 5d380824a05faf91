"""Names for the values that a trace reads."""

from __future__ import annotations

import operator
import types
from typing import Any

from magneto._bytecode.instructions import Marker
from magneto._torch import modules
from magneto._trace import checks, steps
from magneto._trace.steps import Step, Weak

_LITERAL_TYPES = frozenset({type(None), bool, int, float, str, bytes})
_NAMED_TYPES = (
    type,
    types.BuiltinFunctionType,
    types.FunctionType,
    types.MethodDescriptorType,
    types.ModuleType,
    types.WrapperDescriptorType,
)
_SIGNS = {"add": "+", "sub": "-", "mul": "*", "truediv": "/", "floordiv": "//", "mod": "%"}
_SIGNS |= {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}
_OPERATORS = {id(getattr(operator, name)): f"{{}} {sign} {{}}" for name, sign in _SIGNS.items()}
_INDEXING = operator.getitem, list.__getitem__, tuple.__getitem__, checks.dict_item
_OPERATORS |= dict.fromkeys(map(id, _INDEXING), "{}[{}]")


def describe(operand: Any) -> str:
    """In the user's terms: for example `self.layers.0.weight`."""
    return _name(operand, True, 40)


def path_of(operand: Any) -> str:
    """The same read gets the same path in every recording, whatever it comes to be called."""
    return _name(operand, False, 60)


def short_name(obj: Any) -> str:
    """The name of a class or function, or else of the object's class. It runs no user code."""
    return str(obj.__name__ if is_named(obj) else type(obj).__name__)


def is_named(obj: Any) -> bool:
    return issubclass(type(obj), _NAMED_TYPES)


def _is_literal(obj: Any) -> bool:
    return all(map(_is_literal, obj)) if type(obj) is tuple else type(obj) in _LITERAL_TYPES


def _name(operand: Any, labelled: bool, depth: int) -> str:
    if isinstance(operand, Weak):
        return operand.name
    if not isinstance(operand, Step):
        is_plain = _is_literal(operand) or type(operand) is Marker
        return repr(operand)[:80] if is_plain else short_name(operand)
    if labelled and operand.label is not None:
        return operand.label
    if depth <= 0:
        return "..."
    expression, args = operand.expression, operand.args
    if expression == steps.ITEM and type(args[1]) is str and isinstance(args[0], Step):
        table = args[0]
        if table.expression == steps.GLOBALS:
            return args[1]
        if is_module_table(table):
            table = table.args[0]
        if table.expression == steps.NAMESPACE:
            return f"{_name(table.args[0], labelled, depth - 1)}.{args[1]}"
    if expression == steps.ATTRIBUTE:
        return f"{_name(args[0], labelled, depth - 1)}.{args[1]}"
    if labelled and expression == steps.CALL and args[0] is checks.copy_iterator:
        return _name(args[1], labelled, depth - 1)
    # Sums of sums branch, so they use up the depth faster than paths do.
    cost = 1 + 12 * (sum(isinstance(arg, Step) for arg in args) > 1)
    parts = [_name(arg, labelled, depth - cost) for arg in args]
    if labelled and expression == steps.CALL and len(args) == 3 and id(args[0]) in _OPERATORS:
        left, right = (f"({part})" if " " in part else part for part in parts[1:])
        return _OPERATORS[id(args[0])].format(left, right)
    if expression == steps.CALL:
        return f"{parts[0]}({', '.join(parts[1:])})"
    if expression in (steps.TUPLE, steps.LIST, steps.OUTPUT):
        return f"({', '.join(parts)})"
    return expression.format(*parts)


def is_module_table(step: Any) -> bool:
    """Whether it reads the parameters, buffers or submodules of a module."""
    if type(step) is not Step or step.expression != steps.ITEM:
        return False
    return type(step.args[1]) is str and step.args[1] in modules.TABLES


def is_module_member(step: Step) -> bool:
    return step.expression == steps.ITEM and is_module_table(step.args[0])


def is_attribute(step: Step) -> bool:
    table = step.args[0] if step.expression == steps.ITEM else None
    return type(table) is Step and table.expression == steps.NAMESPACE
