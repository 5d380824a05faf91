"""Slots and C fields of objects: a cell's contents, a function's defaults, an error's cause."""

from __future__ import annotations

import sys
import types
from typing import TYPE_CHECKING, Any

from magneto._record import sequences, stops
from magneto._record.facts import is_immutable_class
from magneto._record.stops import Stop, name_of
from magneto._record.values import (
    LITERAL_TYPES,
    SINGLETON_TYPES,
    TRUE,
    Constant,
    Input,
    Made,
    Value,
)
from magneto._trace import checks, effects, steps
from magneto._trace.checks import ABSENT, inherited, namespace_of

if TYPE_CHECKING:
    from magneto._record.recorder import Recorder

# From 3.14 the first is computed by the second when it is read, and setting one resets the other.
_ANNOTATION_FIELDS = ("__annotations__", "__annotate__") if sys.version_info >= (3, 14) else ()


def read(r: Recorder, obj: Value, owner: type, name: str) -> Value | None:
    """The field that `owner` defines, or None if it is unset."""
    obj = r.own(obj)
    if obj.fields is not None and name in obj.fields:
        return obj.fields[name]  # type: ignore[no-any-return]
    try:
        real = effects.read_field(owner, name, obj.real)
    except Exception:
        if name not in _ANNOTATION_FIELDS:
            raise
        raise Stop(stops.RAISES, "evaluating annotations") from None
    found: Value | None
    if type(obj) is Input or (
        issubclass(type(obj.real), type) and not is_immutable_class(obj.real)
    ):
        found = _read_outside(r, obj, owner, name, real)
    elif real is ABSENT:
        return None
    elif type(obj) is Constant or _is_literal(real):
        # What a new object holds other than constants was given to it, and so is in `fields`.
        return Constant(real)
    else:
        raise Stop(stops.UNSUPPORTED, f"reading {owner.__name__}.{name}")
    if type(obj) is Input:
        _remember(r, obj, owner, name, found)
    return found


def of_function(r: Recorder, function: Value, name: str) -> Value:
    """A field that every function has, such as `__code__` or `__globals__`."""
    found = read(r, function, types.FunctionType, name)
    assert found is not None
    return found


def _is_literal(real: Any) -> bool:
    kind = type(real)
    return kind in LITERAL_TYPES or kind in SINGLETON_TYPES or (kind is tuple and not real)


def _read_outside(r: Recorder, obj: Value, owner: type, name: str, real: Any) -> Value | None:
    kind, operand = type(obj.real), r.entry_operand(obj)
    direct = is_immutable_class(kind) and inherited(kind, name) is namespace_of(owner)[name]
    if direct and real is not ABSENT and not issubclass(kind, type):
        if name == "__globals__":
            return r.read(real, steps.GLOBALS, operand, required=False)
        if name in _ANNOTATION_FIELDS:
            return r.read(real, steps.CALL, checks.or_unreadable, getattr, operand, name)
        return r.read(real, steps.ATTRIBUTE, operand, steps.Name(name))
    found = r.read(real, steps.CALL, effects.read_field, r.constant_operand(owner), name, operand)
    r.guard(steps.IS if real is ABSENT else steps.IS_NOT, found.step, ABSENT)
    return None if real is ABSENT else found


def write(r: Recorder, obj: Value, owner: type, name: str, value: Value | None) -> None:
    """Sets the field or, given None, unsets it."""
    obj = r.own(obj)
    r.before_field_write(obj, owner, name)
    if not isinstance(obj, (Input, Made)):
        raise Stop(stops.UNSUPPORTED, f"setting {owner.__name__}.{name}")
    resets = owner is types.FunctionType and name in _ANNOTATION_FIELDS
    if resets and not isinstance(obj, Made):
        raise Stop(stops.UNSUPPORTED, "changing the annotations of a function from outside")
    given = value or Constant(ABSENT)
    try:
        effects.write_field(owner, name, obj.real, given.real)
    except (AttributeError, TypeError, ValueError):
        raise Stop(stops.RAISES, f"setting {owner.__name__}.{name}") from None
    _remember(r, obj, owner, name, value)
    if owner is BaseException and name == "__cause__":
        _remember(r, obj, owner, "__suppress_context__", TRUE)
    if isinstance(obj, Made):
        if resets and not (name == "__annotate__" and given.real is None):
            _forget(obj, _ANNOTATION_FIELDS[name == "__annotations__"])
        earlier = {key: cls for key, cls in (obj.written or {}).items() if key != name}
        obj.written = {**earlier, name: owner}  # in order, since one field can affect another
    else:
        r.written_fields.add((owner, name))
        r.effect(effects.write_field, Constant(owner), Constant(name), obj, given)


def _forget(obj: Made, name: str) -> None:
    for known in (obj.fields, obj.written):
        if known:
            known.pop(name, None)


def _remember(r: Recorder, obj: Value, owner: type, name: str, value: Value | None) -> None:
    if obj.fields is None:
        obj.fields = {}
    if type(obj) is Input and name not in obj.fields:
        r.field_users.setdefault((owner, name), []).append(obj)
    obj.fields[name] = value


def given(obj: Made, **fields: Value | None) -> Made:
    """Notes the fields that a new object got from its maker."""
    obj.fields = fields
    return obj


def new_cell(contents: Value | None) -> Value:
    if contents is None:
        return given(Made(types.CellType(), types.CellType), cell_contents=None)
    cell = given(Made(types.CellType(contents.real), types.CellType), cell_contents=contents)
    cell.written = {"cell_contents": types.CellType}
    return cell


def made_from(r: Recorder, obj: Value) -> list[Value]:
    """The arguments that a stateless C object was made from."""
    if isinstance(obj, Made):
        return list(obj.args)
    obj = r.own(obj)
    if obj.fields is None:
        real = checks.constructor_arguments(obj.real)
        found = r.read(real, steps.CALL, checks.constructor_arguments, obj.step)
        arguments, *state = sequences.values(r, found)
        if state or obj.real.__reduce__()[0] is not type(obj.real):
            raise Stop(stops.UNKNOWN_CALL, name_of(obj.real))
        obj.fields = {"arguments": sequences.values(r, arguments)}
    return list(obj.fields["arguments"])
