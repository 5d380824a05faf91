"""What a user might fix: breaks by how often they are hit, and recompiles by their cause."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, NamedTuple

from magneto._journal import Compile
from magneto._report.collection import Collection

if TYPE_CHECKING:
    from magneto._runtime.traces import GraphBreak

Place = tuple[str, int]

_VERB = r" changed from | is no longer there"
_BETWEEN_CHANGES = re.compile(rf"; (?=[^;]*(?:{_VERB}))")


@dataclass(eq=False)
class Break:
    anchor: str
    found: GraphBreak
    traces: list[int] = field(default_factory=list)  # that end at it

    @property
    def place(self) -> Place:
        return self.found.filename, self.found.line


class Change(NamedTuple):
    text: str
    read_at: Place | None

    @property
    def subject(self) -> str:
        return re.split(_VERB, self.text, maxsplit=1)[0]


@dataclass(eq=False)
class Cause:
    """One value of one function, whose changes led to recompiles."""

    anchor: str
    function: str
    subject: str
    place: Place  # where it was read, or else where the first of the traces begins
    changes: dict[int, str] = field(default_factory=dict)  # by the trace that each led to
    seconds: float = 0.0  # for which calls waited


def breaks(collection: Collection) -> list[Break]:
    if not collection.endings:
        return []  # and torch may not be loaded
    from magneto._api.explanation import each_break_once

    ranked = enumerate(each_break_once([*collection.endings.values()]), 1)
    known = {replace(found, hits=0): Break(f"break-{rank}", found) for rank, found in ranked}
    for entry in collection.entries:
        if found := entry.ending and entry.ending.graph_break:
            known[replace(found, hits=0)].traces.append(entry.record.number)
    return [*known.values()]


def causes(collection: Collection) -> list[Cause]:
    """The most frequent come first. A recompile counts for each value that had changed."""
    known: dict[tuple[str, str, Place | None], Cause] = {}
    for entry in collection.entries:
        record = entry.record
        for change in changes(entry.compile):
            key = record.function, change.subject, change.read_at
            if key not in known:
                place = change.read_at or (record.filename, record.line)
                known[key] = Cause(f"cause-{len(known) + 1}", *key[:2], place)
            if record.number not in (cause := known[key]).changes:
                cause.changes[record.number] = change.text
                cause.seconds += record.trace_seconds + record.backend_seconds
    return sorted(known.values(), key=lambda cause: (-len(cause.changes), -cause.seconds))


def changes(compile: Compile) -> Iterator[Change]:
    """Takes apart the line that `_runtime.comparing.summary` made."""
    rest = compile.record.recompile.removesuffix("; and more")
    for place in compile.read_at:
        # The path is in the line in some shorter form, so its number is what finds it.
        if found := re.search(rf", read at (?:(?!, read at ).)*?:{place[1]}(?:; |$)", rest):
            *unplaced, placed = _BETWEEN_CHANGES.split(rest[: found.start()])
            yield from (Change(text, None) for text in unplaced)
            yield Change(placed, place)
            rest = rest[found.end() :]
    yield from (Change(text, None) for text in _BETWEEN_CHANGES.split(rest) if text)
