"""Traces and breaks as users see them."""

from __future__ import annotations

import linecache
import types
import unicodedata
import weakref
from collections import Counter
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any, NamedTuple

from magneto._torch import modules, tensors, transforms
from magneto._trace import checks, steps, wording
from magneto._trace.naming import describe, is_named
from magneto._trace.segment import Break, Segment

if TYPE_CHECKING:
    from torch.fx import GraphModule

_MOST_WRAPPERS = 100  # `__wrapped__` may lead round in a circle


class Origin(NamedTuple):
    """A compiled callable's name, and a line: its first, or one at which a trace begins."""

    function: str
    filename: str
    line: int
    code: weakref.ref[types.CodeType] | None = None  # of the callable

    @staticmethod
    def of(target: Any) -> Origin:
        target = innermost(target)
        if type(target) is types.FunctionType:
            name, function = target.__qualname__, target
        elif is_named(target) and not issubclass(type(target), type):
            name, function = target.__name__, None
        else:
            cls = target if issubclass(type(target), type) else type(target)
            methods = (checks.inherited(cls, name) for name in ("forward", "__call__", "__init__"))
            name = cls.__qualname__
            function = next((each for each in methods if type(each) is types.FunctionType), None)
            function = innermost(function)
        if type(function) is not types.FunctionType:
            return Origin(name, "", 0)
        code = function.__code__
        return Origin(name, code.co_filename, code.co_firstlineno, weakref.ref(code))


def innermost(target: Any) -> Any:
    """What is under any methods, partials, decorators and `torch.func` transforms."""
    for _ in range(_MOST_WRAPPERS):
        if (inner := transforms.transformed_function(target)) is not None:
            target = inner
        elif type(target) is types.MethodType:
            calls_a_module = target.__func__ is modules.CALL or target.__func__ is modules.CALL_IMPL
            target = target.__self__ if calls_a_module else target.__func__
        elif type(target) is partial:
            target = target.func
        elif type(target) is types.FunctionType and callable(vars(target).get("__wrapped__")):
            target = vars(target)["__wrapped__"]
        else:
            break
    return target


class Guard(str):
    """A condition for replaying a trace. `name` is the value that it is about."""

    name: str


@dataclass(frozen=True)
class GraphBreak:
    kind: str
    reason: str
    remedy: str
    filename: str
    line: int
    hits: int  # how often a call has passed it
    source: str  # the line, without its indentation
    columns: tuple[int, int] = field(repr=False)  # of the expression, as a slice of `source`

    @staticmethod
    def of(reason: Break, hits: int) -> GraphBreak:
        text = linecache.getline(reason.filename, reason.line).rstrip()
        source = text.lstrip()
        start, end = 0, len(source)
        if reason.span:  # which counts bytes, and may go on over more lines
            more_lines, *offsets = reason.span
            ends = [len(text.encode()[:at].decode(errors="ignore")) for at in offsets]
            start, stop = (max(at - len(text) + len(source), 0) for at in ends)
            end = end if more_lines else stop
        place = reason.filename, reason.line
        return GraphBreak(*reason[:3], *place, hits, source, (start, end))

    def underlined(self) -> list[str]:
        """The line, and carets under the expression; nothing if its text cannot be found."""
        start, end = self.columns
        parts = map(wording.one_line, (self.source[:start], self.source[start:end]))
        before, marked = map(_width, parts)
        lines = [wording.one_line(self.source), " " * before + "^" * max(marked, 1)]
        return lines if self.source else []

    def __str__(self) -> str:
        head = wording.one_line(f"{self.filename}:{self.line}: {self.reason}")
        return "\n".join([head, *(f"    {line}" for line in self.underlined()), f"  {self.remedy}"])


def _width(text: str) -> int:
    return sum(1 + (unicodedata.east_asian_width(each) in "WF") for each in text)


class Trace:
    """A stretch of a call up to a break or to its end. It prints as the Python that replays it."""

    def __init__(
        self, origin: Origin, segment: Segment | None, reason: Break | None, hits: Counter[Break]
    ) -> None:
        """There is no segment if the recording was given up."""
        self.function, self.filename, self.line, code = origin
        self.code = code and code()
        self._segment, self._reason, self._hits = segment, reason, hits

    @cached_property
    def guards(self) -> list[Guard]:
        made = []
        for step in self._segment.checks if self._segment else ():
            if type(step) is steps.Guard:
                made.append(guard := Guard(wording.one_line(wording.guard_text(step))))
                guard.name = describe(wording.subject_of(step))
        return made

    @cached_property
    def graph(self) -> GraphModule | None:
        """A copy, so editing it changes nothing."""
        with tensors.no_overrides():
            return self._segment.graph.to_fx() if self._segment and self._segment.graph else None

    @property
    def graph_source(self) -> str:
        from magneto._trace import printing

        with tensors.no_overrides():
            return printing.graph_text(self._segment) if self._segment else ""

    @property
    def graph_break(self) -> GraphBreak | None:
        return self._reason and GraphBreak.of(self._reason, self._hits[self._reason])

    def __str__(self) -> str:
        from magneto._trace import printing

        head = [f"A trace of {self.function} from {self.filename}:{self.line}"]
        if reason := self._reason:
            head.append(f"It breaks at {reason.filename}:{reason.line}: {reason.cause}.")
        if self._segment:
            modes = self._segment.ambient
            head.append(f"It is for {wording.modes_text(modes)}.")
        parts = ["".join(f"# {wording.one_line(line)}\n" for line in head), self.graph_source]
        parts.append(printing.replay_text(self._segment)[0] if self._segment else "")
        return "\n".join(filter(None, parts))

    def __repr__(self) -> str:
        return wording.one_line(f"<trace of {self.function} from {self.filename}:{self.line}>")
