"""Looking at and clearing what has been compiled."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from magneto._api import loading
from magneto._api.compiling import check_callable, unwrap
from magneto._api.request import Compilation
from magneto._errors import forget_warnings
from magneto._marks import control

if TYPE_CHECKING:
    from magneto._runtime.traces import Trace
    from magneto._stats import Stats


@control
def reset(fn: Callable[..., Any] | None = None) -> None:
    """Forgets the traces and counts of `fn`, or of everything. The next call records again.

    `fn` is a result of `compile`, or a callable that was passed to it. The disk cache stays as it
    is, but this process loads no more from it for what it has already called.
    """
    if fn is None:
        loading.runtime().reset_all()
        forget_warnings()
    elif compilation := _compilation_of(fn, "reset"):
        compilation.dispatcher.reset()
    else:
        loading.runtime().reset_target(fn)


@control
def stats(fn: Callable[..., Any] | None = None) -> Stats:
    """Counts for `fn`, or for everything, since the last `reset`.

    `fn` is a result of `compile`, or a callable that was passed to it. `recordings` is the number
    of calls that had to record: it stops growing once compiled code is in its steady state.
    """
    counts: Stats
    if fn is None:
        counts = loading.runtime().total_stats()
    elif compilation := _compilation_of(fn, "stats"):
        counts = compilation.dispatcher.stats()
    else:
        counts = loading.runtime().target_stats(fn)
    return counts


@control
def traces(fn: Callable[..., Any]) -> list[Trace]:
    """The traces that `fn` has. Each prints as the Python that replays it.

    `fn` is a result of `compile`, or a callable that was passed to it.
    """
    check_callable(fn, "traces")
    _, compilation = unwrap(fn)
    return compilation.dispatcher.traces() if compilation else loading.runtime().target_traces(fn)


@control
def wait() -> None:
    """Returns once every graph so far has its kernels, and they and the traces are on disk.

    On a terminal it shows its progress.
    """
    if "magneto._runtime" in sys.modules:
        from magneto._runtime import persistence

        persistence.flush()
    if "magneto._tiers" in sys.modules:
        from magneto._tiers import wait_for_kernels

        wait_for_kernels()


def _compilation_of(fn: object, caller: str) -> Compilation | None:
    _, compilation = unwrap(fn)
    if compilation is None and not callable(fn):
        raise TypeError(
            f"magneto.{caller} takes a compiled module or callable, or no argument for all of "
            f"them, not an object of type {type(fn).__name__}."
        )
    return compilation
