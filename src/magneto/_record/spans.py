"""Calls that are captured whole or not at all: a `torch.func` transform, or a checkpoint.

No segment can end inside one. If the graph would break there, the recording is dropped and the call
finishes natively. Later recordings break at the outermost such call, and run all of it natively.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, NamedTuple

from magneto._bytecode.instructions import NULL, Routine
from magneto._interp.frames import Frame
from magneto._interp.machine import HandBack, Machine
from magneto._interp.standins import place_of
from magneto._record import stops
from magneto._record.stops import Abandon, Leaving, Lesson, Reason, Stop, Thrown
from magneto._record.values import Value
from magneto._torch import transforms

if TYPE_CHECKING:
    from magneto._record.recorder import Recorder

TRANSFORM, CHECKPOINT = "a torch.func transform", "a checkpoint"
_BY_MODULE = dict.fromkeys(transforms.MODULES, TRANSFORM)
_BY_MODULE["magneto._record.polyfills.checkpoints"] = CHECKPOINT


class Span(NamedTuple):
    name: str
    routine: Routine  # of its first frame
    callers: list[tuple[Routine, int]]  # where the program's frames under that one stand

    def refusal(self, r: Recorder, reason: Reason, detail: str) -> Abandon:
        """For what is found once the call has returned."""
        self.teach(r, lesson := self.lesson(reason, detail))
        return Abandon(reason=stops.explain(lesson.reason, lesson, self.callers))

    def lesson(self, reason: Reason, detail: str) -> Lesson:
        lesson = Lesson(f"inside {self.name}, {reason.cause.format(detail)}")
        lesson.reason = Reason(reason.kind, "{}", reason.remedy)
        return lesson

    def teach(self, r: Recorder, lesson: Lesson) -> None:
        if r.hints.fullgraph:
            return
        if self.callers:
            r.hints.lessons.native_operations[self.callers[-1]] = lesson
        else:
            r.hints.lessons.native_routines[self.routine] = lesson


def kind_of(frame: Frame[Value]) -> str | None:
    return _BY_MODULE.get(frame.function.real.__globals__.get("__name__"))


def outermost(r: Recorder) -> Span | None:
    for depth, frame in enumerate(r.frames):
        if name := kind_of(frame):
            places = ((each.routine, each.pc) for each in r.frames[:depth])
            return Span(name, frame.routine, [place for place in places if place_of(*place)])
    return None


def run(r: Recorder, machine: Machine[Value]) -> Value:
    try:
        return machine.run()
    except (Stop, Leaving, HandBack) as ending:
        if (span := outermost(r)) is None:
            raise
        if isinstance(ending, HandBack):
            raise _abandon(r, span, stops.NATIVE_FRAME, str(ending), NULL) from None
        result = getattr(ending, "result", NULL)
        raise _abandon(r, span, ending.reason, ending.detail, result) from None


def _abandon(r: Recorder, span: Span, reason: Reason, detail: str, result: Any) -> Abandon:
    is_thrown = isinstance(result, Thrown)
    abandon = Abandon(thrown=result.exception) if is_thrown else Abandon(result=result)
    places = [(frame.routine, frame.pc) for frame in r.frames]
    if reason is stops.RAISES and places[-1] not in r.hints.lessons.raising_operations:
        abandon.raised_at = places[-1]  # one bad call says nothing of the next
        return abandon
    span.teach(r, lesson := span.lesson(reason, detail))
    abandon.reason = stops.explain(lesson.reason, lesson, places)
    return abandon
