"""Taking the disk cache to another machine."""

from __future__ import annotations

import os
import sys
from typing import TYPE_CHECKING

from magneto._api.control import wait

if TYPE_CHECKING:
    from pathlib import Path


def pack_cache(path: str | os.PathLike[str]) -> int:
    """Waits for pending compiles, and writes all that the disk cache holds to one file.

    Gives the number of entries. `load_cache` reads the file on a machine of the same kind.
    """
    from magneto._store import packs

    target = _checked(path, "pack_cache")
    wait()
    return packs.pack(target)


def load_cache(path: str | os.PathLike[str]) -> int:
    """Adds a pack's entries to the disk cache, and gives their number.

    A pack is executable code, so load only one that you trust. If it is damaged, of a later format
    or for another kind of machine, this raises ValueError and leaves the cache as it was. One from
    another release is loaded whole, with a warning that only that release uses its entries.
    """
    from magneto._store import packs

    count = packs.load(_checked(path, "load_cache"))
    if shelves := sys.modules.get("magneto._runtime.shelves"):
        shelves.read_all_again()
    return count


def _checked(path: object, caller: str) -> Path:
    from pathlib import Path

    if not isinstance(path, (str, os.PathLike)):
        raise TypeError(
            f"magneto.{caller} takes the path of a file, not an object of type "
            f"{type(path).__name__}."
        )
    if (checked := Path(path).expanduser()).is_dir():
        raise ValueError(f"magneto.{caller} takes the path of a file, and {checked} is a folder.")
    return checked
