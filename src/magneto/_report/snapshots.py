"""The text of source files as the compiles saw it. By the end they may be edited or gone."""

from __future__ import annotations

import contextlib
import linecache
from collections.abc import Iterator

_MOST_FILES = 200


class Snapshots:
    def __init__(self) -> None:
        self._lines: dict[str, list[str]] = {}

    def take(self, filename: str) -> None:
        if filename not in self._lines and len(self._lines) < _MOST_FILES:
            self._lines[filename] = linecache.getlines(filename)

    @contextlib.contextmanager
    def as_first_seen(self) -> Iterator[None]:
        """Traces read their source through `linecache`, which a traceback refreshes."""
        taken = self._lines.copy()
        before = {name: linecache.cache[name] for name in taken if name in linecache.cache}
        linecache.cache.update({name: (0, None, lines, name) for name, lines in taken.items()})
        try:
            yield
        finally:
            for name in taken:
                linecache.cache.pop(name, None)
            linecache.cache.update(before)
