"""Where compiles lie on an axis from 0 to 100, on which long idle stretches are cut short."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

from magneto._journal import RECORDED
from magneto._report.collection import Collection, Entry

MOST_ROWS = 200
_MOST_CUTS = 10
_CUT_WIDTH = 0.03  # as a part of the time that is not cut
_LABEL_WIDTH = 17  # so that labels stay apart on a phone
_FINEST = 0.2  # bars of the overview that are closer than this become one


class Phase(NamedTuple):
    kind: str  # "record", "load", "wait" or "kernels"
    start: float  # in seconds since the program began
    seconds: float


class Bar(NamedTuple):
    kind: str
    left: float
    width: float
    seconds: float


class Timeline:
    def __init__(self, collection: Collection) -> None:
        entries = collection.entries
        phases = [[*_phases(entry, collection.started)] for entry in entries]
        every = sorted(itertools.chain(*phases), key=lambda phase: phase.start)
        self._length = max(collection.ended - collection.started, 1e-6)
        self._cuts = _long_gaps(every, self._length)
        self._kept = self._length - sum(end - start for start, end in self._cuts)
        self.cuts = [self._bar(Phase("idle", start, end - start)) for start, end in self._cuts]
        self.ticks = [*self._ticks()]
        self.overview = _merged([self._bar(phase) for phase in every])
        self.kinds = {bar.kind for bar in self.cuts + self.overview}
        # Those with a trace to link to come before the others, and long ones before short ones.
        worth = [(entry.trace is None, -waited(entry)) for entry in entries]
        shown = sorted(sorted(range(len(entries)), key=worth.__getitem__)[:MOST_ROWS])
        self.rows = [(entries[index], [*map(self._bar, phases[index])]) for index in shown]

    def _place(self, moment: float) -> float:
        cut_length = max(self._kept, 1e-6) * _CUT_WIDTH
        along = moment
        for start, end in self._cuts:
            passed = min(max(moment - start, 0.0), end - start)
            along += passed / (end - start) * cut_length - passed
        whole = max(self._kept, 1e-6) + cut_length * len(self._cuts)
        return min(max(100 * along / whole, 0.0), 100.0)

    def _bar(self, phase: Phase) -> Bar:
        left, right = self._place(phase.start), self._place(phase.start + phase.seconds)
        # SVG draws nothing of a shape with no width, not even the outline that keeps it visible.
        return Bar(phase.kind, left, max(right - left, 0.01), phase.seconds)

    def _ticks(self) -> Iterator[tuple[float, str]]:
        """Round times, and the time at which each cut ends."""
        least = max(self._kept, 1e-3) / 6
        power = 10.0 ** math.floor(math.log10(least))
        step = next(power * factor for factor in (1, 2, 5, 10) if power * factor >= least)
        decimals = max(-math.floor(math.log10(step)), 0)
        edges = [0.0, *itertools.chain(*self._cuts), self._length]
        last = -math.inf
        for start, end in zip(edges[::2], edges[1::2], strict=True):
            steps = range(math.ceil(start / step), math.ceil(end / step))
            for moment in [start] * (end > start) + [count * step for count in steps]:
                if last + _LABEL_WIDTH <= (place := self._place(moment)) <= 100 - _LABEL_WIDTH / 2:
                    digits = max(decimals, 1) if moment == start > 0 else decimals
                    yield (last := place), f"{moment:,.{digits}f} s"


def waited(entry: Entry) -> float:
    return entry.record.trace_seconds + entry.record.backend_seconds


def _phases(entry: Entry, zero: float) -> Iterator[Phase]:
    record = entry.record
    start = record.started - zero
    phases = [Phase("record" if record.origin == RECORDED else "load", start, record.trace_seconds)]
    if record.backend_seconds:
        phases.append(Phase("wait", start + record.trace_seconds, record.backend_seconds))
    yield from sorted(phases, key=lambda phase: phase.seconds)  # the longer is drawn on top
    for build in entry.compile.builds:
        yield Phase("kernels", build.started - zero, build.seconds)


def _long_gaps(phases: list[Phase], length: float) -> list[tuple[float, float]]:
    gaps, reached = [], 0.0
    for phase in [*phases, Phase("", length, 0.0)]:
        if phase.start > reached:
            gaps.append((reached, phase.start))
        reached = max(reached, phase.start + phase.seconds)
    longest = sorted(gaps, key=lambda gap: gap[0] - gap[1])[:_MOST_CUTS]
    rest = length - sum(end - start for start, end in longest)
    return sorted(gap for gap in longest if gap[1] - gap[0] > 4 * _CUT_WIDTH * rest)


def _merged(bars: list[Bar]) -> list[Bar]:
    """`bars` are in order. There are then a few hundred of each kind at most."""
    kinds: dict[str, list[Bar]] = {"kernels": [], "wait": [], "load": [], "record": []}
    for bar in bars:
        made = kinds[bar.kind]
        if made and bar.left <= (last := made[-1]).left + last.width + _FINEST:
            width = max(last.width, bar.left + bar.width - last.left)
            made[-1] = Bar(bar.kind, last.left, width, last.seconds + bar.seconds)
        else:
            made.append(bar)
    return [*itertools.chain(*kinds.values())]
