"""Numbers and tables, as a terminal shows them."""

from __future__ import annotations

from collections.abc import Container, Sequence


def size(count: float) -> str:
    for unit, step in (("GB", 2**30), ("MB", 2**20), ("kB", 2**10)):
        if count >= step:
            return f"{count / step:.1f} {unit}"
    return f"{count:.0f} B"


def entries(count: int) -> str:
    return "1 entry" if count == 1 else f"{count} entries"


def table(rows: Sequence[Sequence[str]], numeric: Container[int] = ()) -> str:
    """`numeric` columns are aligned on the right."""
    shown = [[_printable(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*shown, strict=True)]
    lines = (
        "  ".join(
            cell.rjust(widths[at]) if at in numeric else cell.ljust(widths[at])
            for at, cell in enumerate(row)
        )
        for row in shown
    )
    return "\n".join(line.rstrip() for line in lines)


def _printable(text: str) -> str:
    """A name from the user's program must not steer the terminal."""
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text)
