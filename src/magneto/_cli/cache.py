"""`magneto cache`."""

from __future__ import annotations

import os
import sys
import time
import warnings
from collections.abc import Callable, Sequence

import magneto
from magneto._cli import text
from magneto._cli.errors import CommandError
from magneto._store import contents, location, upkeep
from magneto._store.upkeep import Item


def perform(action: str, file: str) -> None:
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_: print("magneto:", message, file=sys.stderr)
            _ACTIONS[action](file)
    except BrokenPipeError:
        raise
    except OSError as error:
        place = f"{error.filename}: " if error.filename else ""
        raise CommandError(f"{place}{error.strerror or error}.") from None
    except (ValueError, location.Unusable) as error:
        raise CommandError(str(error)) from None
    except ImportError as error:
        raise CommandError(f"this needs torch ({error}). Run `magneto doctor`.") from None


def usage() -> str:
    """Raises Unusable or OSError."""
    limit = text.size(location.size_limit())
    return f"{_amount(_items())} in {location.chosen_folder()}, which may hold {limit}"


def _items() -> list[Item]:
    return upkeep.items(location.require_folder(create=False))


def _amount(items: Sequence[Item]) -> str:
    return f"{text.size(sum(item.size for item in items))} ({text.entries(len(items))})"


def _list(_: str) -> None:
    items = _items()
    functions = contents.functions(items)
    functions.sort(key=lambda function: -function.index_entry.last_used)
    rows = [
        (each.title, each.settings, str(len(each.traces)), *_summary(each.items), _origin(each))
        for each in functions
    ]
    listed = {item for function in functions for item in function.items}
    kernels = [item for item in items if item.kind == "kernels"]
    others = [item for item in items if item.kind != "kernels" and item not in listed]
    for title, group in (("(kernels, shared by all)", kernels), ("(other entries)", others)):
        rows += [(title, "", "", *_summary(group), "")] if group else []
    if rows:
        heading = "FUNCTION", "SETTINGS", "TRACES", "SIZE", "LAST USED", "MADE WITH"
        print(text.table([heading, *rows], numeric=(2, 3)), end="\n\n")
    print(usage())


def _summary(items: Sequence[Item]) -> tuple[str, str]:
    last_used = time.localtime(max(item.last_used for item in items))
    return text.size(sum(item.size for item in items)), time.strftime("%Y-%m-%d %H:%M", last_used)


def _origin(function: contents.Function) -> str:
    if not function.is_of_this_release:
        return "another release of Magneto"
    python, torch = (function.made_with[part].split() for part in ("python", "torch"))
    return f"Python {python[1]}, torch {torch[0]}"


def _clear(_: str) -> None:
    before = _items()
    upkeep.clear()
    # Not what a running program has written since.
    if kept := {*before} & {*_items()}:
        raise CommandError(
            f"could not delete {text.entries(len(kept))} in {before[0].path.parent}. "
            "Check that the folder is writable."
        )
    print(f"Deleted {_amount(before)} from {location.chosen_folder()}")


def _pack(file: str) -> None:
    if not _items():
        raise CommandError(
            f"the cache in {location.chosen_folder()} is empty. Run the program first, or set "
            "MAGNETO_CACHE_DIR to the folder that it used."
        )
    count = magneto.pack_cache(_not_a_folder(file))
    print(f"Packed {text.entries(count)} into {file}")


def _load(file: str) -> None:
    count = magneto.load_cache(_not_a_folder(file))
    print(f"Loaded {text.entries(count)} into {location.chosen_folder()}")


def _not_a_folder(file: str) -> str:
    if os.path.isdir(file):
        raise CommandError(f"{file} is a folder, and a pack is one file, such as model.pack.")
    return file


_ACTIONS: dict[str, Callable[[str], None]] = {
    "list": _list,
    "size": lambda _: print(usage()),
    "clear": _clear,
    "pack": _pack,
    "load": _load,
}
