"""Starting workers early, and waiting for them."""

from __future__ import annotations

import sys
import time

from magneto._backends.backend import Backend
from magneto._tiers.job import worker_launch
from magneto._tiers.tiers import may_go_by_time, unfinished
from magneto._torch import ambient
from magneto._workers.pool import pool

_REFRESH_SECONDS = 0.5


def start_worker(backend: Backend) -> None:
    """A worker takes seconds to import its compiler, which can pass while a call is recorded."""
    if not pool.is_staffed:
        state = ambient.Ambient(*ambient.current())
        pool.start_early(worker_launch(in_background=may_go_by_time(backend, state)))


def drop_queued() -> None:
    """A graph that is still in use will ask again."""
    unfinished.clear()  # the others live on until the garbage collector runs
    pool.drop_queued()


def wait_for_kernels() -> None:
    start, has_shown = time.monotonic(), False
    try:
        while True:
            for reference in unfinished.keyrefs():  # a copy, as other threads add to it
                if graph := reference():
                    graph.collect()
            if not (pending := pool.pending) and not unfinished:
                return
            if not pool.wait_for_change(pending, _REFRESH_SECONDS) and _is_terminal():
                graphs = "1 graph" if pending == 1 else f"{pending} graphs"
                _show(f"Magneto is compiling {graphs} ({time.monotonic() - start:.0f} s)")
                has_shown = True
    finally:
        if has_shown:
            _show("")


def _is_terminal() -> bool:
    try:
        return sys.stderr.isatty()
    except (AttributeError, ValueError):
        return False


def _show(line: str) -> None:
    print(f"\r{line}\x1b[K", end="", file=sys.stderr, flush=True)
