"""Where in the user's code, and in which module, the running frames are."""

from __future__ import annotations

from typing import Any

import torch

from magneto._bytecode.instructions import NULL
from magneto._interp.frames import Frame
from magneto._interp.standins import is_hidden
from magneto._intrinsics import call_region
from magneto._trace.graph import Scope
from magneto._trace.steps import Weak


class Note:
    """Kept on a frame until it ends or yields."""

    placed = False
    is_hidden = False
    caller: Scope | None = None
    latest: Scope | None = None  # its own, for as long as it stays on that line
    module: Any = None
    region: int | None = None

    def __init__(self) -> None:
        self.loops: dict[int, int] = {}  # the count of operations when each first went round


def note_of(frame: Frame[Any]) -> Note:
    if frame.note is None:
        frame.note = Note()
    return frame.note  # type: ignore[no-any-return]


def current_scope(frames: list[Frame[Any]], position: int) -> Scope | None:
    """`position` is that of the graph's next node. A marked call goes by that of its first."""
    first = len(frames) - 1
    while first > 0 and not note_of(frames[first]).placed:
        first -= 1
    note = note_of(frames[first])
    scope, region = note.caller, note.region
    for frame in frames[first:]:
        note, code = note_of(frame), frame.routine.code
        if not note.placed:
            note.placed, note.caller, note.module = True, scope, _running_module(frame)
            if region is None and code is call_region.__code__:
                region = position
            note.region, note.is_hidden = region, is_hidden(code)
        if note.is_hidden:
            continue
        line = frame.routine.instructions[frame.pc].line
        if note.latest is None or note.latest.line != line:
            note.latest = Scope(scope, code.co_filename, code.co_name, line, note.module, region)
        scope = note.latest
    return scope


def _running_module(frame: Frame[Any]) -> Any:
    if frame.routine.code.co_argcount == 0 or (first := frame.locals[0]) is NULL:
        return None
    if first.fields and "cell_contents" in first.fields:
        first = first.fields["cell_contents"] or first
    if not issubclass(type(first.real), torch.nn.Module):
        return None
    return first.step, Weak(type(first.real))
