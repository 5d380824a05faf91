"""Steps through a stored segment's checks against a live call, and rebuilds it if they hold."""

from __future__ import annotations

import contextlib
import io
import pickle
import sys
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from magneto import _intrinsics
from magneto._bytecode.decode import decode as routine_of
from magneto._interp.frames import Position
from magneto._store import layout
from magneto._store.environment import gpu_key
from magneto._store.fingerprints import title
from magneto._store.references import Mismatch, Pairing
from magneto._torch import marks, tensors
from magneto._trace import checks, steps
from magneto._trace.evaluate import functions_for
from magneto._trace.naming import describe
from magneto._trace.premises import Premises
from magneto._trace.segment import Segment
from magneto._trace.steps import Name, Step, Weak

_UNLOADED = object()


class Unsettled(Mismatch):
    """The call has yet to do something that it does only once: an import, or a cache's miss."""


class Loaded(NamedTuple):
    segment: Segment
    extras: Any  # as they were given to `encode`
    values: dict[Step, Any]  # what the checks found in this call
    has_local_classes: bool  # so it may fit again, for other classes


def decode(data: bytes, site: Sequence[Position], frames: Any, result: Any) -> Loaded:
    """Raises Mismatch, or whatever a check does."""
    stored: layout.Stored = pickle.loads(data)
    with tensors.no_overrides() if stored.has_overrides else contextlib.nullcontext():
        return _Decoder(stored).decode(site, frames, result)


class _Decoder:
    def __init__(self, stored: layout.Stored) -> None:
        self._stored = stored
        self._pairing = Pairing(stored.references)
        self._weak: dict[int, Weak] = {}
        # By slot, so the pool's entries run backwards from the end: as checks see them, and as
        # steps hold them.
        self._values: list[Any] = [_UNLOADED] * (len(stored.checks.counts) + len(stored.pool))
        self._operands = self._values.copy()

    def decode(self, site: Sequence[Position], frames: Any, result: Any) -> Loaded:
        stored, pairing = self._stored, self._pairing
        if stored.hash_of_witness not in (None, hash(layout.HASH_WITNESS)):
            raise Mismatch("it was recorded under another PYTHONHASHSEED")
        for index, position in zip(stored.site, site, strict=True):
            pairing.offer(index, position.routine.code)
            if pairing.get(index) is not position.routine.code:
                raise Mismatch("it begins in other code")
        self._run_checks(frames, result)
        self._check_surroundings()
        _, fields, chosen, extras = self._unpickled(stored.rest)
        options = tuple((at, self._options(*mark)) for at, mark in chosen)
        fields["traits"] = fields["traits"]._replace(specialize_on=options)
        made = self._operands[: len(stored.checks.counts)]
        return Loaded(
            Segment(checks=made, premises=Premises(), **fields),
            extras,
            dict(zip(made, self._values, strict=False)),
            any("<locals>" in each.title and each.is_class for each in stored.references),
        )

    def _run_checks(self, frames: Any, result: Any) -> None:
        values, operands, functions = self._values, self._operands, functions_for(frames, result)
        all_slots, end = self._stored.operands, 0
        for index, check in enumerate(zip(*self._stored.checks, strict=True)):
            is_guard, expression, count, required, keywords, label = check
            slots, end = all_slots[end : end + count], end + count
            for slot in slots:
                if values[slot] is _UNLOADED:
                    self._load_operand(slot, expression if is_guard else "", slots)
            args = [values[slot] for slot in slots]
            held = tuple([operands[slot] for slot in slots])
            operands[index] = layout.new_step(is_guard, expression, held, required, keywords, label)
            try:
                if keywords:
                    named = dict(zip(keywords, args[-len(keywords) :], strict=True))
                    value = args[0](*args[1 : -len(keywords)], **named)
                else:
                    value = functions[expression](*args)
            except KeyError as missing:
                if args[0] is checks.cached_result or args[0] is sys.modules:
                    raise self._unsettled(f"{describe(operands[index])} is not there yet") from None
                raise Mismatch(f"{describe(operands[index])} is not there") from missing
            if is_guard and not value:
                raise Mismatch(f"a guard fails: {expression} of {', '.join(map(describe, held))}")
            if is_guard and expression == steps.TENSOR_IS:
                self._check_marks(slots[0])
            values[index] = value

    def _unsettled(self, what: str) -> Mismatch:
        """Code that asks whether it is traced must not be run natively to settle."""
        asking = title(_intrinsics.is_compiling)
        asks = any(each.title == asking for each in self._stored.references)
        return Mismatch(what) if asks else Unsettled(what)

    def _load_operand(self, slot: int, guard: str, slots: Sequence[int]) -> None:
        tag, content = self._stored.pool[~slot]
        if tag == layout.LITERAL:
            value = operand = sys.intern(content) if _is_word(content) else content
        elif tag == layout.NAME:
            value = operand = Name(content)
        elif tag == layout.POSITION:
            if type(found := self._values[slots[0]]) is Position:
                self._pairing.offer(content[0], found.routine.code)
            value = operand = Position(routine_of(self._pairing.get(content[0])), *content[1:])
        elif tag == layout.PICKLED:
            value = operand = self._unpickled(content)
        else:
            if guard in layout.FINDING and slot == slots[1]:
                found = self._values[slots[0]]
                self._pairing.offer(content, found if guard == steps.IS else type(found))
            value, operand = self._pairing.get(content), self._pointed_to(tag, content)
        self._values[slot], self._operands[slot] = value, operand

    def _check_marks(self, slot: int) -> None:
        """As within one process, a tensor with no marks can use a trace of one that had some."""
        tensor = self._values[slot]
        if not issubclass(type(tensor), torch.nn.Parameter) and (found := marks.marks_of(tensor)):
            if layout.without_predicates(found) != self._stored.marks.get(slot):
                raise Mismatch(f"{describe(self._operands[slot])} has other marks")

    def _options(self, slot: int, dim: int) -> tuple[Any, ...]:
        mark = marks.marks_of(self._values[slot]).get(dim) or self._stored.marks[slot][dim]
        if None in mark.specialize_on:
            raise Mismatch(f"{describe(self._operands[slot])} lacks a predicate in its mark")
        return mark.specialize_on

    def _check_surroundings(self) -> None:
        stored = self._stored
        if any(self._pairing.get(at).co_filename != name for at, name in stored.filenames.items()):
            raise Mismatch("a file has moved, and the program may read its name")
        devices = [torch.device(name) for name in stored.gpus]
        if any((each.index or 0) >= torch.cuda.device_count() for each in devices):
            raise Mismatch("it was recorded on a GPU that is not here")
        if gpu_key(devices) != stored.gpus:
            raise Mismatch("it was recorded on another GPU")

    def _unpickled(self, data: bytes) -> Any:
        return _Unpickler(data, self._pointed_to).load()

    def _pointed_to(self, tag: int, index: int) -> Any:
        if tag == layout.CHECK:
            return self._operands[index]
        if tag == layout.CLASS_OF_CHECK:
            return Weak(type(self._values[index]))
        obj = self._pairing.get(index)
        if tag == layout.WEAK_REFERENCE:
            return self._weak.get(index) or self._weak.setdefault(index, Weak(obj))
        return obj.co_filename if tag == layout.FILE else obj


def _is_word(literal: Any) -> bool:
    """A single character is unique already, and need not be the interned one."""
    return type(literal) is str and len(literal) > 1


class _Unpickler(pickle.Unpickler):
    def __init__(self, data: bytes, resolve: Callable[[int, int], Any]) -> None:
        super().__init__(io.BytesIO(data))
        self._resolve = resolve

    def find_class(self, module: str, name: str) -> Any:
        found = super().find_class(module, name)
        return self._resolve if found is layout.pointer else found
