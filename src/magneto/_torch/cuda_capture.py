"""Captures work in a CUDA graph, and leaves CUDA as it was whether or not that succeeds."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import gc
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import _C

from magneto._torch import ambient

_NON_BLOCKING = 1  # a stream that does not synchronise with the default stream
_THREAD_LOCAL = 1  # a capture that restricts no other thread
_ACTIVE = 1  # a capture that nothing has invalidated

_capturing = threading.RLock()


class CaptureFailed(Exception):
    """The work cannot be captured. None of it has run on the device."""


@functools.cache
def _driver() -> ctypes.CDLL:
    """For the two things that torch cannot do: make a private stream, and abandon a capture."""
    return ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")


def is_supported() -> bool:
    if torch.version.cuda is None or torch.cuda.get_allocator_backend() != "native":
        return False
    try:
        _driver()
    except OSError:
        return False
    return True


class MemoryPool:
    """Memory for graphs that never run at the same time."""

    def __init__(self, capturer: Capturer) -> None:
        self.handle = torch.cuda.graph_pool_handle()
        # torch cannot capture into a pool again once the last of its graphs has gone.
        self._anchor = capturer.capture(lambda: None, self)


class Capturer:
    """Captures graphs that will be replayed on the stream that is current when it is made."""

    def __init__(self, device: int) -> None:
        self._device = device
        self._handle = ctypes.c_void_p()
        with torch.cuda.device(device), torch.inference_mode(False):
            self._scratch = torch.zeros(16, 16, dtype=torch.float32, device=f"cuda:{device}")
            # torch hands its own streams out in rotation, so another thread may be using any.
            if code := _driver().cuStreamCreate(ctypes.byref(self._handle), _NON_BLOCKING):
                raise CaptureFailed(f"no stream could be made (CUDA error {code})")
        self._stream = torch.cuda.ExternalStream(self._handle.value, device)
        self._workspaces = MemoryPool(self)

    def prepare(self) -> None:
        """Has cuBLAS take this thread's workspaces from a pool that is never freed.

        It keeps them for ever, so they must not land in a pool that goes with its graphs.
        """
        with torch.autocast("cuda", enabled=False):
            self._multiply()  # cuBLAS cannot start up during a capture
            self.capture(self._multiply, self._workspaces)

    def _multiply(self) -> None:
        square = self._scratch
        torch.addmm(square[0], torch.mm(square, square), square)

    def capture(self, work: Callable[[], None], pool: MemoryPool) -> torch.cuda.CUDAGraph:
        graph = torch.cuda.CUDAGraph()
        with _undisturbed(), torch.cuda.device(self._device), self._on_own_stream():
            with torch.inference_mode(False):  # torch makes tensors here that it later writes to
                graph.capture_begin(pool.handle, capture_error_mode="thread_local")
            try:
                self._scratch.zero_()  # an empty graph draws a warning
                _run_in_own_modes(work)
                if not self._is_active():
                    raise CaptureFailed("an operation cannot be captured")
            except BaseException:
                self._abandon(graph)
                raise
            graph.capture_end()
        return graph

    @contextlib.contextmanager
    def _on_own_stream(self) -> Iterator[None]:
        """Beginning a capture resets generator state that graphs on these streams read."""
        others = {torch.cuda.current_stream(), torch.cuda.default_stream()}
        for other in others:
            self._stream.wait_stream(other)
        try:
            with torch.cuda.stream(self._stream):
                yield
        finally:
            for other in others:
                other.wait_stream(self._stream)

    def _is_active(self) -> bool:
        status = ctypes.c_int()
        failed = _driver().cuStreamIsCapturing(self._handle, ctypes.byref(status))
        return not failed and status.value == _ACTIVE

    def _abandon(self, graph: torch.cuda.CUDAGraph) -> None:
        """torch resets its allocators and generator only after a valid capture, so it gets one."""
        driver, spoiled = _driver(), ctypes.c_void_p()
        driver.cuStreamEndCapture(self._handle, ctypes.byref(spoiled))
        if spoiled.value:
            driver.cuGraphDestroy(spoiled)
        driver.cuStreamBeginCapture_v2(self._handle, _THREAD_LOCAL)
        with contextlib.suppress(RuntimeError):  # a launch reports, and clears, an earlier error
            self._scratch.zero_()
        graph.capture_end()


def _run_in_own_modes(work: Callable[[], None]) -> None:
    modes, autocast = ambient.Ambient(*ambient.current()), ambient.autocast_details()
    torch.set_autocast_cache_enabled(False)  # a cached cast is freed when its block ends
    try:
        work()
    except Exception as error:
        error.__traceback__ = None  # its frames hold the intermediates, and any open inference mode
        detail = str(error).strip().partition("\n")[0]
        raise CaptureFailed(f"{type(error).__name__}: {detail}") from None
    finally:
        ambient.set_autocast_details(autocast)
        ambient.restore(modes)


@contextlib.contextmanager
def _undisturbed() -> Iterator[None]:
    """Holds off what would spoil a capture: finalisers, and other threads' device-wide waits.

    CUDA fails such a wait as well as the capture.
    """
    with _capturing, contextlib.ExitStack() as undo:
        if gc.isenabled():
            undo.callback(gc.enable)
            gc.disable()
        if len(sys._current_frames()) > 1:
            for name in ("_cuda_synchronize", "_accelerator_synchronizeDevice"):
                if original := getattr(_C, name, None):
                    undo.callback(setattr, _C, name, original)
                    setattr(_C, name, functools.partial(_after_capture, original))
        yield


def _after_capture(function: Callable[..., Any], *args: Any) -> Any:
    with _capturing:
        return function(*args)
