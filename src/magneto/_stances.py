"""What compiled callables do when called: set for the process, or for a block in one thread."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Iterator
from typing import Any, NamedTuple

FORCE_EAGER, EAGER_ON_RECOMPILE = "force_eager", "eager_on_recompile"
FAIL_ON_RECOMPILE = "fail_on_recompile"
COMPILE_LATER = ("eager_then_compile", "aot_eager_then_compile")
NAMES = ("default", FORCE_EAGER, EAGER_ON_RECOMPILE, FAIL_ON_RECOMPILE, *COMPILE_LATER)


class Stance(NamedTuple):
    name: str = "default"
    backend: Any = None  # that serves in place of each callable's own
    rehearsal: Any = None  # that takes over each call, as `explain` does


class _Thread(threading.local):
    stance: Stance | None = None


DEFAULT = Stance()
unusual: list[None] = []  # empty only if every thread has the default; all that a usual call reads
_process = DEFAULT
_thread = _Thread()
_changing = threading.Lock()


def current() -> Stance:
    own = _thread.stance
    return _process if own is None else own


def set_for_process(stance: Stance) -> Stance:
    """Gives the one before."""
    global _process
    with _changing:
        before, _process = _process, stance
        if stance != DEFAULT:
            unusual.append(None)
        if before != DEFAULT:
            unusual.pop()
    return before


@contextlib.contextmanager
def in_this_thread(stance: Stance) -> Iterator[None]:
    before = _thread.stance
    unusual.append(None)
    _thread.stance = stance
    try:
        yield
    finally:
        _thread.stance = before
        unusual.pop()
