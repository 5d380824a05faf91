"""Lines of the user's code, as messages show them."""

from __future__ import annotations

import linecache
from typing import NamedTuple

from magneto._errors import ExportError
from magneto._trace.graph import Scope
from magneto._trace.origins import is_library


class Line(NamedTuple):
    filename: str
    line: int

    def __str__(self) -> str:
        text = linecache.getline(self.filename, self.line).strip()
        return f'  File "{self.filename}", line {self.line}' + (f"\n    {text}" if text else "")


def line_of(scope: Scope | None) -> Line | None:
    """The innermost that is the user's own, or else a library's."""
    found = scope
    while found and is_library(found.filename):
        found = found.caller
    found = found or scope
    return found and Line(found.filename, found.line)


def refusal(cause: str, line: Line | None, remedy: str) -> ExportError:
    return ExportError(
        "\n".join(map(str, filter(None, [f"Cannot export: {cause}.", line, remedy])))
    )
