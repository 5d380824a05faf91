"""A merged value is a new object, where in Python it is one of two. Refuses what shows that."""

from __future__ import annotations

from collections import Counter, deque
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

import torch

from magneto._bytecode.liveness import live_after
from magneto._export.branches.arms import NAME
from magneto._export.places import Line
from magneto._interp.frames import Frame
from magneto._record import stops
from magneto._record.cursors import Cursor
from magneto._record.generators import Activity
from magneto._record.sequences import Items
from magneto._record.stops import Stop
from magneto._record.tables import Table
from magneto._record.values import NUMBER_TYPES, Constant, Input, Value
from magneto._torch import tensors

if TYPE_CHECKING:
    from magneto._export.recorder import ExportRecorder

_NOT_REFERENCES = ("real", "may_be_operand")


class _Watched(list[int]):
    def __init__(self, check: Callable[[int], None]) -> None:
        self._check = check

    def append(self, storage: int) -> None:
        self._check(storage)
        super().append(storage)


class Aliases:
    def __init__(self, r: ExportRecorder) -> None:
        self._r = r
        self._kept: list[Value] = []  # so that no id below is used anew
        self._storages: dict[int, set[int]] = {}  # all that a merged tensor's may be
        self._objects: dict[int, set[int]] = {}  # the same by the ids of real objects
        self._lines: dict[int, Line | None] = {}  # by storage
        self._fixed_births: dict[int, Line | None] = {}
        self._fixed_inputs: dict[int, Line | None] = {}
        r.graph.write_log = _Watched(self._check_write)

    def note(
        self, merged: list[tuple[Value, tuple[Value, Value]]], start: int, line: Line | None
    ) -> None:
        """What was born before `start` is older than the arms."""
        uses = Counter(each for _, pair in merged for each in pair)
        for value, pair in merged:
            if type(value.real) in NUMBER_TYPES:
                continue
            self._kept += value, *pair
            _link(self._objects, id(value.real), [id(each.real) for each in pair])
            if isinstance(value.real, torch.Tensor):
                storage = tensors.storage_id(value.real)
                _link(self._storages, storage, [tensors.storage_id(each.real) for each in pair])
                self._lines[storage] = line
            elif not isinstance(value.real, tuple):
                if any(
                    e.birth < start or e.birth in self._fixed_births or uses[e] > 1 for e in pair
                ):
                    for each in (value, *pair):
                        self._fix(each, line)

    def _fix(self, container: Value, line: Line | None) -> None:
        if type(container) is Input:
            self._fixed_inputs[id(container.real)] = line
            return
        self._fixed_births[container.birth] = line
        if isinstance(container.content, Table):
            self._fixed_births[container.content.birth] = line

    def check_change(self, birth: int) -> None:
        if birth in self._fixed_births:
            raise _changed_container(self._fixed_births[birth])

    def check_effect(self, args: Sequence[Value]) -> None:
        if args and id(args[0].real) in self._fixed_inputs:
            raise _changed_container(self._fixed_inputs[id(args[0].real)])

    def check_identity(self, left: Value, right: Value) -> None:
        if self._objects and left.real is not right.real:
            if _may_meet(self._objects, id(left.real), id(right.real)):
                cause = f"whether two values are one object depends on {NAME}"
                raise _stop(cause, "Set a bool in each arm, and test that.")

    def _check_write(self, storage: int) -> None:
        known = set(self._storages).union(*self._storages.values())
        if storage not in known:
            return
        others = {each for each in known - {storage} if _may_meet(self._storages, each, storage)}
        for tensor in self._visible_tensors():
            if (other := tensors.storage_id(tensor)) in others:
                line = self._lines.get(storage) or self._lines.get(other)
                raise _stop(
                    f"a tensor is written in place that shares memory in one arm of {NAME}",
                    f"The branch is here:\n{line}\nUse the out-of-place form, as in x = x + 1, "
                    "or clone the tensor in the arm that passes it on.",
                )

    def _visible_tensors(self) -> Iterator[torch.Tensor]:
        """All that the program, or its caller, may still read."""
        r, seen = self._r, set()
        pending: list[Any] = [*r.frames, *r.graph.outside_tensors, *(e.args for e in r.effects)]
        while pending:
            if id(each := pending.pop()) in seen:
                continue
            seen.add(id(each))
            if isinstance(each, Value) and isinstance(each.real, torch.Tensor):
                yield each.real
            if isinstance(each, Frame):
                live = live_after(each.routine, each.pc)
                pending += each.function, each.handled, *each.stack, *(each.locals[s] for s in live)
            elif isinstance(each, (list, tuple, deque)):
                pending += each
            elif isinstance(each, dict):
                pending += each.values()
            elif isinstance(each, (Value, Items, Table, Cursor, Activity)):
                if type(each) not in (Input, Constant):  # what is stored outside is in the effects
                    pending += (v for name, v in vars(each).items() if name not in _NOT_REFERENCES)


def _link(origins: dict[int, set[int]], merged: int, pair: list[int]) -> None:
    origins[merged] = {merged}.union(*(origins.get(each, {each}) for each in pair))


def _may_meet(origins: dict[int, set[int]], first: int, second: int) -> bool:
    return not origins.get(first, {first}).isdisjoint(origins.get(second, {second}))


def _stop(cause: str, remedy: str) -> Stop:
    return Stop(stops.Reason("subgraph", "{}", remedy), cause)


def _changed_container(line: Line | None) -> Stop:
    cause = f"a container is changed that is the same as another in one arm of {NAME}"
    return _stop(cause, f"The branch is here:\n{line}\nCopy it in the arm that passes it on.")
