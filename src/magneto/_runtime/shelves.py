"""Which stored traces a program may use.

A process reads a program's index once, before it writes to it. So it never loads what it has itself
recorded, and after `reset` there is nothing to load.
"""

from __future__ import annotations

import os
import sys
import types
from pathlib import Path
from typing import TYPE_CHECKING, Any

from magneto import _logs
from magneto._errors import report_fault
from magneto._store import fingerprints, index, location
from magneto._store.environment import environment_key

if TYPE_CHECKING:
    from magneto._runtime.program import Settings

log = _logs.logger("cache")


class Stock:
    """One program's entries in one folder, as this process knows them."""

    def __init__(self, name: str, folder: Path) -> None:
        self.name = name
        self.folder = folder
        self.script = _script_name()  # now, as it is gone by the time Python exits
        self.found = index.read_index(self.key) if os.path.isdir(folder) else index.Index()
        self.used: dict[str, dict[str, index.Row]] = {}  # by site and digest; loaded or recorded
        self.has_aged = False  # what this process did not use has been made older

    @property
    def key(self) -> str:
        return f"{environment_key()} {self.name}"

    def note_use(self, site: str, row: index.Row) -> None:
        self.used.setdefault(site, {}).setdefault(row.digest, row._replace(age=0))


class Shelf:
    """Programs with the same name and settings share one. One with no name stores nothing."""

    def __init__(self, name: str | None) -> None:
        self._name = name
        self._stock: Stock | None = None

    def stock(self) -> Stock | None:
        """None if there is no cache to use."""
        if self._name is None:
            return None
        folder, stock = location.usable_folder(create=False), self._stock
        if folder is None:
            return None
        if stock is None or stock.folder != folder:
            try:
                stock = self._stock = Stock(self._name, folder)
            except Exception as fault:
                report_fault("Magneto failed to read its cache", fault, "It records instead.")
                return None
        return stock

    def forget(self) -> None:
        if stock := self._stock:
            stock.found = index.Index()

    def read_again(self) -> None:
        self._stock = None


_shelves: dict[str, Shelf] = {}


def shelf_of(family: Any, settings: Settings) -> Shelf:
    """For a function's code, or a class. Editing it changes nothing here."""
    if settings.is_rehearsal:
        return Shelf(None)
    title = fingerprints.title(family)
    if type(family) is types.CodeType and family.co_name == "<lambda>":
        title += f":{family.co_firstlineno}"
    backend = settings.backend.name, _plain(dict(settings.backend.kwargs))
    name = repr((title, backend, settings.fullgraph, settings.dynamic))
    return _shelves.get(name) or _shelves.setdefault(name, Shelf(name))


def _plain(value: Any) -> Any:
    if type(value) is dict:
        return sorted((repr(_plain(key)), repr(_plain(item))) for key, item in value.items())
    return value if type(value) in (bool, int, float, str) else fingerprints.title(value)


def _script_name() -> str:
    return os.path.basename(str(getattr(sys.modules.get("__main__"), "__file__", "")))


def forget_all() -> None:
    for shelf in list(_shelves.values()):
        shelf.forget()


def read_all_again() -> None:
    for shelf in list(_shelves.values()):
        shelf.read_again()
