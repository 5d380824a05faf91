"""Holds a recording to what `mark_dynamic` asked for."""

from __future__ import annotations

import linecache
import operator
from typing import TYPE_CHECKING, NoReturn

from magneto._errors import ShapeMarkError
from magneto._record.scopes import current_scope
from magneto._record.stops import Abandon
from magneto._record.values import Input, Value
from magneto._torch.marks import Mark
from magneto._trace.graph import Scope
from magneto._trace.naming import describe
from magneto._trace.origins import is_library

if TYPE_CHECKING:
    from magneto._record.recorder import Recorder


def check_range(r: Recorder, tensor: Input, dim: int, mark: Mark) -> None:
    size = tensor.real.size(dim)
    if not mark.admits(size):
        wider = f"min={size}" if mark.min is not None and size < mark.min else f"max={size}"
        _refuse(
            f"Dimension {dim} of {describe(tensor.step)} has size {size}, outside its marked range "
            f"(min={mark.min}, max={mark.max}). It is first used here:",
            current_scope(r.frames, len(r.graph.nodes)),
            f"Pass a size within the range, or widen it with mark_dynamic(..., {dim}, {wider}).",
        )


class DynamicSizes:
    """The sizes that were marked as dynamic, which therefore no guard may fix."""

    def __init__(self) -> None:
        self.sizes: set[Value] = set()
        self.blamed: Scope | None = None  # if not the running line

    def notice_pin(self, r: Recorder, value: Input) -> None:
        function, *operands = value.formula or (None,)
        if function is (operator.eq if value.real else operator.ne):
            free = [operand for operand in operands if not operand.fixed]
            value = free[0] if len(free) == 1 else value
        if value in self.sizes and value.real > 1:
            tensor, dim = value.step.args
            _refuse(
                f"Dimension {dim} of {describe(tensor)} is marked dynamic, but this line works "
                f"only for the size {value.real}:",
                self.blamed or current_scope(r.frames, len(r.graph.nodes)),
                "Change the code, or use maybe_mark_dynamic, which allows a graph for each size.",
            )


def _refuse(problem: str, scope: Scope | None, remedy: str) -> NoReturn:
    while scope and scope.caller and is_library(scope.filename):
        scope = scope.caller
    lines = [problem]
    if scope:
        source = linecache.getline(scope.filename, scope.line).strip()
        lines += [f'  File "{scope.filename}", line {scope.line}', f"    {source}"]
    raise Abandon(error=ShapeMarkError("\n".join([*lines, remedy])))
