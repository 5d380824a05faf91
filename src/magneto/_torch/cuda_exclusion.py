"""Keeps a capture apart from what would spoil it, or be spoiled by it."""

from __future__ import annotations

import collections
import contextlib
import functools
import gc
import os
import sys
import threading
import weakref
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

import torch
from torch import _C

_DEVICE_WIDE = (
    "_cuda_synchronize",
    "_cuda_emptyCache",
    "_accelerator_synchronizeDevice",
    "_accelerator_emptyCache",
)
_WAITING_MODULES = (
    "threading",
    "queue",
    "selectors",
    "concurrent.futures.thread",
    "torch._inductor.compile_worker.subproc_pool",  # its reader lives as long as the process
)

_capturing = threading.RLock()
_releases: collections.deque[Callable[[], Any]] = collections.deque()


@contextlib.contextmanager
def undisturbed() -> Iterator[None]:
    """Holds off finalisers, and other threads' device-wide calls, which CUDA would fail."""
    with _capturing, contextlib.ExitStack() as undo:
        undo.callback(_release_due)
        if gc.isenabled():
            undo.callback(gc.enable)
            gc.disable()
        for name in _DEVICE_WIDE if len(sys._current_frames()) > 1 else ():
            if original := getattr(_C, name, None):
                undo.callback(setattr, _C, name, original)
                setattr(_C, name, functools.partial(_after_capture, original))
        yield


def _after_capture(function: Callable[..., Any], *args: Any) -> Any:
    with _capturing:
        return function(*args)


def release_with(owner: object, release: Callable[[], Any]) -> None:
    """Calls `release` when `owner` has gone, or later if a capture is under way at that moment."""
    weakref.finalize(owner, _on_loss, release, os.getpid()).atexit = False


def _on_loss(release: Callable[[], Any], process: int) -> None:
    _releases.append(release)
    if process == os.getpid() and _capturing.acquire(blocking=False):
        try:
            _release_due()
        finally:
            _capturing.release()


def _release_due() -> None:
    with contextlib.suppress(RuntimeError):  # a device that has failed has nothing to give back
        while _releases and not torch.cuda.is_current_stream_capturing():
            _releases.popleft()()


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
