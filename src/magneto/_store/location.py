"""Where the cache is, how large it may grow, and whether it is safe to use."""

from __future__ import annotations

import os
import stat
import sys
from pathlib import Path

from magneto._config import config
from magneto._errors import warn_once

# The chosen folder may hold anything. Magneto reads, writes and deletes in this one alone.
_OWN = "magneto-entries"


class Unusable(RuntimeError):
    """Says why there is no cache, and what to do about it."""


def chosen_folder() -> Path:
    if chosen := config.cache_dir:
        return Path(os.path.abspath(os.path.expanduser(chosen)))
    if sys.platform == "win32":
        base = os.environ.get("LOCALAPPDATA", "")
    elif sys.platform == "darwin":
        base = os.path.expanduser("~/Library/Caches")
    else:
        base = os.environ.get("XDG_CACHE_HOME", "")
    return Path(base if os.path.isabs(base) else os.path.expanduser("~/.cache"), "magneto")


def size_limit() -> int:
    return int(config.cache_mb * 2**20)


def exposure(status: os.stat_result) -> str | None:
    """How someone else could have put code there."""
    if not hasattr(os, "geteuid"):
        return None
    if status.st_uid != os.geteuid():
        return "belongs to another user"
    return "can be written by others" if status.st_mode & (stat.S_IWGRP | stat.S_IWOTH) else None


def require_folder(create: bool) -> Path:
    """Magneto's own folder, which need not exist unless `create`. Raises Unusable or OSError."""
    if not config.cache:
        raise Unusable("Magneto's cache is switched off. Unset MAGNETO_CACHE to use it.")
    chosen = chosen_folder()
    if not chosen.is_absolute():
        raise Unusable("Magneto's cache needs a home folder. Set MAGNETO_CACHE_DIR instead.")
    for folder in (chosen, chosen / _OWN):
        if create:
            _make_private(folder)
        try:
            status = folder.stat()
        except FileNotFoundError:
            break
        if problem := exposure(status):
            raise Unusable(
                f"Magneto does not use the cache folder {folder}: it {problem}, and the cache is "
                "executable code. Set MAGNETO_CACHE_DIR to a folder of your own or, if you own "
                "this one and trust what is in it, run `chmod 700` on it."
            )
    return chosen / _OWN


def _make_private(folder: Path) -> None:
    if not folder.is_dir():
        if folder.parent != folder:
            _make_private(folder.parent)
        folder.mkdir(0o700, exist_ok=True)


def usable_folder(create: bool) -> Path | None:
    """As `require_folder`, but gives None, with one warning for each cause."""
    if not config.cache:
        return None
    try:
        return require_folder(create)
    except Unusable as refusal:
        warn_once(str(refusal), str(refusal))
    except OSError as error:
        warn_of_disk(error)
    return None


def warn_of_disk(error: OSError) -> None:
    warn_once(
        ("cache disk", chosen_folder()),
        f"Magneto cannot write to its cache in {chosen_folder()} ({error.strerror}), so the next "
        "process will compile again. Set MAGNETO_CACHE_DIR to another folder, or MAGNETO_CACHE=0.",
    )
