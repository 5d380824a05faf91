"""Listing what the cache holds, keeping it under its cap, and emptying it."""

from __future__ import annotations

import contextlib
import os
import re
import shutil
import time
from pathlib import Path
from typing import NamedTuple

from magneto._store import location

_OWN_NAME = re.compile(r"([a-z][a-z_]*)-[0-9a-f]{40}\.(entry|files|tmp)")
_ABANDONED_AFTER = 600  # seconds, for the partial file of a writer that was killed
_room: dict[tuple[Path, int], int] = {}  # bytes that may be written before looking again


class Item(NamedTuple):
    path: Path
    kind: str
    size: int
    last_used: float


def is_entry_name(name: str) -> bool:
    return bool(_OWN_NAME.fullmatch(name)) and name.endswith(".entry")


def items(folder: Path | None = None) -> list[Item]:
    """Magneto's own files and folders, the least recently used first."""
    folder = folder or location.usable_folder(create=False)
    if folder is None:
        return []
    found = []
    with contextlib.suppress(OSError), os.scandir(folder) as listing:
        for each in listing:
            if match := _OWN_NAME.fullmatch(each.name):
                with contextlib.suppress(OSError):  # another process has just removed it
                    status, path = each.stat(follow_symlinks=False), Path(each.path)
                    is_folder = each.is_dir(follow_symlinks=False)
                    size = _size_of_folder(path) if is_folder else status.st_size
                    found.append(Item(path, match[1], size, status.st_mtime))
    return sorted(found, key=lambda item: item.last_used)


def clear(kind: str | None = None) -> None:
    for item in items():
        if kind in (None, item.kind):
            _remove(item.path)


def mark_used(path: Path) -> None:
    with contextlib.suppress(OSError):
        os.utime(path)


def make_room(newest: Path, written: int) -> None:
    folder, limit = newest.parent, location.size_limit()
    _room[folder, limit] = _room.get((folder, limit), -1) - written
    if _room[folder, limit] >= 0:
        return
    found = items(folder)
    size = sum(item.size for item in found)
    for item in found:
        if item.path.suffix == ".tmp":
            is_spare = time.time() - item.last_used > _ABANDONED_AFTER
        else:
            is_spare = size > limit and item.path != newest
        if is_spare:
            _remove(item.path)
            size -= item.size
    # Other processes write too, so only a share of what is free counts as ours.
    _room[folder, limit] = (limit - size) // 16


def _size_of_folder(folder: Path) -> int:
    paths = (os.path.join(parent, name) for parent, _, names in os.walk(folder) for name in names)
    return sum(os.lstat(path).st_size for path in paths)


def _remove(path: Path) -> None:
    try:
        path.unlink()
    except OSError:
        shutil.rmtree(path, ignore_errors=True)
