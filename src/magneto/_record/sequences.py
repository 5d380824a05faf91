"""What is known of the items of a tuple, list or deque."""

from __future__ import annotations

import operator
from collections import deque
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from magneto._record import limits, stops
from magneto._record.stops import Stop
from magneto._record.values import Constant, Input, Made, Value
from magneto._trace import steps

if TYPE_CHECKING:
    from magneto._record.recorder import Recorder


class Items:
    """A sequence from outside is read only as far as the program looks into it."""

    def __init__(self, real: Any, step: steps.Step | None, values: Any = None) -> None:
        self.real = real
        self.step = step
        self.base: Any = (
            tuple if isinstance(real, tuple) else list if isinstance(real, list) else deque
        )
        self.values = values  # all of them, once the length is known
        self.written = False
        if values is None:
            self.entry_length = self.base.__len__(real)
            self.read: dict[int, Value] = {}
            self.appended: list[Value] = []
            self.length: Value | None = None
            self.at_entry: Any = None  # a copy of a deque, which may drop items as it grows


def new_tuple(values: Iterable[Value]) -> Value:
    values = list(values)
    real = tuple([value.real for value in values])
    for value in values:
        if type(value) is not Constant or isinstance(value.real, type):
            made = Made(real, steps.TUPLE, *values)
            made.content = Items(real, None, values)
            return made
    return Constant(real)


def new_list(values: Iterable[Value]) -> Made:
    values = list(values)
    made = Made([value.real for value in values], list)
    made.content = Items(made.real, None, values)
    return made


def new_record(real: tuple[Any, ...], maker: Any, *args: Value) -> Made:
    """An instance of a subclass of tuple. The last argument is a tuple of its items."""
    made = Made(real, maker, *args)
    items = args[-1]
    values = items.content.values if items.content else list(map(Constant, items.real))
    made.content = Items(real, None, values)
    return made


def model(r: Recorder, sequence: Value) -> Items:
    if type(sequence) is Constant:
        if not isinstance(sequence.real, tuple):
            raise Stop(stops.UNSUPPORTED, "a shared list")
        return Items(sequence.real, None, list(map(Constant, sequence.real)))
    if type(sequence.real) is tuple:
        r.type_of(sequence)
    else:
        sequence = r.own(sequence)
    if sequence.content is None:
        if type(sequence) is not Input:
            raise Stop(stops.TENSOR_VALUE, "the items of a sequence")
        sequence.content = Items(sequence.real, sequence.step)
        if sequence.content.base is not tuple:
            r.sequences.append(sequence.content)
    return sequence.content  # type: ignore[no-any-return]


def values(r: Recorder, sequence: Value) -> Any:
    """All the items. Whoever changes the list that this gives must change the real one too."""
    items = model(r, sequence)
    if items.values is None:
        count = items.entry_length
        if count > limits.CONTAINER_LENGTH:
            raise Stop(stops.LIMIT, f"a sequence of {count} items is read whole")
        if type(items.real) is items.base:
            r.guard(steps.LENGTH_IS, items.step, count)
        else:
            r.guard(steps.EQUALS, _read_length(r, items).step, count)
        found = [
            items.read.get(index) or items.read.get(index - count) or _read(r, items, index, False)
            for index in range(count)
        ]
        items.values = found + items.appended
        if items.base is deque:
            items.values = deque(items.values, deque_limit(r, sequence))
    return items.values


def deque_limit(r: Recorder, queue: Value) -> int | None:
    if type(queue) is not Input:
        return queue.real.maxlen  # type: ignore[no-any-return]
    return r.pin(r.read(queue.real.maxlen, steps.ATTRIBUTE, queue.step, steps.Name("maxlen")))  # type: ignore[no-any-return]


def item(r: Recorder, sequence: Value, index: int) -> Value | None:
    """None if the index is out of range."""
    items = model(r, sequence)
    if items.values is None and not (items.appended and items.base is deque):
        if -len(items.appended) <= index < 0:
            return items.appended[index]
        at_entry = index + len(items.appended) if index < 0 else index
        if -items.entry_length <= at_entry < items.entry_length:
            if at_entry not in items.read:
                items.read[at_entry] = _read(r, items, at_entry, True)
            return items.read[at_entry]
    everything = values(r, sequence)
    return everything[index] if -len(everything) <= index < len(everything) else None


def item_at_varying(r: Recorder, sequence: Value, index: Input) -> Value | None:
    """The item at an index that the guards compute; None if the index has to be pinned."""
    items = model(r, sequence)
    if items.step is None or items.written or type(items.real) is not items.base:
        return None
    if not -len(items.real) <= index.real < len(items.real):
        return None
    r.type_of(index)
    return r.read(items.real[index.real], steps.ITEM, items.step, index.step)


def length(r: Recorder, sequence: Value) -> Value:
    items = model(r, sequence)
    if items.values is not None or (items.appended and items.base is deque):
        return Constant(len(values(r, sequence)))
    if items.length is None:
        items.length = _read_length(r, items)
    if not items.appended:
        return items.length
    return r.compute(operator.add, items.length, Constant(len(items.appended)))


def is_empty(r: Recorder, sequence: Value) -> bool:
    items = model(r, sequence)
    if items.values is None and items.base is not deque:
        if items.appended or items.read:
            return False
        if items.entry_length:
            r.guard(steps.TRUE, _read_length(r, items).step)
            return False
    return not values(r, sequence)


def append(r: Recorder, sequence: Value, value: Value) -> None:
    r.before_write(sequence.birth)
    items = model(r, sequence)
    if items.base is deque and items.values is None and not items.written:
        items.at_entry = list(deque.__iter__(items.real))
    (items.appended if items.values is None else items.values).append(value)
    log_change(r, sequence, "append", value)
    items.base.append(items.real, value.real)


def log_change(r: Recorder, sequence: Value, method: str, *args: Value) -> None:
    items = model(r, sequence)
    items.written = True
    if items.step is not None:
        r.effect(getattr(items.base, method), sequence, *args)


def _read(r: Recorder, items: Items, index: int, required: bool) -> Value:
    if items.at_entry is not None:
        real = items.at_entry[index]
    else:
        real = items.base.__getitem__(items.real, index % items.entry_length)
    if type(items.real) is items.base:
        return r.read(real, steps.ITEM, items.step, index, required=required)
    return r.read(real, steps.CALL, items.base.__getitem__, items.step, index, required=required)


def _read_length(r: Recorder, items: Items) -> Input:
    if type(items.real) is items.base:
        found = r.read(items.entry_length, steps.LENGTH, items.step, required=False)
    else:
        found = r.read(
            items.entry_length, steps.CALL, items.base.__len__, items.step, required=False
        )
    found.typed = True
    return found
