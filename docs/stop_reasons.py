"""Rewrites the table of stop reasons in breaks.md from the recorder's own: `make docs`."""

from __future__ import annotations

import re
from pathlib import Path

from magneto._record import stops

PAGE = Path(__file__).with_name("breaks.md")
_TABLE = re.compile(r"(?<=<!-- stop reasons -->\n).*?(?=<!-- end -->)", re.DOTALL)


def table() -> str:
    reasons = [each for each in vars(stops).values() if type(each) is stops.Reason]
    rows = [("Kind", "Cause", "Remedy"), ("---",) * 3]
    for kind, cause, remedy, _ in sorted(reasons, key=lambda reason: reason.kind):
        rows.append((f"`{kind}`", cause.format("…"), remedy))
    return "".join(f"| {' | '.join(row)} |\n" for row in rows)


def updated(page: str) -> str:
    return _TABLE.sub(lambda _: table(), page)


if __name__ == "__main__":
    PAGE.write_text(updated(PAGE.read_text(encoding="utf-8")), encoding="utf-8")
