"""Pure functions of plain data: folded to constants, or computed on replay if an operand varies."""

from __future__ import annotations

import enum
import math
import operator
import types
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

import torch

from magneto._bytecode import primitives
from magneto._record import fields, sequences, set_order, stops, tables
from magneto._record.facts import NotAtEntry
from magneto._record.stops import Stop, name_of
from magneto._record.tensors import domains
from magneto._record.values import (
    LITERAL_TYPES,
    NONE,
    NUMBER_TYPES,
    SINGLETON_TYPES,
    Constant,
    Drawn,
    Late,
    Made,
    Value,
    named_reals,
    reals,
)
from magneto._trace import checks, steps

if TYPE_CHECKING:
    from magneto._record.recorder import Recorder

SEQUENCE_TYPES = frozenset({tuple, list, torch.Size})
_TABLE_TYPES = frozenset({dict, set, frozenset})
_OPAQUE_CONSTANTS = frozenset({types.GenericAlias, types.UnionType})
_HARDEST_TO_FORMAT = {float: math.nan, int: -1, bool: False, str: ""}
_SLICE_FIELDS = ("start", "stop", "step")

# Whether these raise, and the type that they give, follow from their operands' types. Only such
# a function can be applied to a value that comes too late to be guarded.
_FORMATTERS = {format, str.format, str.__mod__, operator.mod, operator.imod}
_TOTAL: set[Any] = {operator.add, operator.sub, operator.iadd, operator.isub, operator.not_}
_TOTAL |= {operator.neg, operator.pos, operator.abs, abs}
_TOTAL |= {operator.lt, operator.le, operator.eq, operator.ne, operator.gt, operator.ge}
_TOTAL |= {str, repr, ascii, primitives.build_string, str.join}


def is_scalar(real: Any) -> bool:
    kind = type(real)
    if kind in LITERAL_TYPES or kind in SINGLETON_TYPES:
        return True
    return issubclass(kind, enum.Enum) and issubclass(kind, (int, float, str))


def is_plain(real: Any, depth: int = 8) -> bool:
    """Data on which builtins run no code of the user's."""
    kind = type(real)
    if is_scalar(real) or kind is type or kind in _OPAQUE_CONSTANTS:
        return True
    if kind is slice:
        real = real.start, real.stop, real.step
    elif kind is dict:
        real = *real, *real.values()
    elif kind not in SEQUENCE_TYPES and kind not in _TABLE_TYPES:
        return False
    return depth > 0 and all(is_plain(item, depth - 1) for item in real)


def slice_parts(r: Recorder, value: Value) -> list[Value]:
    return [fields.read(r, value, slice, name) for name in _SLICE_FIELDS]  # type: ignore[misc]


def leaves(r: Recorder, value: Value) -> Iterator[Value]:
    """The scalars in plain data, whose structure is guarded on the way."""
    kind = type(value.real)
    parts: Sequence[Value]
    if type(value) is Constant:
        if kind is frozenset:
            set_order.note(r, value.real)
        return
    if kind in SEQUENCE_TYPES:
        parts = sequences.values(r, value)
    elif kind in _TABLE_TYPES:
        parts = tables.keys_and_values(r, value)
    elif kind is slice:
        parts = slice_parts(r, value)
    else:
        yield value
        return
    for part in parts:
        yield from leaves(r, part)


def is_constant(r: Recorder, value: Value) -> bool:
    """Whether it is plain data of which nothing is expected to vary."""
    return is_plain(value.real) and not any(map(r.is_varying, leaves(r, value)))


def literal(r: Recorder, value: Value) -> Any:
    """Guards all of some plain data, and gives it."""
    if not value.fixed or type(value.real) not in LITERAL_TYPES:
        if not is_plain(value.real):
            raise Stop(stops.UNSUPPORTED, f"this use of a {type(value.real).__name__}")
        for leaf in leaves(r, value):
            r.pin(leaf)
    return value.real


def compute(r: Recorder, function: Any, args: Sequence[Value], kwargs: dict[str, Value]) -> Value:
    operands = [*args, *kwargs.values()]
    unfixed: list[Value] = []
    for operand in operands:
        if type(operand) is not Constant:
            if not is_plain(operand.real):
                raise not_plain(function, operand)
            unfixed += [leaf for leaf in leaves(r, operand) if not leaf.fixed]
        elif type(operand.real) is frozenset:
            set_order.note(r, operand.real)
    varying = [leaf for leaf in unfixed if r.is_varying(leaf)]
    unguardable = [leaf for leaf in varying if type(leaf) in (Late, Drawn)]
    if unguardable and (
        kwargs or not (_is_total(r, function, args) or domains.assume_defined(r, function, args))
    ):
        raise _too_late(function, unguardable)
    try:
        real = function(*reals(args), **named_reals(kwargs))
    except Exception as error:
        for leaf in unfixed:
            r.pin(leaf)
        raise r.raises(error, *operands) from None
    for leaf in unfixed:
        if leaf.varies:
            r.type_of(leaf)
        else:
            r.pin(leaf)
    if unguardable:
        return _unguardable(r, real, function, args, varying)
    if varying and type(real) in (*NUMBER_TYPES, str):
        if all(is_immutable(operand.real) for operand in operands):
            key = _formula_key(function, args) if type(real) is float and not kwargs else None
            if key in r.memo:
                return r.memo[key]  # type: ignore[no-any-return]
            # A string can be a template or a pattern, and so bring about any kind of error.
            has_text = any(type(leaf.real) is str for leaf in varying)
            callee = (checks.or_unreadable, function) if has_text else (function,)
            found = r.read(real, steps.CALL, *callee, *map(r.entry_operand, operands))
            found.step.keywords, found.varies = tuple(kwargs), True
            found.formula = () if kwargs else (function, *args)
            found.typed = not kwargs and _is_total(r, function, args)
            if key:
                r.memo[key] = found
            return found
    for leaf in varying:
        r.pin(leaf)
    return fresh(r, real, function)


def not_plain(function: Any, operand: Value) -> Stop:
    if issubclass(type(operand.real), torch.Tensor):
        return Stop(stops.TENSOR_FOR_NUMBER, name_of(function))
    return Stop(stops.UNSUPPORTED, f"{name_of(function)} of a {type(operand.real).__name__}")


def _too_late(function: Any, operands: list[Value]) -> Stop:
    reason = stops.TENSOR_VALUE if Late in map(type, operands) else stops.DRAWN_VALUE
    return Stop(reason, f"an operand of {name_of(function)}")


def _formula_key(function: Any, args: Sequence[Value]) -> tuple[Any, ...]:
    """An optimizer works out the same floats for each parameter, and the graph needs them once."""
    return compute, function, *(repr(arg.real) if arg.fixed else arg for arg in args)


def is_immutable(real: Any) -> bool:
    if type(real) in (tuple, torch.Size):
        return all(map(is_immutable, real))
    return type(real) not in (list, dict, set, frozenset, slice)


def _is_total(r: Recorder, function: Any, args: Sequence[Value]) -> bool:
    kinds = [type(arg.real) for arg in args]
    numeric = NUMBER_TYPES.issuperset(kinds)
    if function is format or (function in _FORMATTERS and kinds[0] is str):
        return always_formats(r, function, args, {})
    if function in domains.DIVISIONS:
        return numeric and not r.is_varying(args[1]) and args[1].real != 0
    if function in (max, min):
        return numeric and len(set(kinds)) == 1
    if function is float:
        return numeric
    if function is int:
        return kinds in ([int], [bool])
    if function is round:
        return numeric and len(args) == 2 and not r.is_varying(args[1])
    if function in (operator.mul, operator.imul):
        return numeric
    return function in _TOTAL


def always_formats(
    r: Recorder, function: Any, args: Sequence[Value], kwargs: dict[str, Value]
) -> bool:
    """Tries the values that a conversion such as `%d`, `%c` or `{0[1]}` can fail for."""
    template = args[1:] if function is format else args[:1]
    if any(map(r.is_varying, template)):
        return False

    def worst(leaf: Value) -> Value:
        if isinstance(tensor := leaf.real, torch.Tensor):
            return Constant(_HARDEST_TO_FORMAT[_formatted_as(tensor)])
        return Constant(_HARDEST_TO_FORMAT[type(leaf.real)]) if r.is_varying(leaf) else leaf

    try:
        named = {name: frozen(r, value, worst).real for name, value in kwargs.items()}
        function(*(frozen(r, arg, worst).real for arg in args), **named)
    except Exception:
        return False
    return True


def _formatted_as(tensor: torch.Tensor) -> type:
    if tensor.numel() != 1:
        return str
    return float if tensor.is_floating_point() else bool if tensor.dtype is torch.bool else int


def _unguardable(
    r: Recorder, real: Any, function: Any, args: Sequence[Value], varying: list[Value]
) -> Value:
    if type(real) not in (*NUMBER_TYPES, str):
        raise _too_late(function, varying)
    if not any(type(leaf) is Late for leaf in varying):
        try:
            operands = [arg.step or r.entry_operand(arg) for arg in args if is_scalar(arg.real)]
        except NotAtEntry:
            operands = []
        if len(operands) == len(args):
            r.draws.append(step := steps.Step(steps.CALL, (function, *operands)))
            return Drawn(real, step)
    return Late(real, function, *(frozen(r, arg) for arg in args))


def frozen(r: Recorder, value: Value, leaf: Any = None) -> Value:
    """A copy of nested builtin containers as they are now. `leaf` converts all else."""
    kind = type(value.real)
    if type(value) is Constant:
        return value
    if kind in (tuple, list):
        parts = [frozen(r, part, leaf) for part in sequences.values(r, value)]
        return sequences.new_tuple(parts) if kind is tuple else sequences.new_list(parts)
    if kind is dict:
        entries = tables.entries_of(r, value)
        return tables.new_dict(r, [(key, frozen(r, item, leaf)) for key, item in entries])
    if kind is set:
        return fresh(r, set(literal(r, value)), set)
    return leaf(value) if leaf else value


def fresh(r: Recorder, real: Any, function: Any) -> Value:
    """A result that follows from the guards, and shares nothing mutable with its operands."""
    kind = type(real)
    if kind is list:
        return sequences.new_list(fresh(r, item, function) for item in real)
    if kind is dict:
        pairs = [(Constant(key), fresh(r, item, function)) for key, item in real.items()]
        return tables.new_dict(r, pairs)
    if kind is set:
        made = Made(real, set)
        made.content = tables.Table(real, None)
        made.content.values = dict.fromkeys(real, NONE)
        return made
    if kind is tuple and not is_immutable(real):
        return sequences.new_tuple(fresh(r, item, function) for item in real)
    if not is_plain(real):
        raise Stop(stops.UNSUPPORTED, f"the result of {name_of(function)}")
    return Constant(real)
