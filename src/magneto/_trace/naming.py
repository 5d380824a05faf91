"""Names for the values that a trace reads."""

from __future__ import annotations

import operator
import types
from typing import Any

from magneto._bytecode.instructions import Marker
from magneto._torch import modules
from magneto._trace import checks, effects, steps
from magneto._trace.steps import Step, Weak

_LITERAL_TYPES = frozenset(map(id, (type(None), bool, int, float, str, bytes)))
_LONGEST = 80
_NAMED_TYPES = (
    type,
    types.BuiltinFunctionType,
    types.FunctionType,
    types.MethodDescriptorType,
    types.ModuleType,
    types.WrapperDescriptorType,
)
_name_of_class = vars(type)["__name__"].__get__
_globals_of = vars(types.ModuleType)["__dict__"].__get__
_SIGNS = {"add": "+", "sub": "-", "mul": "*", "truediv": "/", "floordiv": "//", "mod": "%"}
_SIGNS |= {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}
_OPERATORS = {id(getattr(operator, name)): f"{{}} {sign} {{}}" for name, sign in _SIGNS.items()}
_INDEXING = operator.getitem, list.__getitem__, tuple.__getitem__, checks.dict_item
_OPERATORS |= dict.fromkeys(map(id, _INDEXING), "{}[{}]")
_SPECIAL = {"__len__": "len({0})", "__contains__": "{2} in {0}", "__call__": "{0}({2})"}


def describe(operand: Any) -> str:
    """In the user's terms: for example `self.layers.0.weight`."""
    return _name(operand, True, 40)


def path_of(operand: Any) -> str:
    """The same read gets the same path in every recording, whatever it comes to be called."""
    return _name(operand, False, 60)


def short_name(obj: Any) -> str:
    """The name of a class or function, or else of the object's class. It runs no user code."""
    kind = type(obj)
    if issubclass(kind, types.ModuleType):
        name = _globals_of(obj).get("__name__")
        return name if type(name) is str else "module"
    if issubclass(kind, type) or not is_named(obj):
        return str(_name_of_class(obj if issubclass(kind, type) else kind))
    return str(obj.__name__)


def is_named(obj: Any) -> bool:
    return issubclass(type(obj), _NAMED_TYPES)


def _is_literal(obj: Any) -> bool:
    if type(obj) is int:
        return obj.bit_length() <= 256  # Python refuses to print the longest
    return all(map(_is_literal, obj)) if type(obj) is tuple else id(type(obj)) in _LITERAL_TYPES


def _name_of_constant(obj: Any) -> str:
    if not (_is_literal(obj) or type(obj) is Marker):
        return short_name(obj)
    text = repr(obj)
    return text if len(text) <= _LONGEST else f"{text[: _LONGEST - 4]}...{text[-1]}"


def _name(operand: Any, labelled: bool, depth: int) -> str:
    if type(operand) is Weak:
        return operand.name
    if not issubclass(type(operand), Step):
        return _name_of_constant(operand)
    if labelled and operand.label is not None:
        return str(operand.label)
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
    cost = 1 + 12 * (sum(type(arg) is Step for arg in args) > 1)
    parts = [_name(arg, labelled, depth - cost) for arg in args]
    if labelled and expression == steps.CALL and (text := _as_written(args, parts)):
        return text
    if expression == steps.CALL:
        return f"{parts[0]}({', '.join(parts[1:])})"
    if expression in (steps.TUPLE, steps.LIST, steps.OUTPUT):
        return f"({', '.join(parts)})"
    return str(expression.format(*parts))


def _as_written(args: tuple[Any, ...], parts: list[str]) -> str | None:
    """A call, if a program would spell it otherwise."""
    function = args[0]
    if len(args) == 3 and id(function) in _OPERATORS:
        left, right = (f"({part})" if " " in part else part for part in parts[1:])
        return _OPERATORS[id(function)].format(left, right)
    if function is effects.read_field:
        return f"{parts[3]}.{args[2]}"
    if type(function) in (types.MethodDescriptorType, types.WrapperDescriptorType) and parts[1:]:
        owner, name, rest = parts[1], parts[0], ", ".join(parts[2:])
        return _SPECIAL.get(name, "{0}.{1}({2})").format(owner, name, rest)
    return None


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
