"""Frames as they cross from one segment to the next: a position, and a tuple of real objects."""

from __future__ import annotations

import types
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch

from magneto._bytecode.instructions import NULL
from magneto._bytecode.liveness import live_after
from magneto._interp.frames import FIRST_LOCAL, Frame, Position
from magneto._interp.standins import place_of
from magneto._record import holdings, skipping
from magneto._record.sequences import new_tuple
from magneto._record.values import LITERAL_TYPES, NONE, Constant, Input, Value
from magneto._trace import checks, steps

if TYPE_CHECKING:
    from magneto._record.recorder import Recorder

_ENDING_UNNOTICED = frozenset({*LITERAL_TYPES, type(None), type, torch.Tensor, torch.nn.Parameter})


def freeze(frame: Frame[Value]) -> tuple[Position, list[Value]]:
    """A dead local is dropped if it would have to be built, or be an output of the graph.

    What is from outside costs nothing to keep, and the program may count on its staying alive.
    """
    slots, live = frame.flatten(), live_after(frame.routine, frame.pc)
    dead = set()
    for index in range(len(frame.locals)):
        if index not in live:
            dead.add(index := index + FIRST_LOCAL)
            if slots[index] is not NULL and type(slots[index]) not in (Input, Constant):
                slots[index] = _kept_alive_by(slots[index])
    empty = tuple(i for i, slot in enumerate(slots) if slot is NULL and i not in dead)
    return Position(frame.routine, frame.pc, empty), slots


def _kept_alive_by(dead: Value) -> Value:
    """A tuple of the objects within whose end the program could notice, or None."""
    kept = list(filter(_may_end_noticeably, holdings.reachable([dead])))
    return new_tuple(kept) if kept else NONE


def _may_end_noticeably(value: Value) -> bool:
    kind = type(value.real)
    if type(value) is Input:
        return kind not in _ENDING_UNNOTICED
    return kind is types.GeneratorType and value.content.has_cleanup()


def real_slots(slots: Sequence[Value]) -> tuple[Any, ...]:
    return tuple([NULL if slot is NULL else slot.real for slot in slots])


def thaw(r: Recorder, position: Position, slots: Sequence[Any], source: steps.Step) -> Frame[Value]:
    routine = position.routine
    r.has_skipped_frames |= routine.code is skipping.CODE
    values: list[Value] = [
        NULL if index in position.empty else r.read(real, steps.ITEM, source, index, required=False)
        for index, real in enumerate(slots)
    ]
    for value, name in zip(values[FIRST_LOCAL:], routine.slot_names, strict=False):
        if value is not NULL and value.step is not None:
            value.step.label = name
    for value in values[FIRST_LOCAL + len(routine.slot_names) :]:
        if value is not NULL and value.step and type(value.real) in checks.SIMPLE_ITERATORS:
            value.step.label = "<iterator>"
    if place_of(routine, 0) is None and slots[0].__closure__ is None:
        values[0] = Constant(slots[0])
    return Frame.unflatten(routine, position.pc, values)
