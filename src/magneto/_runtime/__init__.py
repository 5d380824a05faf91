"""Dispatch and replay, and when to record, generalise or give up."""

from magneto._runtime.dispatcher import (
    Borrower,
    Dispatcher,
    reset_all,
    reset_target,
    target_stats,
    target_traces,
    total_stats,
)
from magneto._runtime.program import Settings
from magneto._runtime.rehearsal import Rehearsal

__all__ = [
    "Borrower",
    "Dispatcher",
    "Rehearsal",
    "Settings",
    "reset_all",
    "reset_target",
    "target_stats",
    "target_traces",
    "total_stats",
]
