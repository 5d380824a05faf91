"""Captures work in a CUDA graph, and leaves CUDA as it was whether or not that succeeds."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
from ctypes import c_void_p
from typing import Any

import torch
from torch import _C

from magneto._torch import ambient, cuda_driver
from magneto._torch.compile_errors import headline
from magneto._torch.cuda_exclusion import others_may_be_using_torch, release_with, undisturbed

_RELEASE = tuple(map(int, torch.__version__.split(".")[:2]))
# While torch's own capture is under way, a random draw in any other thread raises.
_CAPTURE_STOPS_DRAWS = _RELEASE < (2, 13)
# Later allocators must be told of a capture, which only torch's own does.
_DRIVER_MAY_CAPTURE = _RELEASE == (2, 11)

Work = Callable[[], None]
_own_pools: set[tuple[int, ...]] = {(0, 0)}  # with the allocator's ordinary one


class CaptureFailed(Exception):
    """The work cannot be captured. None of it has run on the device."""


def is_supported() -> bool:
    is_native = torch.version.cuda is not None and torch.cuda.get_allocator_backend() == "native"
    return is_native and cuda_driver.is_present()


def would_disturb_others(is_random: bool) -> bool:
    return _CAPTURE_STOPS_DRAWS and _needs_torch(is_random) and others_may_be_using_torch()


def _needs_torch(is_random: bool) -> bool:
    return is_random or not _DRIVER_MAY_CAPTURE


def release_workspaces() -> None:
    """Frees cuBLAS's scratch memory in every thread, unless a graph of the user's may use it.

    Whatever runs uncaptured later takes its own again.
    """
    pools = {tuple(segment["segment_pool_id"]) for segment in torch.cuda.memory_snapshot()}
    if _own_pools.issuperset(pools) and not others_may_be_using_torch():
        _C._cuda_clearCublasWorkspaces()


class MemoryPool:
    """Memory for graphs that never run at the same time. `empty_cache` frees it once they go."""

    def __init__(self, device: int) -> None:
        self.handle = torch.cuda.graph_pool_handle()
        _own_pools.add(tuple(self.handle))
        self.anchor: DeviceGraph | None = None
        _C._cuda_beginAllocateCurrentThreadToPool(device, self.handle)
        _C._cuda_endAllocateToPool(device, self.handle)
        release_with(self, functools.partial(_release_pool, device, self.handle))


def _release_pool(device: int, handle: Any) -> None:
    torch.cuda.synchronize(device)  # the allocator does not know which stream replayed in it
    _C._cuda_releasePool(device, handle)


class DeviceGraph:
    """Its pool must outlive it."""

    def __init__(self, launches: int, replay: Callable[[], None], free: Callable[[], Any]) -> None:
        self.launches = launches
        self.replay = replay
        release_with(self, free)


class Capturer:
    """Captures graphs that will be replayed on the stream that is current when it is made."""

    def __init__(self, device: int) -> None:
        self._device = device
        with torch.cuda.device(device), torch.inference_mode(False):
            self._scratch = torch.zeros(16, 16, dtype=torch.float32, device=f"cuda:{device}")
            # torch hands its own streams out in rotation, so another thread may be using any.
            self._handle = cuda_driver.new_stream()
        self._stream = torch.cuda.ExternalStream(self._handle.value, device)
        self._replay_stream = torch.cuda.current_stream(device).cuda_stream
        self._workspaces = MemoryPool(device)

    def capture(self, work: Work, pool: MemoryPool, is_random: bool) -> DeviceGraph:
        with undisturbed(), torch.cuda.device(self._device), self._on_own_stream():
            self._take_workspaces()
            if not _needs_torch(is_random):
                return self._capture_by_driver(work, pool)
            if pool.anchor is None:  # torch cannot use a pool again once its last graph has gone
                pool.anchor = self._capture_by_torch(lambda: None, pool)
            return self._capture_by_torch(work, pool)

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

    def _take_workspaces(self) -> None:
        """Starts cuBLAS for this thread and stream, with memory from a pool that is never freed.

        Graphs keep the address of a workspace, and torch may let go of one at any time.
        """
        with self._allocating_from(self._workspaces), torch.autocast("cuda", enabled=False):
            square = self._scratch
            torch.addmm(square[0], torch.mm(square, square), square)

    @contextlib.contextmanager
    def _allocating_from(self, pool: MemoryPool) -> Iterator[None]:
        _C._cuda_beginAllocateCurrentStreamToPool(self._device, pool.handle)
        try:
            yield
        finally:
            _C._cuda_endAllocateToPool(self._device, pool.handle)
            _C._cuda_releasePool(self._device, pool.handle)

    def _capture_by_driver(self, work: Work, pool: MemoryPool) -> DeviceGraph:
        with self._allocating_from(pool):
            try:
                cuda_driver.begin_capture(self._handle)
                self._run_captured(work)
            except BaseException:
                cuda_driver.discard_capture(self._handle)
                self._clear_error()
                raise
            graph = cuda_driver.end_capture(self._handle)
        try:
            launches, executable = _count_launches(graph), cuda_driver.instantiate(graph)
        finally:
            cuda_driver.destroy_graph(graph)
        free = functools.partial(cuda_driver.destroy_executable, executable)
        return DeviceGraph(launches, cuda_driver.launcher(executable, self._replay_stream), free)

    def _capture_by_torch(self, work: Work, pool: MemoryPool) -> DeviceGraph:
        graph = torch.cuda.CUDAGraph(keep_graph=True)
        with torch.inference_mode(False):  # torch makes tensors here that it later writes to
            graph.capture_begin(pool.handle, capture_error_mode="thread_local")
        try:
            self._scratch.zero_()  # an empty graph draws a warning
            self._run_captured(work)
        except BaseException:
            # torch resets its allocators and generator only after a sound capture, so it gets one.
            cuda_driver.discard_capture(self._handle)
            cuda_driver.begin_capture(self._handle)
            self._clear_error()
            raise
        finally:
            graph.capture_end()
        launches = _count_launches(c_void_p(graph.raw_cuda_graph())) - 1
        graph.instantiate()
        return DeviceGraph(launches, graph.replay, graph.reset)

    def _run_captured(self, work: Work) -> None:
        run_in_own_modes(work)
        if not cuda_driver.capture_is_sound(self._handle):
            raise CaptureFailed("an operation cannot be captured")

    def _clear_error(self) -> None:
        with contextlib.suppress(RuntimeError):  # a launch reports, and clears, an earlier error
            self._scratch.zero_()


def _count_launches(graph: c_void_p) -> int:
    launches = cuda_driver.count_launches(graph)
    if launches is None:
        raise CaptureFailed("an operation uses the CPU's memory")
    return launches


def run_in_own_modes(work: Work) -> None:
    modes, autocast = ambient.Ambient(*ambient.current()), ambient.autocast_details()
    torch.set_autocast_cache_enabled(False)  # a cached cast is freed when its block ends
    try:
        work()
    except Exception as error:
        error.__traceback__ = None  # its frames hold the intermediates, and any open inference mode
        raise CaptureFailed(f"{type(error).__name__}: {headline(error)}") from None
    finally:
        ambient.set_autocast_details(autocast)
        ambient.restore(modes)
