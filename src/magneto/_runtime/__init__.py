"""Dispatch and replay, and when to record, generalise or give up."""

from magneto._runtime.dispatcher import (
    Dispatcher,
    reset_all,
    reset_target,
    target_stats,
    total_stats,
)
from magneto._runtime.program import Settings

__all__ = ["Dispatcher", "Settings", "reset_all", "reset_target", "target_stats", "total_stats"]
