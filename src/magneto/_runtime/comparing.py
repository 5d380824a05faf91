"""On a miss, finds how the call differs from the traces that the site has."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

import torch

from magneto._runtime import limits
from magneto._runtime.program import Site
from magneto._torch import ambient, tensors
from magneto._trace import checks, steps, wording
from magneto._trace.evaluate import evaluate
from magneto._trace.naming import describe, path_of
from magneto._trace.origins import short_path
from magneto._trace.segment import Segment
from magneto._trace.steps import Guard, Step

if TYPE_CHECKING:
    from magneto._record.reading_places import Places

_TOLD = 3  # changes, of one miss


class Mismatch(NamedTuple):
    segment: Segment
    failures: list[tuple[Step, Any]]  # each check, with what it found
    is_whole: bool  # only numbers and tensors differ, so every check could be tried

    @property
    def is_comparable(self) -> bool:
        """Each layer of a model may have traces of its own at a site, which do not count."""
        found = (found for _, found in self.failures)
        return self.is_whole and not any(issubclass(type(f), torch.nn.Parameter) for f in found)


class Change(NamedTuple):
    text: str
    check: Step | None = None  # None for a mode of torch's
    position: int = 0  # among the checks of its segment
    place: tuple[str, int] | None = None  # where the program reads it

    def __str__(self) -> str:
        read = f", read at {short_path(self.place[0])}:{self.place[1]}" if self.place else ""
        return wording.one_line(self.text + read)


def mismatches(site: Site, frames: Any, result: Any) -> Iterator[Mismatch]:
    function_modes = ambient.Ambient(*ambient.current()).function_modes
    comparable = 0
    for segment in site.segments():
        if segment.ambient.function_modes != function_modes:
            yield Mismatch(segment, [], False)  # its guards read modes that are not there
            continue
        yield (mismatch := _mismatch(segment, frames, result))
        comparable += mismatch.is_comparable
        if comparable == limits.COMPARED_SEGMENTS:
            return


def _mismatch(segment: Segment, frames: Any, result: Any) -> Mismatch:
    failures: list[tuple[Step, Any]] = []

    def note(check: Step, found: Any) -> bool:
        failures.append((check, found))
        if check.expression == steps.SAME_VALUE:
            return type(found) is type(check.args[1])
        return check.expression == steps.TENSOR_IS

    with tensors.no_overrides():
        return Mismatch(segment, failures, evaluate(segment, frames, result, note) is not None)


def changes_since_closest(found: list[Mismatch]) -> list[Change]:
    now = ambient.Ambient(*ambient.current())

    def distance(each: Mismatch) -> tuple[int, ...]:
        modes = len(wording.mode_changes(each.segment.ambient, now))
        if each.is_whole:
            return 0, modes + len(each.failures)
        if not each.failures:
            return (2,)
        return 1, -each.segment.checks.index(each.failures[-1][0]), modes + len(each.failures)

    if not found:
        return []
    segment, failures, _ = min(found, key=distance)
    changes = [Change(text) for text in wording.mode_changes(segment.ambient, now)]
    for check, value in failures[: _TOLD + 1]:
        changes.append(Change(_text(check, value), check, segment.checks.index(check)))
    return changes


def _text(check: Step, found: Any) -> str:
    if type(check) is not Guard:
        return f"{describe(check)} is no longer there"
    if found is checks.ABSENT:
        return f"{describe(wording.subject_of(check))} is no longer there"
    return wording.change_text(check, found)


def placed(change: Change, places: Places) -> Change:
    """`places` are those of the new recording, which read the same things up to the change."""
    if change.check is None or not places:
        return change
    subject = wording.subject_of(change.check) if type(change.check) is Guard else change.check
    path = path_of(subject)
    same = [
        guard
        for guard in places
        if type(other := wording.subject_of(guard)) is type(subject) is Step
        and (other.expression, other.label) == (subject.expression, subject.label)
        and path_of(other) == path
    ]
    alike = [guard for guard in same if guard.expression == change.check.expression]
    if guard := next(iter(alike or same), None) or _guard_at(change.position, places):
        routine, pc, _ = places[guard]
        return change._replace(place=(routine.code.co_filename, routine.line(pc)))
    return change


def _guard_at(position: int, places: Places) -> Step | None:
    return next((guard for guard, at in places.items() if at[2] >= position), None)


def summary(changes: list[Change]) -> str:
    return "; ".join([*map(str, changes[:_TOLD]), *["and more"] * (len(changes) > _TOLD)])
