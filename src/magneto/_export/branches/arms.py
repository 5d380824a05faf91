"""Records one arm of a branch on a copy of the frame, so that none of it has happened."""

from __future__ import annotations

import contextlib
import copy
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch

from magneto._bytecode import flow
from magneto._bytecode.instructions import NULL
from magneto._errors import ExportError
from magneto._export import places
from magneto._export.places import Line
from magneto._interp.frames import Frame
from magneto._interp.machine import HandBack, Machine
from magneto._record import cursors, speculation, stops
from magneto._record.cursors import Cursor
from magneto._record.stops import Abandon, Leaving, Stop
from magneto._record.tensors.outlining import Outline, Stretch
from magneto._record.values import Made, Value, boolean
from magneto._torch import tensors

if TYPE_CHECKING:
    from magneto._export.recorder import ExportRecorder

NAME = "a branch on tensor values"
CONTENTS = "cell_contents"
_EFFECT_REMEDY = (
    "Give the value to a local variable in each arm, and store, append or draw after the `if`."
)
_ITERATOR_REMEDY = "Give the loop, `any` or `all` a list: put list(...) around the generator."
_SPENT = stops.Reason(
    "subgraph",
    "an iterator is used after a loop over it that tensor values may have ended early",
    "Give each loop a list or an iterator of its own.",
)


@dataclass
class Arm:
    frame: Frame[Value]  # as the arm has left it
    outline: Outline
    cells: dict[int, Value]  # what the frame's own cells hold, by slot
    iterators: dict[Value, Value]  # the original of each copy
    written: set[int]  # storages
    is_grad_enabled: bool
    start: int  # what it made was born after this
    operands: list[Value]  # kept alive, so that their storages' ids stay theirs

    def stack(self) -> list[Value]:
        """With the original in place of each iterator that has not moved."""
        return [
            each if self.has_moved(each) else self.iterators.get(each, each)
            for each in self.frame.stack
        ]

    def has_moved(self, twin: Value) -> bool:
        original = self.iterators.get(twin)
        return original is not None and _progress(original.content) != _progress(twin.content)

    def retire_iterators(self) -> None:
        """How far they have come now depends on the arm."""
        for twin, original in self.iterators.items():
            if self.has_moved(twin):
                for cursor in _with_inner(original.content):
                    cursor.__class__ = _Spent


class _Spent(Cursor):
    def check(self, r: Any) -> None:
        raise Stop(_SPENT, "")


class _Transaction(speculation.Transaction):
    def __init__(self, outer: speculation.Transaction | None, cells: Iterable[Value]) -> None:
        super().__init__(outer)
        self._cells = {cell.birth for cell in cells}
        self.layouts: dict[Value, tuple[Any, ...]] = {}

    def check_write(self, birth: int) -> None:
        if birth not in self._cells:
            super().check_write(birth)

    def note_operands(self, operands: Iterable[Value]) -> None:
        super().note_operands(operands := list(operands))
        for tensor in operands:
            self.layouts.setdefault(tensor, _layout(tensor.real))


def here(r: ExportRecorder) -> Line | None:
    place = stops.user_place((frame.routine, frame.pc) for frame in r.frames)
    return place and Line(place.filename, place.line)


def own_cells(frame: Frame[Value]) -> dict[int, Value]:
    names, own = frame.routine.slot_names, frame.routine.code.co_cellvars
    return {
        slot: value
        for slot, value in enumerate(frame.locals)
        if names[slot] in own and type(value) is Made and CONTENTS in (value.fields or ())
    }


@contextlib.contextmanager
def pretending(r: ExportRecorder, cells: Iterable[Value] = ()) -> Iterator[_Transaction]:
    """A write to a tensor only seems to happen, so any may be written."""
    from magneto._torch.stand_ins import StandIns

    outer = r.transaction
    r.transaction = inner = _Transaction(outer, cells)
    inner.stand_ins = inner.stand_ins or StandIns()
    try:
        with inner.stand_ins.running(filler=1, may_write_anywhere=True):
            yield inner
    finally:
        r.transaction = outer


def record(r: ExportRecorder, outcome: bool, join: int | None) -> Arm:
    """Runs the top frame from its test to `join` or an exit. Escaped gets out if the arm raises."""
    original, branch = r.frames[-1], here(r)
    cells, writes = own_cells(original), len(r.graph.write_log)
    with _explaining(r, branch), speculation.transaction(r, NAME), _restoring(cells.values()):
        stretch, had_grad = Stretch(r), torch.is_grad_enabled()
        try:
            with pretending(r, cells.values()) as transaction:
                frame, iterators = _fork(original)
                _run(r, frame, outcome, join, branch)
        except BaseException:
            stretch.drop()
            raise
        has_grad = torch.is_grad_enabled()  # a `return` may have left a `no_grad` block
        torch.set_grad_enabled(had_grad)
        outline = stretch.cut([])
        for tensor, layout in transaction.layouts.items():
            if tensor.node in outline.free and layout != _layout(tensor.real):
                raise Stop(stops.TENSOR_METADATA, "an operation")
        contents = {slot: contents_of(cell) for slot, cell in cells.items()}
        written, operands = set(r.graph.write_log[writes:]), list(transaction.layouts)
        del r.graph.write_log[writes:]
    return Arm(frame, outline, contents, iterators, written, has_grad, transaction.start, operands)


def _run(
    r: ExportRecorder, frame: Frame[Value], outcome: bool, join: int | None, branch: Line | None
) -> None:
    frames, floor = r.frames, len(r.frames) - 1
    ends = flow.exits(frame.routine) | ({join} if join is not None else set())
    original, frames[-1] = frames[-1], frame
    machine = Machine(r, frames, floor)
    try:
        machine.take_operation()
        machine.deliver(boolean(outcome))
        with _explaining(r, branch):
            while frames[-1] is not frame or frame.pc not in ends:
                machine.advance(until=ends if frames[-1] is frame else ())
    finally:
        frames[floor:] = [original]


@contextlib.contextmanager
def _explaining(r: ExportRecorder, branch: Line | None) -> Iterator[None]:
    def refusal(cause: str, remedy: str, line: Line | None = None) -> ExportError:
        line = line or here(r)
        if line != branch:
            remedy = f"The branch is here:\n{branch}\n{remedy}"
        return places.refusal(f"in an arm of {NAME}, {cause}", line, remedy)

    try:
        yield
    except (Stop, Leaving) as stop:
        place, remedy = getattr(stop, "place", None), stop.reason.remedy
        if stop.reason is stops.OUTSIDE_EFFECT:
            remedy = _ITERATOR_REMEDY if "iterator" in stop.detail else _EFFECT_REMEDY
        elif stop.reason.remedy == stops.UNSUPPORTED.remedy:
            remedy = "Do it before or after the `if`."
        line = place and Line(place.filename, place.line)
        raise refusal(stop.reason.cause.format(stop.detail), remedy, line) from None
    except HandBack as handing:
        raise refusal(stops.NATIVE_FRAME.cause.format(handing), "Move it out of the arm.") from None
    except Abandon as abandon:
        if abandon.thrown is NULL:
            raise
        cause = f"an operation raises {type(abandon.thrown).__name__}: {abandon.thrown}"
        raise refusal(cause, "Both arms must work for the example's sizes.") from None


def contents_of(cell: Value) -> Value:
    assert cell.fields is not None
    return cell.fields[CONTENTS] or NULL  # type: ignore[no-any-return]


@contextlib.contextmanager
def _restoring(cells: Iterable[Value]) -> Iterator[None]:
    before = {cell: contents_of(cell) for cell in cells}
    try:
        yield
    finally:
        for cell, value in before.items():
            cell.fields = {CONTENTS: None if value is NULL else value}
            cell.real.cell_contents = None if value is NULL else value.real
            if value is NULL:
                del cell.real.cell_contents


def _layout(tensor: torch.Tensor) -> tuple[Any, ...]:
    return tensor.shape, tensor.stride(), tensor.storage_offset(), tensors.storage_id(tensor)


def _fork(original: Frame[Value]) -> tuple[Frame[Value], dict[Value, Value]]:
    """An arm may run the rest of a `for` loop, so it gets its own copy of the iterator."""
    frame, iterators = original.copy(), dict[Value, Value]()
    frame.generator = NULL
    for index, value in enumerate(frame.stack):
        if type(value) is Made and isinstance(value.content, Cursor):
            twin = cursors.new_iterator(iter(()), _copy_of(value.content, {}))
            frame.stack[index], iterators[twin] = twin, value
    return frame, iterators


def _copy_of(cursor: Cursor, copies: dict[Cursor, Cursor]) -> Cursor:
    if cursor not in copies:
        copies[cursor] = twin = copy.copy(cursor)
        for name, part in vars(cursor).items():
            if isinstance(part, Cursor):
                setattr(twin, name, _copy_of(part, copies))
            elif _are_cursors(part):
                setattr(twin, name, [_copy_of(each, copies) for each in part])
    return copies[cursor]


def _are_cursors(part: Any) -> bool:
    return type(part) is list and bool(part) and isinstance(part[0], Cursor)


def _with_inner(cursor: Cursor) -> list[Cursor]:
    found = [cursor]
    for part in vars(cursor).values():
        for inner in [part] if isinstance(part, Cursor) else part if _are_cursors(part) else ():
            found += _with_inner(inner)
    return found


def _progress(cursor: Cursor) -> list[Any]:
    """An inner branch may have retired it, which counts as moving."""
    parts = (part for each in _with_inner(cursor) for part in (type(each), *vars(each).values()))
    return [part for part in parts if isinstance(part, (int, type))]
