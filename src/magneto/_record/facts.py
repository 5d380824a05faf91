"""The log of a segment, and the facts that it establishes about values from outside.

A value is guarded when it is inspected, and only as far as it is: not when it is passed along.
"""

from __future__ import annotations

import enum
import types
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

from magneto._record import stops
from magneto._record.stops import Stop
from magneto._record.values import (
    LITERAL_TYPES,
    SINGLETON_TYPES,
    Address,
    Constant,
    Drawn,
    Input,
    Late,
    Made,
    Value,
)
from magneto._trace import checks, steps
from magneto._trace.checks import ABSENT, C_METHOD_TYPES, mro_of, namespace_of, unbound_method
from magneto._trace.hints import Hints
from magneto._trace.naming import describe, path_of
from magneto._trace.premises import Premises
from magneto._trace.steps import Guard, Step, Weak

if TYPE_CHECKING:
    from magneto._record.sequences import Items
    from magneto._record.speculation import Transaction
    from magneto._record.tables import Table

_IMMUTABLE_TYPE = 1 << 8
_flags_of = type.__dict__["__flags__"].__get__
_PINNED_TYPES = C_METHOD_TYPES | {types.GetSetDescriptorType}
_VARIABLE_TYPES = (int, float, str)


class NotAtEntry(Exception):
    """The value does not exist yet when the guards run."""


class Effect(NamedTuple):
    action: Any  # a callable, or an expression of `steps`
    args: tuple[Value, ...]
    result: Value | None


def is_immutable_class(cls: type) -> bool:
    return bool(_flags_of(cls) & _IMMUTABLE_TYPE)


def _never_changes(cls: type) -> bool:
    """The classes of polyfills are Magneto's own, and no program can name them."""
    if is_immutable_class(cls):
        return True
    module = namespace_of(cls).get("__module__")
    return type(module) is str and module.startswith("magneto._record.polyfills.")


class Facts:
    def __init__(self, hints: Hints) -> None:
        self.hints = hints
        self.on_pin: Callable[[Any, Input], None] | None = None
        self.transaction: Transaction | None = None  # while what is recorded may not happen
        self.premises = Premises()
        self.checks: list[Step] = []
        self.draws: list[Step] = []
        self.effects: list[Effect] = []
        self.objects: dict[int, Input] = {}  # the outside objects that were looked into
        self.identities: dict[int, Input] = {}  # those that were told apart by identity
        self.addresses: dict[int, Input] = {}  # the outside objects whose `id()` is a key
        self.has_address_like_key = False  # a plain int, which may be such an `id()` too
        self.tables: list[Table] = []
        self.sequences: list[Items] = []
        self.field_users: dict[tuple[type, str], list[Input]] = {}
        self.written_fields: set[tuple[type, str]] = set()
        self.class_writes: dict[str, dict[type, Value]] = {}
        self.has_read_mappingproxy = False  # it may show a class, and would miss a write to that
        self._inherited: dict[tuple[int, str, type | None], Value | None] = {}
        self._weak: dict[int, Any] = {}
        self._asked: dict[Any, Any] = {}

    # The log

    def read(self, real: Any, expression: str, *operands: Any, required: bool = True) -> Input:
        """`required`: the read can fail, so it must be tried even if nothing uses its result."""
        step = Step(expression, operands, required)
        self.checks.append(step)
        return Input(real, step)

    def guard(self, expression: str, *operands: Any) -> None:
        self.checks.append(Guard(expression, operands, True))

    def guard_answer(self, answer: Any, function: Callable[..., Any], *operands: Any) -> None:
        """Guards that the call gives something equal to `answer`."""
        self.guard(steps.EQUALS, self.read(None, steps.CALL, function, *operands).step, answer)

    def effect(self, action: Any, *args: Value, result: Value | None = None) -> None:
        self.before_write(-1)
        self.effects.append(Effect(action, args, result))

    def before_write(self, birth: int) -> None:
        """Call it before any change to an object, or to what is known of it. It may raise Stop."""
        if self.transaction:
            self.transaction.check_write(birth)

    def before_field_write(self, obj: Value, owner: type, name: str) -> None:
        self.before_write(obj.birth)

    def ask(self, question: Callable[..., Any], *constants: Any) -> Any:
        """Guards the answer to a question about constants, which the segment does not change."""
        if question is checks.has_flag and _never_changes(constants[0]):
            return question(*constants)
        key = (id(question), *(c if type(c) is str else id(c) for c in constants))
        if key not in self._asked:
            answer = question(*constants)
            asked = self.read(answer, steps.CALL, question, *map(self.constant_operand, constants))
            self._asked[key] = self.pin(asked), constants
        return self._asked[key][0]

    def constant_operand(self, obj: Any) -> Any:
        if not issubclass(type(obj), (type, enum.Enum)):
            return obj
        if id(obj) not in self._weak:
            lasting = is_immutable_class(obj) if isinstance(obj, type) else not _has_weakrefs(obj)
            self._weak[id(obj)] = obj, obj if lasting else Weak(obj)
        return self._weak[id(obj)][1]

    def entry_operand(self, value: Value) -> Any:
        """The value as the guards can name it; raises NotAtEntry if they cannot."""
        if type(value) is Constant:
            return self.constant_operand(value.real)
        if type(value) is Input:
            return value.step
        if type(value) is Address:
            return self.read(None, steps.CALL, id, self.entry_operand(value.args[0])).step
        if type(value) is Made and issubclass(type(value.real), (tuple, slice)):
            parts = list(map(self.entry_operand, value.args))
            if type(value.maker) is str:
                return self.read(None, value.maker, *parts, required=False).step
            return self.read(None, steps.CALL, value.maker, *parts, required=False).step
        raise NotAtEntry

    # Facts about one value

    def type_of(self, value: Value) -> Any:
        kind = type(value.real)
        if value.typed:
            return kind
        assert type(value) is Input
        if kind in LITERAL_TYPES or kind is tuple or kind is types.MethodType:
            self.guard(steps.TYPE_IS, value.step, kind)
            value.typed = True
        elif kind in SINGLETON_TYPES or kind in _PINNED_TYPES or issubclass(kind, type):
            self.pin(value)
        elif kind is types.BuiltinFunctionType or kind is types.MethodWrapperType:
            if unbound_method(value.real) is None:
                self.pin(value)
            else:
                self.guard(steps.TYPE_IS, value.step, kind)
                value.typed = True
        else:
            self.own(value)
        return kind

    def own(self, value: Value) -> Value:
        """The one value that holds what is known of this object, however it was reached."""
        if type(value) is not Input or value.owned:
            return value
        if value.owner is None:
            first = self.objects.setdefault(id(value.real), value)
            if first is value:
                if not value.typed:
                    self.guard(steps.TYPE_IS, value.step, self.constant_operand(type(value.real)))
                value.typed = value.owned = True
                return value
            self.guard(steps.IS, value.step, first.step)
            value.typed, value.owner = True, first
        return value.owner

    def pin(self, value: Value) -> Any:
        """Guards a literal by value and anything else by identity, and gives the real object."""
        real = value.real
        if value.fixed:
            return real
        if type(value) is not Input:
            if type(value) is Late:
                raise Stop(stops.TENSOR_VALUE, "a number from a tensor or a clock")
            if type(value) is Drawn:
                raise Stop(stops.DRAWN_VALUE, "a test of it, or its exact value")
            what = "an id()" if type(value) is Address else f"a new {type(real).__name__}"
            raise Stop(stops.UNSUPPORTED, f"this use of {what}")
        if type(real) in LITERAL_TYPES:
            if self.hints.impatient and type(real) is not bool and self.is_varying(value):
                raise Stop(stops.CHANGING_VALUE, describe(value.step))
            if self.on_pin:
                self.on_pin(self, value)
            last = self.checks[-1]
            if last.expression is steps.TYPE_IS and last.args[0] is value.step:
                self.checks.pop()
            self.guard(steps.SAME_VALUE, value.step, real)
        else:
            self.guard(steps.IS, value.step, self.constant_operand(real))
        value.fixed = value.typed = True
        value.varies = False
        return real

    def presume(self, value: Value) -> Any:
        """Pins what the program does not branch on. An export may assert it of tensor values."""
        return self.pin(value)

    def is_varying(self, value: Value) -> bool:
        """Whether to compute with it on replay, rather than to guard its value."""
        if value.varies or value.fixed:
            return value.varies
        seen = self.hints.varying_values
        if seen and type(value) is Input and type(value.real) in _VARIABLE_TYPES:
            value.varies = path_of(value.step) in seen
        return value.varies

    def is_same(self, left: Value, right: Value) -> bool:
        if left is right:
            return True
        same = left.real is right.real
        if type(right) is Input and (type(left) is not Input or left.fixed):
            left, right = right, left
        if type(left) is Input is type(right) and _may_be_copies(left, right):
            self.guard(steps.IS if same else steps.IS_NOT, left.step, right.step)
            return same
        if type(left) is not Input or left.fixed:
            for value, other in ((left, right), (right, left)):
                if type(value) in (Late, Drawn) and type(value.real) is type(other.real):
                    self.pin(value)
            return same
        if left.typed and right.typed and type(left.real) is not type(right.real):
            return False
        if type(right) is Constant or type(right) is Input:
            self.guard(steps.IS if same else steps.IS_NOT, left.step, self.entry_operand(right))
            if same and right.fixed:
                left.fixed = left.typed = True
                left.varies = False
        elif type(right) in (Late, Drawn) and self.type_of(left) is type(right.real):
            self.pin(right)
        return same

    def tell_apart(self, value: Value) -> None:
        """Guards that the object is none of the others that were told apart."""
        owner = self.own(value)
        if type(owner) is Input:
            self.identities[id(owner.real)] = owner

    # Facts about classes

    def lookup(self, cls: type, name: str, after: type | None = None) -> Value | None:
        """The attribute as it lies in the MRO. The class itself has been guarded."""
        if name in self.class_writes:
            return self._lookup_written(cls, name, after)
        try:
            return self._inherited[id(cls), name, after]
        except KeyError:
            pass
        real = checks.inherited(cls, name, after)
        found: Value = Constant(real)
        if not all(map(_never_changes, mro_of(cls))):
            start = () if after is None else (self.constant_operand(after),)
            owner = self.constant_operand(cls)
            found = self.read(real, steps.CALL, checks.inherited, owner, name, *start)
            found.step.label = f"{cls.__name__}.{name}"
            if real is ABSENT or type(real) in C_METHOD_TYPES:
                self.pin(found)
            else:
                self.guard(steps.IS_NOT, found.step, ABSENT)
        result = self._inherited[id(cls), name, after] = None if real is ABSENT else found
        return result

    def _lookup_written(self, cls: type, name: str, after: type | None) -> Value | None:
        written, bases = self.class_writes[name], mro_of(cls)
        for index, base in enumerate(bases):
            if after is not None and index <= bases.index(after):
                continue
            self.is_subclass(cls, base)
            if base in written:
                return written[base]
            owner = self.constant_operand(base)
            namespace = self.read(None, steps.CALL, namespace_of, owner).step
            if name in namespace_of(base):
                return self.read(namespace_of(base)[name], steps.ITEM, namespace, name)
            self.guard(steps.LACKS, namespace, name)
        return None

    def classes_are_unchanged(self) -> bool:
        """For use after native code has run in mid-segment."""
        classes = {key: entry[0] for key, entry in self._weak.items()}
        return all(
            checks.inherited(classes[cls], name, after) is (found.real if found else ABSENT)
            for (cls, name, after), found in self._inherited.items()
            if cls in classes and name not in self.class_writes
        )

    def is_subclass(self, cls: type, base: type) -> bool:
        """By the MRO alone."""
        if cls is base or is_immutable_class(cls) or is_immutable_class(base):
            return type.__subclasscheck__(base, cls)
        return bool(self.ask(type.__subclasscheck__, base, cls))


def _may_be_copies(left: Value, right: Value) -> bool:
    """Guards by value do not say whether two equal literals are one object."""
    kind = type(left.real)
    by_value = left.fixed and right.fixed and kind in LITERAL_TYPES and kind is not bool
    return by_value and checks.same_value(left.real, right.real)


def _has_weakrefs(obj: Any) -> bool:
    return bool(type(obj).__weakrefoffset__)
