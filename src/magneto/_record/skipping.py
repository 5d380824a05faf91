"""Skipped functions are interpreted, so that what they call is traced.

Each tensor operation of their own is a break.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

from magneto._interp.frames import Frame
from magneto._interp.standins import is_hidden
from magneto._marks import call_skipped
from magneto._record import stops
from magneto._record.stops import Stop
from magneto._record.values import Value
from magneto._torch.function_marks import is_plumbing

if TYPE_CHECKING:
    from magneto._record.recorder import Recorder

CODE = call_skipped.__code__
_COMPREHENSIONS = ("<listcomp>", "<dictcomp>", "<setcomp>", "<genexpr>")


def has_just_begun(r: Recorder) -> bool:
    return r.frames[-1].routine.code is CODE


def running(r: Recorder) -> str | None:
    """The name of the skipped function, if the current operation is its own."""
    if not r.has_skipped_frames:
        return None
    owner = None
    for frame in reversed(r.frames):
        if frame.routine.code is CODE:
            return owner or "a callable"
        if not _works_for_its_caller(frame):
            if owner:
                break
            owner = frame.routine.code.co_qualname
    return None


def refuse_own_operation(r: Recorder) -> None:
    if name := running(r):
        raise Stop(stops.SKIPPED, name)


def _works_for_its_caller(frame: Frame[Value]) -> bool:
    code = frame.routine.code
    return is_hidden(code) or code.co_name in _COMPREHENSIONS or is_plumbing(frame.function.real)
