"""The built-in Inductor backend: the recorded graph at once, and kernels when they are built."""

from magneto._tiers.names import NotPortable
from magneto._tiers.tiers import Tiers, may_go_by_time
from magneto._tiers.waiting import drop_queued, start_worker, wait_for_kernels

__all__ = [
    "NotPortable",
    "Tiers",
    "drop_queued",
    "may_go_by_time",
    "start_worker",
    "wait_for_kernels",
]
