"""Text, numbers and paths as the report shows them."""

from __future__ import annotations

import os
import re

_PERHAPS_UNPRINTABLE = re.compile(r"[^\t\n -~]")


def visible(text: str) -> str:
    """Control characters, surrogates and marks that reorder text become their Python escapes."""
    return _PERHAPS_UNPRINTABLE.sub(_shown, text)


def _shown(found: re.Match[str]) -> str:
    return found[0] if found[0].isprintable() else repr(found[0])[1:-1]


def clipped(text: str, most: int) -> str:
    return text if len(text) <= most else f"{text[:most]}… ({len(text) - most:,} more characters)"


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"


def duration(seconds: float) -> str:
    if seconds < 0.00995:
        return f"{seconds * 1000:.1f} ms" if seconds else "0 s"
    if seconds < 0.9995:
        return f"{seconds * 1000:.0f} ms"
    if seconds < 99.95:
        return f"{seconds:.1f} s"
    minutes, rest = divmod(round(seconds), 60)
    return f"{minutes} min {rest} s" if minutes < 60 else f"{minutes // 60} h {minutes % 60} min"


def short_path(filename: str, folder: str) -> str:
    """From the package's name on, or from the folder in which the program was started."""
    installed = filename.rpartition(f"-packages{os.sep}")
    if installed[1]:
        return installed[2]
    return (filename.removeprefix(folder + os.sep) if folder else filename) or "(no source)"
