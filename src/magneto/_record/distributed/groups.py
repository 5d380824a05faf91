"""Ranks, sizes and other facts about groups and meshes. A replay's guards ask for them again."""

from __future__ import annotations

from typing import Any

from magneto._record import stops
from magneto._record.facts import NotAtEntry
from magneto._record.recorder import Recorder
from magneto._record.registry import handles
from magneto._record.stops import Stop, name_of
from magneto._record.values import Value, reals
from magneto._torch.distributed import groups
from magneto._trace import checks, steps


def ask(r: Recorder, question: Any, /, *args: Value, **kwargs: Value) -> Value:
    given = [*args, *kwargs.values()]
    try:
        if any(r.type_of(each) is list for each in given):  # the segment may have changed it
            raise NotAtEntry
        operands = list(map(r.entry_operand, given))
    except NotAtEntry:
        raise Stop(stops.UNSUPPORTED, f"this form of {name_of(question)}") from None
    try:
        answer = question(*reals(args), **{name: each.real for name, each in kwargs.items()})
    except Exception:
        raise Stop(stops.RAISES, name_of(question)) from None
    found = r.read(answer, steps.CALL, checks.or_unreadable, question, *operands)
    found.step.keywords = tuple(kwargs)
    return found


for _question in groups.QUESTIONS:
    handles(_question)(lambda r, /, *args, _f=_question, **kwargs: ask(r, _f, *args, **kwargs))
