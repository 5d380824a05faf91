"""Whether a capture could get in another thread's way."""

from __future__ import annotations

import sys
import threading
from types import FrameType

_WAITING_MODULES = ("threading", "queue", "selectors", "concurrent.futures.thread")


def others_may_be_using_torch() -> bool:
    own = threading.get_ident()
    return any(
        _may_use_torch(top) for thread, top in sys._current_frames().items() if thread != own
    )


def _may_use_torch(top: FrameType) -> bool:
    if top.f_globals.get("__name__") in _WAITING_MODULES:
        return False
    frame: FrameType | None = top
    while frame is not None and "torch" not in frame.f_globals:
        frame = frame.f_back
    return frame is not None
