"""Builds a segment's replay function when it is first needed, and rebuilds it as it learns.

The checks themselves decide. Once they have passed, a snapshot of the memory that they read stands
in for them, and they run again when it differs. What keeps changing is left out of the snapshots.
"""

from __future__ import annotations

import operator
import weakref
from collections import Counter
from typing import Any, NamedTuple

from magneto._collector import collecting_seldom
from magneto._guards import extension
from magneto._guards.plan import Anchor, Plan
from magneto._trace import checks, steps
from magneto._trace.checks import MISS
from magneto._trace.evaluate import Values, evaluate
from magneto._trace.segment import Segment
from magneto._trace.source import GuardFailed, Replay, build_replay, build_test
from magneto._trace.steps import Step

WORTHWHILE_HITS = 64  # a snapshot that goes stale sooner has cost more than it saved
STRIKES = 2  # such early ends, before their cause is left out
ANCHORS = 64  # objects in one place that each have a snapshot, such as the layers in a loop
WASTED_PLANS = 32  # after which every check runs on every call
SLOW_MISSES = 8  # before the checks are compiled to find misses sooner


class _Entry(NamedTuple):
    snapshot: Any
    anchor: weakref.ref[Any] | None
    found: dict[Step, Any]


class _Memory(NamedTuple):
    """What one generated function recalls."""

    groups: dict[Step, Anchor]
    entries: dict[Anchor, list[_Entry]]
    snapshots: dict[Anchor, list[Any]]  # those of the entries, as the function reads them
    run: Replay


class Replayer:
    def __init__(self, segment: Segment, graph: Any) -> None:
        self.segment = segment
        self.run: Replay = self._learn
        self._graph = graph
        self._memory: _Memory | None = None
        self._strikes: Counter[Any] = Counter()
        self._restless: set[Step] = set()
        self._adrift: set[Anchor] = set()
        self._addresses: dict[Step, int] = {}  # of the values, when it last learned
        self._wasted_plans = self._misses = 0
        self._test: Replay | None = None

    def _learn(self, frames: Any, result: Any) -> Any:
        try:
            with collecting_seldom():
                run = self._prepare(frames, result)
        except GuardFailed:
            raise
        except BaseException as error:
            raise GuardFailed from error
        return MISS if run is None else run(frames, result)

    def _prepare(self, frames: Any, result: Any) -> Replay | None:
        if self._wasted_plans >= WASTED_PLANS or not extension.is_usable():
            self._memory = None
            self.run = build_replay(self.segment, None, graph=self._graph)
            return self.run
        if self._test and self._test(frames, result) is MISS:
            return None
        if (values := evaluate(self.segment, frames, result)) is None:
            self._misses += 1
            if self._misses == SLOW_MISSES:
                self._test = build_test(self.segment)
            return None
        try:
            plan = Plan(self.segment, values, self._restless, self._adrift)
            if self._blame(plan, values):
                plan = Plan(self.segment, values, self._restless, self._adrift)
        except checks.Unreadable:  # something has gone since it was checked
            self._wasted_plans += 1
            return self._learn
        if not self._is_current(plan, values, evaluate(self.segment, frames, result)):
            self._wasted_plans += 1
            return self._learn
        return self._adopt(plan, values)

    def _is_current(self, plan: Plan, before: Values, after: Values | None) -> bool:
        """Another thread may have changed something between its check and its snapshot."""
        if after is None:
            return False
        watched = (step for step in before if step in plan.groups or step in plan.watchers)
        unsteady = [step for step in watched if not _is_same(step, before[step], after[step])]
        self._restless.update(unsteady)
        self._adrift.update(unsteady)
        holding = (
            w.snapshot.holds(anchor and after[anchor]) for anchor, w in plan.watchers.items()
        )
        return not unsteady and all(holding)

    def _blame(self, plan: Plan, values: Values) -> bool:
        """Finds why snapshots went stale too soon. Gives whether to leave more out of them."""
        before = len(self._restless) + len(self._adrift)
        addresses, self._addresses = self._addresses, {s: id(v) for s, v in values.items()}
        is_wasted = False
        for anchor, entries in self._memory.entries.items() if self._memory else ():
            current = anchor and values[anchor]
            for entry in entries:
                target = _target(entry)
                if entry.snapshot.hits >= WORTHWHILE_HITS and len(entries) < ANCHORS:
                    continue
                if anchor and (target is None or len(entries) >= ANCHORS):
                    is_wasted = True
                    if self._strike(("anchor", anchor)):  # and what is new along with it
                        self._adrift.add(anchor)
                        self._adrift.update(s for s, at in addresses.items() if at != id(values[s]))
                elif target is current and not entry.snapshot.holds(current):
                    is_wasted = True
                    now = plan.watchers[anchor].found if anchor in plan.watchers else {}
                    changed = [
                        step for step, found in entry.found.items() if now.get(step) != found
                    ]
                    self._restless.update(filter(self._strike, changed))
        self._wasted_plans += is_wasted
        return len(self._restless) + len(self._adrift) > before

    def _strike(self, culprit: Any) -> bool:
        self._strikes[culprit] += 1
        return self._strikes[culprit] >= STRIKES

    def _adopt(self, plan: Plan, values: Values) -> Replay:
        memory = self._memory
        if memory is None or memory.groups != plan.groups:
            snapshots: dict[Anchor, list[Any]] = {anchor: [] for anchor in plan.watchers}
            names = {"graph": self._graph, "learn": self._learn}
            run = build_replay(self.segment, plan.checks(snapshots), **names)
            memory = _Memory(plan.groups, {anchor: [] for anchor in snapshots}, snapshots, run)
        for anchor, watcher in plan.watchers.items():
            current, entries = anchor and values[anchor], memory.entries[anchor]
            if not any(e.snapshot.holds(current) for e in entries if _target(e) is current):
                others = [e for e in entries if (t := _target(e)) is not None and t is not current]
                ref = weakref.ref(current) if anchor else None
                new = _Entry(watcher.snapshot, ref, watcher.found)
                memory.entries[anchor] = entries = [*others, new]
            # Always, as two threads that learn at once may leave the two lists out of step.
            memory.snapshots[anchor][:] = [entry.snapshot for entry in entries]
        self._memory, self.run = memory, memory.run
        return memory.run


def _target(entry: _Entry) -> Any:
    return entry.anchor and entry.anchor()


def _is_same(step: Step, value: Any, again: Any) -> bool:
    """An equal object will not do: the snapshot would have its address, and not hold it."""
    if step.expression == steps.LENGTH:
        return bool(value == again)
    if step.expression == steps.CALL and step.args[0] is list:  # the keys of a dict
        return len(value) == len(again) and all(map(operator.is_, value, again))
    return value is again
