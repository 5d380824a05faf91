"""What is known of the entries of a dict or set, an instance's `__dict__` included."""

from __future__ import annotations

import enum
import types
import weakref
from collections import OrderedDict
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

import torch

from magneto._record import limits, sequences, set_order, stops
from magneto._record.facts import NotAtEntry
from magneto._record.polyfills import protocols
from magneto._record.stops import Stop
from magneto._record.values import (
    LITERAL_TYPES,
    NONE,
    SINGLETON_TYPES,
    Address,
    Constant,
    Input,
    Made,
    Value,
    named_reals,
    now,
    reals,
)
from magneto._trace import checks, effects, steps
from magneto._trace.checks import C_METHOD_TYPES

if TYPE_CHECKING:
    from magneto._record.recorder import Recorder

_IDENTITY_HASHES = (object.__hash__, torch.Tensor.__hash__)
_ALWAYS_PINNED = C_METHOD_TYPES | {types.BuiltinFunctionType, types.MethodWrapperType}
_SETS = (set, frozenset)
_LOWEST_ADDRESS = 1 << 16


class CustomKey(Stop):
    """The key's class has its own `__hash__` and `__eq__`, which have to be traced first."""

    def __init__(self, key: Value) -> None:
        super().__init__(stops.UNSUPPORTED, f"hashing a {type(key.real).__name__} here")
        self.key = key


class Table:
    """The real container says which keys are there now; this says what the guards imply.

    A set's values are None. A key that is known to be missing has no value.
    """

    def __init__(self, real: Any, step: steps.Step | None) -> None:
        self.real = real
        self.step = step
        self.birth = now() if step is None else -1
        bases = (OrderedDict, dict, set, frozenset)
        self.base: Any = (
            dict if type(real) is dict else next(b for b in bases if isinstance(real, b))
        )
        self.values: dict[Any, Value | None] = {}
        self.keys: dict[Any, Value] = {}  # the stored keys that are not literals
        self.complete = step is None  # the guards imply all the keys, and their order
        self.measured = False  # something depends on how many keys there are
        self.written: set[Any] = set()
        self.removed: set[Any] = set()  # if one is there again, it is as another, equal key
        self.cleared = False
        self.entry_keys: list[Any] | None = None  # kept from the first write on
        self.version = 0
        self.instance: weakref.ref[Value] | None = None  # the new object whose `__dict__` it is

    def real_keys(self) -> list[Any]:
        return list(self.base.__iter__(self.real))

    def has_real(self, key: Any) -> bool:
        return bool(self.base.__contains__(self.real, key))

    def key(self, real: Any) -> Value:
        return self.keys.get(real) or Constant(real)


def new_table(real: Any, maker: Any, *args: Value) -> Made:
    """`real` is empty."""
    made = Made(real, maker, *args)
    made.content = Table(real, None)
    return made


def new_namespace(entries: dict[str, Value]) -> Made:
    made = new_table(named_reals(entries), dict)
    made.content.values.update(entries)
    return made


def packed(args: Iterable[Value], kwargs: dict[str, Value]) -> tuple[Value, Value]:
    """A call's arguments as a tuple and a dict, for a polyfill to pass on."""
    return sequences.new_tuple(args), new_namespace(kwargs)


def new_dict(r: Recorder, pairs: Iterable[tuple[Value, Value]]) -> Made:
    made = new_table({}, dict)
    for key, value in pairs:
        store(r, made.content, key, value)
    return made


def model(r: Recorder, container: Value) -> Table:
    if type(container) is Input and not container.owned:
        container = r.own(container)
    if container.content is None:
        if type(container) is Constant and type(container.real) is frozenset:
            table = Table(container.real, None)
            table.values = dict.fromkeys(container.real, NONE)
            return table
        if type(container) is not Input:
            raise Stop(stops.UNSUPPORTED, "a shared dict")
        container.content = Table(container.real, container.step)
        r.tables.append(container.content)
    return container.content  # type: ignore[no-any-return]


def attributes(r: Recorder, obj: Value) -> Value:
    """The instance's `__dict__`; it has one."""
    obj = r.own(obj)
    if obj.attributes is None:
        kind = type(obj.real)
        getter = checks.inherited(kind, "__getattribute__")
        direct = type(getter) is types.WrapperDescriptorType
        real = obj.real.__dict__ if direct else effects.instance_dict(obj.real)
        if type(obj) in (Input, Constant):
            how = (steps.NAMESPACE,) if direct else (steps.CALL, effects.instance_dict)
            found = r.read(real, *how, r.entry_operand(obj), required=False)  # type: ignore[arg-type]
            found.typed = type(real) is dict
            if type(obj) is Constant:
                return r.own(found)
            obj.attributes = r.own(found)
        else:
            if real:
                raise Stop(stops.UNSUPPORTED, f"the attributes of a new {kind.__name__}")
            obj.attributes = new_table(real, dict)
            obj.attributes.content.birth = obj.birth
            obj.attributes.content.instance = weakref.ref(obj)
    return obj.attributes


def admit(r: Recorder, key: Value) -> Any:
    """Guards all that decides which entry the key finds, and gives the real key."""
    real = key.real
    kind = type(real)
    if kind is int and real >= _LOWEST_ADDRESS and type(key) is not Address:
        r.has_address_like_key = True
    if type(key) is Constant:
        return real
    if type(key) is Address:
        r.tell_apart(target := key.args[0])
        if type(target) is Input:
            r.addresses[real] = target
    elif kind in LITERAL_TYPES or kind in SINGLETON_TYPES or issubclass(kind, (type, enum.Enum)):
        r.pin(key)
        if kind is float and real != real:  # a NaN finds only itself
            r.tell_apart(key)
    elif id(real) in r.vouched_keys:
        r.tell_apart(key)
    else:
        r.type_of(key)
        if key.fixed and kind in _ALWAYS_PINNED:
            return real
        hasher, equality = r.lookup(kind, "__hash__"), r.lookup(kind, "__eq__")
        assert hasher and equality
        if hasher.real is None:
            r.pin(hasher)
            r.fail(hash, key)
        by_c = type(equality.real) in C_METHOD_TYPES
        if by_c and hasher.real in (tuple.__hash__, torch.Size.__hash__):
            try:
                for part in sequences.values(r, key):
                    admit(r, part)
            except CustomKey:
                raise CustomKey(key) from None
        elif by_c and hasher.real is frozenset.__hash__:
            keys(r, model(r, key), in_order=False)
        elif by_c and hasher.real in _IDENTITY_HASHES:
            r.pin(hasher)
            r.tell_apart(key)
            if key.may_be_operand:
                r.graph.specialise(r)
        elif kind is weakref.ref and type(key) is Input:
            # It hashes and compares as its target does.
            admit(r, r.read(real(), steps.CALL, key.step))
        else:
            raise CustomKey(key)
    return real


def find_name(r: Recorder, table: Table, name: Any) -> Value | None:
    """`find` for a literal."""
    if name in table.values:
        return table.values[name]
    return _read(r, table, name, name) if table.step else None


def find(r: Recorder, table: Table, key: Value) -> Value | None:
    if _is_absent_count(r, table, key):
        r.type_of(key)
        test = r.read(False, steps.CALL, table.base.__contains__, table.step, key.step)
        r.guard(steps.FALSE, test.step)
        table.measured = True
        return None
    real = admit(r, key)
    if real in table.values or table.step is None:
        return table.values.get(real)
    try:
        operand = real if type(real) is str else r.entry_operand(key)
    except NotAtEntry:
        if isinstance(real, (tuple, frozenset)) or table.has_real(real):
            keys(r, table, in_order=False)
            return find(r, table, table.key(real)) if table.has_real(real) else None
        return None  # it did not exist when the container came in
    return _read(r, table, real, operand)


def _is_absent_count(r: Recorder, table: Table, key: Value) -> bool:
    """As in `step in milestones`, where to guard the int would record on every call."""
    is_count = type(key) is Input and type(key.real) is int and r.is_varying(key)
    is_untouched = table.step is not None and not (table.written or table.cleared)
    return is_count and is_untouched and not table.has_real(key.real)


def _read(r: Recorder, table: Table, key: Any, operand: Any) -> Value | None:
    exact, present = type(table.real) is table.base, table.has_real(key)
    found: Value | None = None
    if present and table.base in (dict, OrderedDict):
        how = (steps.ITEM,) if exact else (steps.CALL, checks.dict_item)
        real = dict.__getitem__(table.real, key)
        found = r.read(real, *how, table.step, operand, required=not table.complete)  # type: ignore[arg-type]
    else:
        found = NONE if present else None
        if table.complete:
            return found
        if exact:
            r.guard(steps.HAS if present else steps.LACKS, table.step, operand)
        else:
            test = r.read(present, steps.CALL, table.base.__contains__, table.step, operand)
            r.guard(steps.TRUE if present else steps.FALSE, test.step)
    table.values[key] = found
    return found


def keys(r: Recorder, table: Table, in_order: bool = True) -> list[Value]:
    if not table.complete:
        _guard_keys(r, table)
    if table.base in _SETS and in_order and (table.step is None or table.written):
        set_order.note(r, table.real)
    return list(map(table.key, table.real_keys()))


def entries(r: Recorder, table: Table) -> list[tuple[Value, Value]]:
    return [(key, value_at(r, table, key)) for key in keys(r, table)]


def entries_of(r: Recorder, container: Value) -> list[tuple[Value, Value]]:
    return entries(r, model(r, container))


def keys_and_values(r: Recorder, container: Value) -> list[Value]:
    return [part for entry in entries_of(r, container) for part in entry]


def value_at(r: Recorder, table: Table, key: Value) -> Value:
    """For a key that `keys` gave."""
    found = table.values.get(key.real)
    if found is None:
        found = _read(r, table, key.real, r.entry_operand(key))
    assert found is not None
    return found


def _guard_keys(r: Recorder, table: Table) -> None:
    at_entry = table.real_keys() if table.entry_keys is None else table.entry_keys
    if len(at_entry) > limits.CONTAINER_LENGTH:
        raise Stop(stops.LIMIT, f"a container of {len(at_entry)} entries is read whole")
    source = table.step
    if type(table.real) is not table.base:
        source = r.read(None, steps.CALL, table.base.__iter__, source).step
    listed = r.read(at_entry, steps.CALL, list, source)
    if all(type(key) is str for key in at_entry):
        r.guard(steps.NAMES_ARE, listed.step, at_entry)
    else:
        r.guard(steps.LENGTH_IS, listed.step, len(at_entry))
        for index, real in enumerate(at_entry):
            key = r.read(real, steps.ITEM, listed.step, index, required=False)
            try:
                admit(r, key)
            except CustomKey:
                r.tell_apart(key)
            if type(real) not in LITERAL_TYPES and real not in table.removed:
                table.keys.setdefault(real, key)
    table.complete = table.measured = True


def length(r: Recorder, table: Table) -> Value:
    if table.complete or table.written:
        return Constant(len(keys(r, table, in_order=False)))
    table.measured = True
    found = r.read(table.base.__len__(table.real), steps.CALL, table.base.__len__, table.step)
    found.typed = True
    return found


def is_empty(r: Recorder, table: Table) -> bool:
    if any(table.values.values()):
        return False
    if table.complete or table.written or type(table.real) is not table.base:
        return not keys(r, table, in_order=False)
    r.guard(steps.TRUE if table.real else steps.FALSE, table.step)
    table.measured, table.complete = True, not table.real
    return not table.real


def store(r: Recorder, table: Table, key: Value, value: Value = NONE) -> None:
    r.before_write(table.birth)
    real = admit(r, key)
    is_new = not table.has_real(real)
    if (is_new and type(real) not in LITERAL_TYPES) or type(key) is Address:
        table.keys[real] = key
    if table.base is set:
        change(r, table, real, set.add, key)
    else:
        change(r, table, real, table.base.__setitem__, key, value)
    table.values[real] = value
    table.version += is_new


def remove(r: Recorder, table: Table, key: Value) -> None:
    """The key has been found."""
    change(r, table, key.real, set.discard if table.base is set else table.base.__delitem__, key)
    table.version += 1
    table.keys.pop(key.real, None)
    if table.step is None:
        del table.values[key.real]
    else:
        table.values[key.real] = None
        table.removed.add(key.real)


def change(r: Recorder, table: Table, real_key: Any, method: Any, *args: Value) -> None:
    r.before_write(table.birth)
    if table.step is not None:
        if table.entry_keys is None and not table.complete:
            table.entry_keys = table.real_keys()
        table.written.add(real_key)
        plain_store = method is dict.__setitem__ and type(table.real) is dict
        r.effect(steps.SET_ITEM if plain_store else method, Input(table.real, table.step), *args)
    method(table.real, *reals(args))


def call_with_custom_key(
    r: Recorder, error: CustomKey, callee: Value, args: list[Value], kwargs: dict[str, Value]
) -> Any:
    """Traces the key's `__hash__` and `__eq__`, and then makes the call with the key they find."""
    if kwargs or len(args) < 2 or args[1] is not error.key:
        raise error
    if not issubclass(type(args[0].real), (dict, set, frozenset)):
        raise error
    stored = sequences.new_tuple(keys(r, model(r, args[0])))
    rest = sequences.new_tuple(args[2:])
    return r.run(protocols.call_with_found_key, callee, args[0], error.key, stored, rest)
