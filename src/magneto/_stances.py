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
_is_disabled = False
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


def note_whether_disabled(is_disabled: bool) -> None:
    """By `config.disable`, which a usual call does not read either."""
    global _is_disabled
    with _changing:
        if is_disabled and not _is_disabled:
            unusual.append(None)
        elif _is_disabled and not is_disabled:
            unusual.pop()
        _is_disabled = is_disabled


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


def recording_nothing() -> contextlib.AbstractContextManager[None]:
    now = current()
    return in_this_thread(now if now.name == FORCE_EAGER else now._replace(name=EAGER_ON_RECOMPILE))
