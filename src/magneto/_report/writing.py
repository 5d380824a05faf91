"""Collects while a program runs, and writes the files as it ends."""

from __future__ import annotations

import contextlib
import os
import sys
from collections.abc import Callable, Iterator

from magneto import _journal
from magneto._report.collection import Collection
from magneto._report.destination import Destination


@contextlib.contextmanager
def collecting(html: str | None, trace: str | None) -> Iterator[None]:
    """Writes the compiles within the block as a page and as a Chrome trace, however it ends.

    Entering raises OSError or ValueError if a path will not do, and does not import torch.
    """
    wanted = ("the report", html, _page), ("the trace", trace, _chrome_trace)
    files = {Destination(what, path): render for what, path, render in wanted if path is not None}
    if len({file.path for file in files}) < len(files):
        raise ValueError(
            f"the report and the trace would both be {html!r}. Give each its own file."
        )
    if not files:
        yield
        return
    collection = Collection()
    _journal.listeners.append(collection.add)
    try:
        yield
    finally:
        _journal.listeners.remove(collection.add)
        if collection.process == os.getpid():
            collection.close()
            for file, render in files.items():
                _write(file, render, collection)


def _write(file: Destination, render: Callable[[Collection], str], collection: Collection) -> None:
    try:
        with collection.sources.as_first_seen():
            file.write(render(collection))
        outcome = f"wrote {file.what} to {file.path!r}"
    except Exception as error:  # the program's own outcome comes first
        cause = f"{type(error).__name__}: {error}".partition("\n")[0]
        outcome = f"could not write {file.what} to {file.path!r}: {cause}"
    with contextlib.suppress(Exception):  # the program may have closed or removed stderr
        sys.stderr.write(f"magneto: {outcome}\n")


def _page(collection: Collection) -> str:
    from magneto._report import page

    return page.render(collection)


def _chrome_trace(collection: Collection) -> str:
    from magneto._report import chrome_trace

    return chrome_trace.render(collection)
