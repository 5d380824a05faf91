"""Pairs up what two arms leave, and builds the one value that stands for each pair."""

from __future__ import annotations

import functools
from collections import OrderedDict
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch

from magneto._bytecode.instructions import NULL
from magneto._errors import ExportError
from magneto._export import places
from magneto._export.branches.arms import NAME, Arm
from magneto._export.places import Line
from magneto._record import fields, sequences, tables
from magneto._record.facts import is_immutable_class
from magneto._record.tensors import inputs, operations, sizes
from magneto._record.values import LITERAL_TYPES, NUMBER_TYPES, Constant, Input, Made, Value
from magneto._trace import checks

if TYPE_CHECKING:
    from magneto._export.recorder import ExportRecorder

Plan = Callable[[], Value]  # to call once the `cond` is in the graph
_REMEDY = (
    "Give it a tensor of one shape and dtype, or a number of one type, in both arms; "
    "or move the code that uses it into the arms."
)
_PLAIN_BASES = (object, dict, OrderedDict)


class Merger:
    def __init__(self, r: ExportRecorder, true: Arm, false: Arm, line: Line | None) -> None:
        self._r, self._arms, self._line = r, (true, false), line
        self.pairs: list[tuple[Value, Value]] = []  # of tensors and numbers, for the `cond` to give
        self._plans: dict[tuple[Value, Value], Plan | None] = {}
        self._reused: set[Value] = set()
        self._results: list[Value] = []
        self._flag: Callable[[bool], Value]

    def finish(
        self, results: list[Value], flag: Callable[[bool], Value]
    ) -> list[tuple[Value, tuple[Value, Value]]]:
        """Gives each merged value with its pair. `flag(negated)` is the test's own outcome."""
        self._results, self._flag = results, flag
        return [(plan(), pair) for pair, plan in self._plans.items() if plan]

    def plan(self, left: Value, right: Value, name: str) -> Plan:
        if left is right or (left is not NULL and right is not NULL and self._same(left, right)):
            return lambda: left
        if left is NULL or right is NULL:
            cause = f"{name} is set in only one arm of {NAME}"
            raise places.refusal(cause, self._line, "Set it in both arms, or before the `if`.")
        if (left, right) not in self._plans:
            self._plans[left, right] = None
            self._plans[left, right] = functools.cache(self._differing(left, right, name))
        if (found := self._plans[left, right]) is None:
            raise places.refusal(f"{name} holds itself after {NAME}", self._line, _REMEDY)
        return found

    def _same(self, left: Value, right: Value) -> bool:
        if left is right:
            return True
        if not {type(left), type(right)} <= {Constant, Input}:
            return False
        if any(each.step and self._r.is_symbolic(each.step) for each in (left, right)):
            first, second = (list(getattr(each, "formula", ())) for each in (left, right))
            is_alike = bool(first) and len(first) == len(second) and first[0] is second[0]
            return is_alike and all(map(self._same, first[1:], second[1:]))
        if type(left.real) in LITERAL_TYPES and type(left.real) is type(right.real):
            return bool(checks.same_value(left.real, right.real))
        return left.real is right.real

    def _differing(self, left: Value, right: Value, name: str) -> Plan:
        kind, other = self._r.type_of(left), self._r.type_of(right)
        if kind in operations.PLAIN_TENSORS and other in operations.PLAIN_TENSORS:
            left, right = inputs.inspect(self._r, left), inputs.inspect(self._r, right)
            if inputs.metadata_of(left.real) == inputs.metadata_of(right.real):
                return self._result(left, right)
        elif kind is other:
            if kind is bool and type(left) is Constant is type(right):
                return lambda: self._flag(right.real)
            if kind in NUMBER_TYPES:
                return self._result(left, right)
            if found := self._container(left, right, kind, name):
                return found
        raise self._unlike(left, right, name)

    def _result(self, left: Value, right: Value) -> Plan:
        index = len(self.pairs)
        self.pairs.append((left, right))
        return lambda: self._results[index]

    def _container(self, left: Value, right: Value, kind: Any, name: str) -> Plan | None:
        r = self._r
        if kind is list or issubclass(kind, tuple):
            build = _sequence_builder(left, right, kind)
            if build is None or len(left.real) != len(right.real):
                return None
            pairs = zip(sequences.values(r, left), sequences.values(r, right), strict=True)
            items = [self.plan(*pair, f"item {at} of {name}") for at, pair in enumerate(pairs)]
            return lambda: build([item() for item in items])
        if kind is dict:
            entries = self._entries(left, right, name)
            if entries is None:
                return None
            return lambda: tables.new_dict(r, [(key, item()) for key, item in entries])
        return self._instance(left, right, kind, name)

    def _entries(self, left: Value, right: Value, name: str) -> list[tuple[Value, Plan]] | None:
        r = self._r
        first, second = tables.model(r, left), tables.model(r, right)
        keys, others = tables.keys(r, first), tables.keys(r, second)
        if len(keys) != len(others) or not all(map(self._same, keys, others)):
            return None
        found = []
        for key in keys:
            pair = tables.value_at(r, first, key), tables.value_at(r, second, key)
            label = repr(key.real) if type(key.real) in LITERAL_TYPES else "an entry"
            found.append((key, self.plan(*pair, f"{label} of {name}")))
        return found

    def _instance(self, left: Value, right: Value, kind: Any, name: str) -> Plan | None:
        """Of two objects that the arms have made, the first is refilled."""
        r = self._r
        if type(left) is not Made or type(right) is not Made or left in self._reused:
            return None
        if min(left.birth, right.birth) < self._arms[0].start:
            return None
        if any(is_immutable_class(base) and base not in _PLAIN_BASES for base in kind.__mro__):
            return None
        self._reused.add(left)
        parts: list[tuple[Value, Value]] = [(left, right)] if issubclass(kind, dict) else []
        if kind.__dictoffset__:
            parts.append((tables.attributes(r, left), tables.attributes(r, right)))
        entries = [self._entries(*pair, name) for pair in parts]
        first, second, owners = left.fields or {}, right.fields or {}, left.written or {}
        if None in entries or not first.keys() == second.keys() == owners.keys():
            return None
        slots = {
            key: self.plan(first[key] or NULL, second[key] or NULL, f"{key!r} of {name}")
            for key in first
        }

        def refill() -> Value:
            for (table, _), items in zip(parts, entries, strict=True):
                for key, item in items or ():
                    tables.store(r, tables.model(r, table), key, item())
            for field, item in slots.items():
                if item() is not NULL:
                    fields.write(r, left, owners[field], field, item())
            return left

        return refill

    def _unlike(self, left: Value, right: Value, name: str) -> ExportError:
        first, second = _describe(left.real), _describe(right.real)
        second = "another" if second == first else second
        cause = f"{name} is {first} in one arm of {NAME}, and {second} in the other"
        return places.refusal(cause, self._line, _REMEDY)


def _sequence_builder(left: Value, right: Value, kind: Any) -> Callable[[Any], Value] | None:
    simple: dict[type, Any] = {tuple: sequences.new_tuple, list: sequences.new_list}
    if found := (simple | {torch.Size: sizes.as_size}).get(kind):
        return found  # type: ignore[no-any-return]
    if any(getattr(each.real, "__dict__", None) for each in (left, right)):
        return None
    maker: list[Any] = [kind] if hasattr(kind, "n_fields") else [tuple.__new__, kind]

    def build(items: list[Value]) -> Value:
        members = sequences.new_tuple(items)
        real = maker[0](*maker[1:], members.real)
        return sequences.new_record(real, maker[0], *map(Constant, maker[1:]), members)

    return build


def _describe(real: Any) -> str:
    kind = type(real)
    if isinstance(real, torch.Tensor):
        device = "" if real.is_cpu else f" on {real.device}"
        return f"a {real.dtype} tensor of shape {list(real.shape)}{device}"
    if real is None or kind in LITERAL_TYPES:
        return "None" if real is None else f"of type {kind.__name__}"
    return f"a {kind.__name__}" + (f" of length {len(real)}" if kind in (list, tuple, dict) else "")
