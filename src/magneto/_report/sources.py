"""Source files, with a note under each line of interest and the stretches between them folded."""

from __future__ import annotations

import itertools
import linecache
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from magneto._report.collection import Collection, Entry
from magneto._report.findings import Break, Cause, Place
from magneto._report.text import clipped

MOST_LINES = 8_000  # of all the folds that can be opened
_LONGEST_FOLD = 400
_SHORTEST_FOLD = 4
_CONTEXT = 3
_WIDEST = 400
_DEFINITION = re.compile(r"\s*((?:async )?def|class) \w+")


@dataclass
class Notes:
    anchor: str
    breaks: list[Break] = field(default_factory=list)
    causes: list[Cause] = field(default_factory=list)
    beginning: list[Entry] = field(default_factory=list)  # the traces that begin here


class Line(NamedTuple):
    number: int
    pieces: list[tuple[str, bool]]  # text, and whether it is underlined
    notes: Notes | None


class Stretch(NamedTuple):
    first: int
    last: int
    is_folded: bool
    lines: list[Line]  # none, if they are left out
    ends_in: str  # the last definition that a fold holds


class File(NamedTuple):
    name: str
    caveat: str
    stretches: list[Stretch]


class Sources:
    def __init__(self, collection: Collection, breaks: list[Break], causes: list[Cause]) -> None:
        self._started, self._folder = collection.started, collection.folder
        self._notes: dict[str, dict[int, Notes]] = {}
        self._anchors = (f"line-{number}" for number in itertools.count(1))
        self._room = MOST_LINES
        for found in breaks:
            self.notes_at(found.place).breaks.append(found)
        for cause in causes:
            self.notes_at(cause.place).causes.append(cause)
        for entry in collection.entries:
            if entry.trace:
                self.notes_at((entry.record.filename, entry.record.line)).beginning.append(entry)
        self.files = [self._file(name, notes) for name, notes in self._notes.items()]

    def notes_at(self, place: Place) -> Notes:
        of_file, line = self._notes.setdefault(place[0], {}), place[1] or 0
        return of_file.get(line) or of_file.setdefault(line, Notes(next(self._anchors)))

    def _file(self, name: str, notes: dict[int, Notes]) -> File:
        texts = linecache.getlines(name)
        stretches = [*self._stretches(texts, notes)]
        if strays := [_line(at, "", notes[at]) for at in sorted(notes) if not 0 < at <= len(texts)]:
            stretches.append(Stretch(strays[0].number, strays[-1].number, False, strays, ""))
        return File(name, self._caveat(name) if texts else "Its text cannot be found.", stretches)

    def _caveat(self, name: str) -> str:
        try:
            was_written = os.stat(os.path.join(self._folder, name)).st_mtime > self._started
        except (OSError, ValueError):
            return "It is not on disk. This is its text as it was when first compiled."
        written = "It was written while the program ran. This is its text when first compiled."
        return written if was_written else ""

    def _stretches(self, texts: list[str], notes: dict[int, Notes]) -> Iterator[Stretch]:
        near = {at + offset for at in notes for offset in range(-_CONTEXT, _CONTEXT + 1)}
        for is_near, group in itertools.groupby(range(1, len(texts) + 1), near.__contains__):
            numbers = [*group]
            first, last = numbers[0], numbers[-1]
            is_folded, ends_in = not is_near and len(numbers) >= _SHORTEST_FOLD, ""
            if is_folded:
                definitions = map(_DEFINITION.match, reversed(texts[first - 1 : last]))
                if last < len(texts):
                    ends_in = next((found[0].strip() for found in definitions if found), "")
                if len(numbers) > min(_LONGEST_FOLD, self._room):
                    numbers = []
                self._room -= len(numbers)
            lines = [_line(at, texts[at - 1], notes.get(at)) for at in numbers]
            yield Stretch(first, last, is_folded, lines, ends_in)


def _line(number: int, text: str, notes: Notes | None) -> Line:
    text = text.rstrip()
    indent = len(text) - len(text.lstrip())
    spans = [each.found.columns for each in notes.breaks] if notes else []
    return Line(number, underlined(text, [(a + indent, b + indent) for a, b in spans]), notes)


def underlined(text: str, spans: list[tuple[int, int]]) -> list[tuple[str, bool]]:
    text = clipped(text, _WIDEST)
    edges = sorted({0, len(text), *(min(edge, _WIDEST) for span in spans for edge in span)})
    return [
        (text[start:end], any(left <= start and end <= right for left, right in spans))
        for start, end in itertools.pairwise(edges)
    ]
