"""The graph, guards and replay of each trace as text, cut to fit the page."""

from __future__ import annotations

import bisect
import itertools
from typing import TYPE_CHECKING, NamedTuple

from magneto._report.collection import Entry
from magneto._report.text import clipped

if TYPE_CHECKING:
    from magneto._runtime.traces import Trace

MOST_CHARACTERS = 4_000_000  # of all the listings
_LONGEST = 300_000
_WIDEST = 1_000


class Listing(NamedTuple):
    head: list[str]
    left_out: int = 0  # lines, between the two
    tail: tuple[str, ...] = ()


class Printed(NamedTuple):
    entry: Entry
    graph: Listing | None = None
    guards: Listing | None = None
    replay: Listing | None = None
    failure: str = ""


def printed(entries: list[Entry]) -> list[Printed]:
    """What small traces leave of their share goes to the large ones."""
    kept = [(entry, entry.trace) for entry in entries if entry.trace]
    kept.sort(key=lambda each: each[0].record.op_count + each[0].record.guard_count)
    made, room = [], MOST_CHARACTERS
    for index, (entry, trace) in enumerate(kept):
        share = min(room // (3 * (len(kept) - index)), _LONGEST)
        try:
            listings = [_listing(lines, share) for lines in _parts(trace)]
        except Exception as error:  # one trace must not cost the whole page
            made.append(Printed(entry, failure=f"{type(error).__name__}: {error}"))
            continue
        room -= sum(len(line) + 1 for each in listings if each for line in (*each.head, *each.tail))
        graph, guards, replay = listings
        made.append(Printed(entry, graph, guards, replay))
    return sorted(made, key=lambda each: each.entry.record.started)


def _parts(trace: Trace) -> tuple[list[str], list[str], list[str]]:
    """A graph is slow to print, so it is taken out of the whole and not printed again."""
    rest, opening, body = str(trace).partition("\ndef replay(")
    heading, graph_opening, graph = rest.partition("\ndef graph(")
    replay = _lines(heading) + _lines(opening + body) if opening else []
    return _lines(graph_opening + graph), [*trace.guards], replay


def _lines(text: str) -> list[str]:
    return text.strip("\n").split("\n") if text else []


def _listing(lines: list[str], most: int) -> Listing | None:
    lines = [clipped(line, _WIDEST) for line in lines]
    if _fitting(lines, most) == len(lines):
        return Listing(lines) if lines else None
    head, tail = _fitting(lines, most * 3 // 4), _fitting(lines[::-1], most // 4)
    return Listing(lines[:head], len(lines) - head - tail, tuple(lines[len(lines) - tail :]))


def _fitting(lines: list[str], most: int) -> int:
    return bisect.bisect([*itertools.accumulate(len(line) + 1 for line in lines)], most)
