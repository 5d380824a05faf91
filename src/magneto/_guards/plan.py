"""Sorts a segment's checks into those that snapshots stand in for, and those that must run."""

from __future__ import annotations

import types
import weakref
from collections.abc import Container
from typing import Any

import torch

from magneto._guards.extension import native
from magneto._guards.reads import Watcher
from magneto._torch import memory_layout
from magneto._trace import steps
from magneto._trace.evaluate import Values, operands_of
from magneto._trace.segment import Segment
from magneto._trace.steps import Guard, Recall, Step

Anchor = Step | None  # the step that a group of checks starts from; None for constants

_NO_ANCHOR = Step(steps.TUPLE, ())
_SMALLEST_GROUP = 4  # of checks that are worth an anchor
_SHORT_LIVED = (torch.Tensor, types.MethodType, types.BuiltinFunctionType, types.GeneratorType)


class Plan:
    """Made from one call's values. It holds none of them."""

    def __init__(
        self, segment: Segment, values: Values, restless: Container[Step], adrift: Container[Anchor]
    ) -> None:
        """`restless` checks always run, and `adrift` steps anchor nothing."""
        self.watchers: dict[Anchor, Watcher] = {}
        self.groups: dict[Step, Anchor] = {}
        written = {step.args[0] for step in segment.effects if step.expression == steps.SET_ITEM}
        for step in segment.needed_checks:
            if (anchor := self._anchor_of(step, written)) is _NO_ANCHOR or step in restless:
                continue
            if anchor not in self.watchers:
                if anchor in adrift or (anchor and not _may_anchor(values[anchor])):
                    continue
                self.watchers[anchor] = Watcher(values[anchor] if anchor else None)
            if self.watchers[anchor].watch(step, operands_of(step, values), values.get(step)):
                self.groups[step] = anchor
        self._dissolve_small_groups()
        self._running = [step for step in segment.needed_checks if step not in self.groups]
        used = segment.used(self._running)
        self._results: dict[Anchor, list[Step]] = {anchor: [] for anchor in self.watchers}
        for step, anchor in self.groups.items():
            if step in used:
                self._results[anchor].append(step)
                self.watchers[anchor].snapshot.add_result(values[step])

    def _anchor_of(self, step: Step, written: set[Any]) -> Anchor:
        """The one that all of its operands start from, if the segment writes to none of them."""
        anchor, is_first = None, True
        for arg in step.args:
            if type(arg) is Step:
                start = self.groups.get(arg, arg)
                if arg in written or not (is_first or start is anchor):
                    return _NO_ANCHOR
                anchor, is_first = start, False
        return anchor

    def _dissolve_small_groups(self) -> None:
        for anchor, watcher in list(self.watchers.items()):
            if len(watcher.found) < (_SMALLEST_GROUP if anchor else 1):
                del self.watchers[anchor]
                for step in watcher.found:
                    del self.groups[step]

    def checks(self, snapshots: dict[Anchor, list[Any]]) -> list[Step]:
        """Each group is recalled as soon as its anchor has been read."""
        sequence: list[Step] = []
        for step in (None, *self._running):
            if step is not None:
                sequence.append(_in_c(step))
            if step in self.watchers:
                recall = Recall(steps.CALL, (native.recall, snapshots[step], step), True)
                recall.gives = self._results[step]
                sequence.append(recall)
        return sequence


def _may_anchor(obj: Any) -> bool:
    if issubclass(type(obj), _SHORT_LIVED):
        return False
    try:
        weakref.ref(obj)
    except TypeError:
        return False
    return True


def _in_c(step: Step) -> Step:
    if step.expression == steps.NAMES_ARE:
        return Guard(steps.CALL, (native.names_are, *step.args), True)
    if step.expression == steps.TENSOR_IS and memory_layout.is_stored_plainly(spec := step.args[1]):
        varying = sum(1 << dim for dim, size in enumerate(spec.shape[:8]) if size is None)
        check = native.TensorCheck(spec.matches, varying)
        return Guard(steps.CALL, (check.matches, step.args[0]), True)
    return step
