"""What compiled callables do when called: set for the process, or for a block in one thread."""

from __future__ import annotations

import threading
from collections.abc import Callable
from typing import Any, NamedTuple

from magneto._blocks import OpenBlocks, Replaced

FORCE_EAGER, EAGER_ON_RECOMPILE = "force_eager", "eager_on_recompile"
FAIL_ON_RECOMPILE = "fail_on_recompile"
COMPILE_LATER = ("eager_then_compile", "aot_eager_then_compile")
NAMES = ("default", FORCE_EAGER, EAGER_ON_RECOMPILE, FAIL_ON_RECOMPILE, *COMPILE_LATER)


class Stance(NamedTuple):
    name: str = "default"
    backend: Any = None  # that serves in place of each callable's own
    rehearsal: Any = None  # that takes over each call, as `explain` does


class _Thread(threading.local):
    def __init__(self) -> None:
        self.blocks: list[ThreadBlock] = []


DEFAULT = Stance()
unusual: list[None] = []  # empty only if every thread has the default; all that a usual call reads
_process = DEFAULT
_process_blocks = OpenBlocks()
_is_disabled = False
_thread = _Thread()
_changing = threading.RLock()


def current() -> Stance:
    stance = _process
    for block in _thread.blocks:
        stance = block.change(stance)
    return stance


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


def begin_for_process(stance: Stance, before: Stance | None) -> Replaced:
    """`before` is given if the stance has been set already."""
    with _changing:
        return _process_blocks.begin(before or set_for_process(stance))


def end_for_process(replaced: Replaced) -> None:
    with _changing:
        set_for_process(_process_blocks.end(replaced, _process))


def note_whether_disabled(is_disabled: bool) -> None:
    """By `config.disable`, which a usual call does not read either."""
    global _is_disabled
    with _changing:
        if is_disabled and not _is_disabled:
            unusual.append(None)
        elif _is_disabled and not is_disabled:
            unusual.pop()
        _is_disabled = is_disabled


class ThreadBlock:
    """Changes the stance of the thread that enters it.

    Those of generators and tasks end in any order, and a generator's even in another thread.
    """

    def __init__(self, change: Callable[[Stance], Stance]) -> None:
        self.change = change
        self._entered: dict[int, list[ThreadBlock]] = {}  # the blocks of those threads, by id

    def __enter__(self) -> None:
        unusual.append(None)
        self._entered[id(_thread.blocks)] = _thread.blocks
        _thread.blocks.append(self)

    def __exit__(self, *error: object) -> None:
        threads = _thread.blocks, *self._entered.values()
        blocks = next(each for each in threads if self in each)
        del blocks[-1 - blocks[::-1].index(self)]
        unusual.pop()


def compiling_nothing(stance: Stance) -> Stance:
    return Stance(FORCE_EAGER)


def recording_nothing(stance: Stance) -> Stance:
    return stance if stance.name == FORCE_EAGER else stance._replace(name=EAGER_ON_RECOMPILE)
