"""What replaying a CUDA graph needs to know about tensors, streams, memory and settings."""

from __future__ import annotations

import functools
import operator
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import _C, Tensor

from magneto._torch import ambient

DEVICE_TYPE = "cuda"
DEFAULT_STREAM = 0

address_of = _C.TensorBase.data_ptr
strides_of = _C.TensorBase.stride
bump_versions = _C._increment_version
copy_each = torch._foreach_copy_
# Absent from builds without CUDA, where nothing calls it.
current_stream: Callable[[int], int] = getattr(_C, "_cuda_getCurrentRawStream", None)  # type: ignore[assignment]
is_capturing = torch.cuda.is_current_stream_capturing
empty_cache = torch.cuda.empty_cache


def _compare_addresses(values: list[Any], addresses: list[Any], positions: list[int]) -> bool:
    return all(address_of(values[position]) == addresses[position] for position in positions)


lie_at = getattr(_C, "_tensors_data_ptrs_at_indices_equal", _compare_addresses)


def version_of(tensor: Tensor) -> int:
    return 0 if tensor.is_inference() else int(tensor._version)


def share_version(first: Tensor, second: Tensor) -> bool:
    """Whether a write to one counts as a write to the other: `detach()` does, `.data` does not."""
    if first.is_inference() or second.is_inference():
        return True
    before = first._version, second._version
    bump_versions([first])
    shared = second._version != before[1]
    _C._autograd._unsafe_set_version_counter((first,), before[:1])
    return bool(shared)


def is_view(tensor: Tensor) -> bool:
    return tensor._base is not None


def borrow(storage: torch.UntypedStorage) -> torch.UntypedStorage:
    """The same memory, without keeping it allocated."""
    if not storage.nbytes():
        return storage
    where = storage.data_ptr(), storage.device, storage.nbytes()
    return _C._construct_storage_from_data_pointer(*where)  # type: ignore[return-value]


def is_triton_launch(target: Any) -> bool:
    is_higher_order = isinstance(target, torch._ops.HigherOrderOperator)
    return is_higher_order and str(target.name()) == "triton_kernel_wrapper_mutation"


def is_torch_operator(target: Any) -> bool:
    """Whether a graph's target is one of torch's own, and runs no subgraph."""
    if isinstance(target, torch._ops.HigherOrderOperator):
        return is_triton_launch(target)
    if isinstance(target, torch._ops.OpOverload | torch._ops.OpOverloadPacket):
        return str(target).partition(".")[0] in ("aten", "prims")
    module = getattr(target, "__module__", None) or ""
    return f"{module}.".startswith(("torch.", "_operator.", "builtins.", "magneto._torch."))


def _getters(names: str) -> list[Callable[[], Any]]:
    return [getattr(_C, f"_get_{name}") for name in names.split() if hasattr(_C, f"_get_{name}")]


_WITH_PRECISION = ("matmul", "conv", "rnn")
# The older getters of TF32 raise in a program that has used the newer setters.
_KERNEL_SETTINGS: list[Any] = [
    *(functools.partial(_C._get_fp32_precision_getter, "cuda", op) for op in _WITH_PRECISION),
    *_getters(
        """cudnn_enabled cudnn_benchmark cudnn_deterministic blas_preferred_backend
        cublas_allow_fp16_reduced_precision_reduction cublas_allow_bf16_reduced_precision_reduction
        cublas_allow_fp16_accumulation sm_carveout_experimental"""
    ),
]
_ATTENTION_SETTINGS: list[Any] = [
    *ambient.ATTENTION_GETTERS,
    *_getters("fa3_sdp_enabled math_sdp_allow_fp16_bf16_reduction"),
    lambda: tuple(_C._get_sdp_priority_order()),
]


def settings_reader(attends: bool) -> Callable[[], tuple[Any, ...]]:
    """Reads the settings that choose kernels, which a capture fixes and no guard covers."""
    getters = _KERNEL_SETTINGS + _ATTENTION_SETTINGS if attends else _KERNEL_SETTINGS
    return lambda: tuple(map(operator.call, getters))


class Allocated(NamedTuple):
    """Running totals of a device's allocator, which freeing does not lower."""

    blocks: int
    nbytes: int
    reserved: int


def allocated(device: int) -> Allocated:
    stats = torch.cuda.memory_stats_as_nested_dict(device)
    names = "allocation", "allocated_bytes", "reserved_bytes"
    return Allocated(*(stats[name]["all"]["allocated"] for name in names))


def free_and_total_memory(device: int) -> tuple[int, int]:
    return torch.cuda.mem_get_info(device)


class Stopwatch:
    """Times one call on the host and on the device, and never waits for the device."""

    def __init__(self, device: int) -> None:
        self._stream = torch.cuda.current_stream(device)
        self._start, self._end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        self.host_seconds = 0.0

    def time(self, function: Callable[..., Any], arguments: Sequence[Any]) -> Any:
        self._start.record(self._stream)
        began = time.perf_counter()
        result = function(*arguments)
        self.host_seconds = time.perf_counter() - began
        self._end.record(self._stream)
        return result

    def device_seconds(self) -> float | None:
        """None until the device has got that far."""
        return self._start.elapsed_time(self._end) / 1000 if self._end.query() else None
