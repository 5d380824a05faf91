"""Keeps the cyclic garbage collector from running again and again while a trace is made.

A trace is many small objects that all survive. At the usual threshold they set off hundreds of
collections and soon a full one, which in a process that has loaded torch outlasts the recording.
"""

from __future__ import annotations

import contextlib
import gc
from collections.abc import Iterator

_THRESHOLD = 200_003  # odd enough not to be taken for the program's own choice


@contextlib.contextmanager
def collecting_seldom() -> Iterator[None]:
    """The collector stays on, and a threshold that the program sets meanwhile is kept.

    Of several blocks that overlap, in any threads, the one that raised the threshold lowers it.
    """
    usual = gc.get_threshold()[0]
    if not 0 < usual < _THRESHOLD:
        yield
        return
    try:
        gc.set_threshold(_THRESHOLD)
        yield
    finally:
        if gc.get_threshold()[0] == _THRESHOLD:
            gc.set_threshold(usual)
