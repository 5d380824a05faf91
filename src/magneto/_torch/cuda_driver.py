"""The few calls of CUDA's driver that torch has no binding for."""

from __future__ import annotations

import ctypes
import functools
import sys
from collections.abc import Callable
from ctypes import byref, c_int, c_size_t, c_uint64, c_void_p
from typing import Any

_NON_BLOCKING = 1  # a stream that does not synchronise with the default stream
_THREAD_LOCAL = 1  # a capture that restricts no other thread
_ACTIVE = 1  # a capture that nothing has invalidated
_FREE_ON_LAUNCH = 1  # what a library allocated in a graph's last launch
_COPY_NODE = 1
_HOST_NODES = (3, 6, 7)  # a callback, and the two kinds that use an event from outside
_DEVICE_MEMORY, _ANY_MEMORY = 2, 4
_MEMORY_TYPE = 2  # an attribute of a pointer


class DriverError(RuntimeError):
    pass


class _CopyEnd(ctypes.Structure):
    _fields_ = (
        ("origin", c_size_t * 4),
        ("memory", c_int),
        ("host", c_void_p),
        ("device", c_void_p),
        ("rest", c_size_t * 4),
    )


class _Copy(ctypes.Structure):
    _fields_ = (("source", _CopyEnd), ("target", _CopyEnd), ("extent", c_size_t * 3))


@functools.cache
def _library() -> ctypes.CDLL:
    return ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")


def is_present() -> bool:
    try:
        _library()
    except OSError:
        return False
    return True


def _call(name: str, *args: Any) -> None:
    if code := getattr(_library(), name)(*args):
        raise DriverError(f"{name} failed with CUDA error {code}")


def new_stream() -> c_void_p:
    _call("cuStreamCreate", byref(stream := c_void_p()), _NON_BLOCKING)
    return stream


def begin_capture(stream: c_void_p) -> None:
    _call("cuStreamBeginCapture_v2", stream, _THREAD_LOCAL)


def capture_is_sound(stream: c_void_p) -> bool:
    failed = _library().cuStreamIsCapturing(stream, byref(status := c_int()))
    return not failed and status.value == _ACTIVE


def end_capture(stream: c_void_p) -> c_void_p:
    _call("cuStreamEndCapture", stream, byref(graph := c_void_p()))
    return graph


def discard_capture(stream: c_void_p) -> None:
    _library().cuStreamEndCapture(stream, byref(graph := c_void_p()))
    if graph.value:
        destroy_graph(graph)


def destroy_graph(graph: c_void_p) -> None:
    _library().cuGraphDestroy(graph)


def count_launches(graph: c_void_p) -> int | None:
    """None if any of them needs the host, whose memory a later launch may find changed."""
    _call("cuGraphGetNodes", graph, None, byref(count := c_size_t()))
    nodes = (c_void_p * count.value)()
    if nodes:
        _call("cuGraphGetNodes", graph, nodes, byref(count))
    return None if any(_needs_host(c_void_p(node)) for node in nodes) else len(nodes)


def _needs_host(node: c_void_p) -> bool:
    _call("cuGraphNodeGetType", node, byref(kind := c_int()))
    if kind.value != _COPY_NODE:
        return kind.value in _HOST_NODES
    _call("cuGraphMemcpyNodeGetParams", node, byref(copy := _Copy()))
    return not (_is_on_device(copy.source) and _is_on_device(copy.target))


def _is_on_device(end: _CopyEnd) -> bool:
    memory = c_int(end.memory)
    if memory.value == _ANY_MEMORY:
        _library().cuPointerGetAttribute(byref(memory), _MEMORY_TYPE, c_void_p(end.device))
    return memory.value == _DEVICE_MEMORY


def instantiate(graph: c_void_p) -> c_void_p:
    executable = c_void_p()
    _call("cuGraphInstantiateWithFlags", byref(executable), graph, c_uint64(_FREE_ON_LAUNCH))
    return executable


def destroy_executable(executable: c_void_p) -> None:
    _library().cuGraphExecDestroy(executable)


def launcher(executable: c_void_p, stream: int) -> Callable[[], None]:
    """Launches in the context that is current now, whichever the calling thread then has."""
    _call("cuCtxGetCurrent", byref(context := c_void_p()))
    library, target, left = _library(), c_void_p(stream), byref(c_void_p())
    enter, launch = library.cuCtxPushCurrent_v2, library.cuGraphLaunch
    leave = library.cuCtxPopCurrent_v2

    def launch_in_context() -> None:
        enter(context)
        try:
            code = launch(executable, target)
        finally:
            leave(left)
        if code:
            raise DriverError(f"cuGraphLaunch failed with CUDA error {code}")

    return launch_in_context
