"""Calls that NumPy itself makes on replay: folded, among the guards, or after a random draw."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch

from magneto._record import limits, pure, sequences, stops
from magneto._record.libraries.arrays import sharing
from magneto._record.libraries.arrays.values import (
    SCALAR_TYPES,
    HostArray,
    Memory,
    Phase,
    Sharing,
    is_numpy,
)
from magneto._record.recorder import Recorder
from magneto._record.stops import Stop
from magneto._record.values import (
    NUMBER_TYPES,
    Arguments,
    Constant,
    Drawn,
    Input,
    Keywords,
    Late,
    Value,
    named_reals,
)
from magneto._trace import arrays as replay
from magneto._trace import steps
from magneto._trace.naming import path_of
from magneto._trace.steps import Step

_DTYPE_CLASSES = {*SCALAR_TYPES, *NUMBER_TYPES, complex, np.integer, np.floating, np.number}


class Traits(NamedTuple):
    name: str
    writes: bool = False  # to its first argument
    elementwise: bool = False  # no number has a bearing on the shape of its result
    shaped_by_values: bool = False  # the contents of its arrays have


def as_host_array(r: Recorder, value: Value) -> HostArray:
    """Guards all about an array from outside, but for its contents."""
    if type(value) is HostArray:
        return value
    owner = r.own(value)
    if type(owner) is not Input:
        raise Stop(stops.TENSOR_VALUE, "an array that comes from a tensor")
    if owner.content is None:
        if owner.real.dtype.type not in SCALAR_TYPES:
            raise Stop(stops.UNSUPPORTED, f"an array of {owner.real.dtype.name}")
        r.guard_answer(replay.form_of(owner.real), replay.form_of, owner.step)
        owner.content = HostArray(owner.real, Memory(Phase.GUARDS, Sharing(owner)), owner.step)
    return owner.content  # type: ignore[no-any-return]


def is_varying(r: Recorder, value: Value) -> bool:
    if type(value) is Input and type(value.real) in SCALAR_TYPES and not value.fixed:
        value.varies = value.varies or path_of(value.step) in r.hints.varying_values
    return r.is_varying(value)


class _Packed(NamedTuple):
    """A tuple, list or slice of operands, as it was at the time of the call."""

    kind: type
    parts: list[Any]


class Call:
    """One call with its operands guarded. It runs once for real, and is then logged."""

    def __init__(
        self,
        r: Recorder,
        function: Any,
        traits: Traits,
        args: Arguments,
        kwargs: Keywords,
        receiver: Input | None = None,
    ) -> None:
        self._r = r
        self._function = function
        self._traits = traits
        self._args = [arg.real for arg in args]
        self._kwargs = named_reals(kwargs)
        self.arrays: list[HostArray] = []
        self._given: list[Value] = []  # the same, as the program has them
        self._numbers: list[Value] = []  # those that vary
        self._operands = [self._admit(value, 8) for value in (*args, *kwargs.values())]
        if receiver:
            self._args.insert(0, receiver.real)
            self._operands.insert(0, receiver.step)
        self.phase = Phase.KNOWN
        for number in self._numbers:
            self.phase = max(self.phase, Phase.DRAWS if type(number) is Drawn else Phase.GUARDS)
        for array in self.arrays:
            self.phase = max(self.phase, array.memory.phase)

    def _admit(self, value: Value, depth: int) -> Any:
        r, real = self._r, value.real
        kind = type(real)
        if kind is np.ndarray:
            self.arrays.append(array := as_host_array(r, value))
            self._given.append(value)
            sharing.note_use(r, array, self._traits.name)
            return array
        if type(value) is Late:
            raise Stop(stops.TENSOR_VALUE, f"an operand of {self._traits.name}")
        if (kind in NUMBER_TYPES or kind in SCALAR_TYPES) and is_varying(r, value):
            r.type_of(value)
            self._numbers.append(value)
            return value.step
        if pure.is_scalar(real) or (kind is type and real in _DTYPE_CLASSES):
            return r.constant_operand(r.pin(value))
        if depth and kind is slice:
            parts = pure.slice_parts(r, value)
            return _Packed(slice, [self._admit(part, 0) for part in parts])
        if depth and kind in pure.SEQUENCE_TYPES:
            return _Packed(kind, [self._admit(v, depth - 1) for v in sequences.values(r, value)])
        raise Stop(stops.UNSUPPORTED, f"passing a {kind.__name__} to {self._traits.name}")

    def run(self) -> Any:
        """Raises Stop, with nothing changed, if the call cannot be logged."""
        traits, restore = self._traits, None
        if traits.writes:
            restore = self._prepare_write()
        try:
            real = replay.strictly(self._function, *self._args, **self._kwargs)
        except Exception:
            if restore:
                restore()
            raise Stop(stops.RAISES, traits.name) from None
        if not traits.writes:
            self._check_result(real)
        return real

    def _prepare_write(self) -> Callable[[], None] | None:
        target, memory = self.arrays[0].real, self.arrays[0].memory
        if memory.sharing.outside or memory.sharing.tensors:
            raise Stop(stops.UNSUPPORTED, "writing to an array from outside, or under a tensor,")
        self.phase = max(self.phase, memory.used_in)
        if self.phase is not Phase.KNOWN:
            self.arrays[0].operand()  # a table is copied as it is before the write
        if self._function is np.ndarray.__setitem__ or not target.flags.writeable:
            return None  # to do it over again does no harm
        return functools.partial(np.copyto, target, target.copy())

    def _check_result(self, real: Any) -> None:
        name, parts = self._traits.name, list(_leaves(real))
        for part in parts:
            kind = part.dtype.type if type(part) is np.ndarray else type(part)
            if kind is not torch.Tensor and not (kind in SCALAR_TYPES or pure.is_scalar(part)):
                raise Stop(stops.UNSUPPORTED, f"this result of {name}")
        if self.phase is Phase.KNOWN:
            if len(parts) > limits.CONTAINER_LENGTH:
                raise Stop(stops.LIMIT, f"{name} gives {len(parts)} items")
            return
        if len(parts) > limits.LISTED_ELEMENTS:
            raise Stop(stops.LIMIT, f"{name} gives {len(parts)} items")
        if self._traits.elementwise or all(type(part) is not np.ndarray for part in parts):
            return
        shaping = list(self._numbers)
        if self._function is np.ndarray.__getitem__ and self._numbers:
            keys = self._args[1] if type(self._args[1]) is tuple else (self._args[1],)
            shaping = shaping if any(type(key) is slice for key in keys) else []
        drawn = any(type(number) is Drawn for number in shaping) or any(
            array.memory.phase is Phase.DRAWS
            and (self._traits.shaped_by_values or (index and array.real.dtype.kind == "b"))
            for index, array in enumerate(self.arrays)
        )
        if drawn:
            raise Stop(stops.VALUE_DEPENDENT, name)
        if shaping and self._r.hints.impatient:
            raise Stop(stops.CHANGING_VALUE, f"an operand of {name}")

    def log(self, real: Any) -> Step:
        """A step that repeats the call, and checks that the result has the same form."""
        r, phase = self._r, max(self.phase, Phase.GUARDS)
        log = r.draws if phase is Phase.DRAWS else r.checks
        operands = [_operand(operand, log) for operand in self._operands]
        head: tuple[Any, ...] = (replay.with_guards,)
        if phase is Phase.DRAWS:
            undo = _Packed(tuple, [_Packed(tuple, list(step.args)) for step in r.undo])
            head = replay.after_draws, _operand(undo, log)
        arguments = *head, replay.form_of(real), self._function, *operands
        # One that is not known may raise or warn, so it runs even if nothing uses its result.
        required = self.phase is not Phase.KNOWN
        log.append(step := Step(steps.CALL, arguments, required, tuple(self._kwargs)))
        step.label = self._traits.name
        for array in self.arrays:
            array.memory.used_in = max(array.memory.used_in, phase)
        return step

    def finish(self, real: Any) -> Value:
        if self._traits.writes:
            if self.phase is not Phase.KNOWN:
                self.log(real)
                self.arrays[0].memory.phase = self.phase
            return Constant(None) if real is None else self._given[0]
        if self.phase is not Phase.KNOWN:
            return self._computed(real, self.log(real), [])
        arrays = [part for part in _leaves(real) if type(part) is np.ndarray]
        if all(self._viewed(array) is None and _is_dense(array) for array in arrays):
            if len(arrays) == 1 or all(array.base is None for array in arrays):
                return self._folded(real)
        if type(real) is np.ndarray and len(self.arrays) == 1 and (base := self._viewed(real)):
            # A view does not read the contents, so its step can be logged at any later time.
            same = self._given[0] if real is base.real else None
            return same or HostArray(real, base.memory, lambda: self.log(real))
        return self._computed(real, self.log(real), [])

    def _viewed(self, array: Any) -> HostArray | None:
        return next(
            (a for a in self.arrays if a.real is array or np.may_share_memory(a.real, array)), None
        )

    def _folded(self, real: Any) -> Value:
        r = self._r
        if type(real) is np.ndarray:

            def table() -> Step:
                return r.read(None, steps.CALL, replay.Table(real), required=False).step

            return HostArray(real, Memory(Phase.KNOWN), table)
        if type(real) is tuple or type(real) is list:
            return _sequence(real, list(map(self._folded, real)))
        return Constant(real)

    def _computed(self, real: Any, step: Step, siblings: list[HostArray]) -> Value:
        drawn = self.phase is Phase.DRAWS
        if type(real) is tuple or type(real) is list:
            parts = [Step(steps.ITEM, (step, index)) for index in range(len(real))]
            (self._r.draws if drawn else self._r.checks).extend(parts)
            pairs = zip(real, parts, strict=True)
            return _sequence(real, [self._computed(*pair, siblings) for pair in pairs])
        if type(real) is np.ndarray:
            for array, given in zip(self.arrays, self._given, strict=True):
                if array.real is real:
                    return given
            related = (each for each in siblings if np.may_share_memory(each.real, real))
            base = self._viewed(real) or next(related, None)
            memory = base.memory if base else Memory(self.phase)
            memory.used_in = max(memory.used_in, Phase.GUARDS)
            made = HostArray(real, _in_phase(memory, self.phase), step)
            siblings.append(made)
            return made
        if real is None or self.phase is Phase.KNOWN:
            return Constant(real)
        if drawn:
            return Drawn(real, step)
        number = Input(real, step)
        number.typed = number.varies = True
        return number


def _in_phase(memory: Memory, phase: Phase) -> Memory:
    """A view at a place that varies is no longer known, nor there before that place is."""
    if memory.sharing.outside and phase > memory.phase:
        return Memory(phase, memory.sharing)  # nothing writes to it, so its other views stay early
    memory.phase = max(memory.phase, phase)
    return memory


def apply(r: Recorder, function: Any, traits: Traits, args: Arguments, kwargs: Keywords) -> Value:
    call = Call(r, function, traits, args, kwargs)
    return call.finish(call.run())


def holds(real: Any, test: Callable[[Any], bool] = is_numpy, depth: int = 8) -> bool:
    """Whether anything in these nested lists and tuples passes the test."""
    if type(real) is tuple or type(real) is list:
        return depth > 0 and any(holds(item, test, depth - 1) for item in real)
    return test(real)


def _operand(operand: Any, log: list[Step]) -> Any:
    if type(operand) is HostArray:
        return operand.operand()
    if type(operand) is not _Packed:
        return operand
    parts = tuple(_operand(part, log) for part in operand.parts)
    if not any(isinstance(part, (Step, steps.Weak)) for part in parts):
        return slice(*parts) if operand.kind is slice else operand.kind(parts)
    if operand.kind is slice:
        log.append(Step(steps.CALL, (slice, *parts)))
    else:
        log.append(Step(steps.LIST if operand.kind is list else steps.TUPLE, parts))
    return log[-1]


def _leaves(real: Any) -> Iterator[Any]:
    if type(real) is tuple or type(real) is list:
        for item in real:
            yield from _leaves(item)
    else:
        yield real


def _sequence(real: Any, items: list[Value]) -> Value:
    return sequences.new_list(items) if type(real) is list else sequences.new_tuple(items)


def _is_dense(array: Any) -> bool:
    """Whether a copy of it has the same form."""
    return bool(replay.form_of(np.empty_like(array, order="K")) == replay.form_of(array))
