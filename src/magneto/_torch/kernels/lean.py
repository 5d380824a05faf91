"""Loads an inference graph's generated code and its binaries, importing no compiler."""

from __future__ import annotations

import functools
import importlib.util
import linecache
import marshal
import operator
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from types import FunctionType
from typing import Any, NamedTuple

import torch
from torch import Tensor

from magneto._torch.storages import span

ALIGNMENT = 16  # bytes, of the addresses that Triton's kernels are built for
_DATA_POINTER_VARIABLE = "_TORCHINDUCTOR_PYOBJECT_TENSOR_DATA_PTR"


class CppKernel(NamedTuple):
    file: str
    module: str
    function: str

    def load(self, folder: Path) -> Any:
        # The binary finds there the function that reads a tensor's address.
        reader = torch._C._dynamo.guards._torchinductor_pyobject_tensor_data_ptr  # type: ignore[attr-defined]
        os.environ[_DATA_POINTER_VARIABLE] = str(reader)
        spec = importlib.util.spec_from_file_location(self.module, folder / self.file)
        assert spec is not None and spec.loader is not None
        module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
        return getattr(module, self.function)


class TritonKernel(NamedTuple):
    file: str
    name: str
    device: int
    warps: int
    shared_bytes: int
    argument_types: str
    scratch_arguments: int
    # Marshalled. It works out the grid, and passes that and the arguments to its global `runner`.
    launcher: bytes

    def load(self, folder: Path) -> Any:
        driver = torch._C._StaticCudaLauncher  # type: ignore[attr-defined]
        with torch.cuda.device(self.device):
            torch.cuda.mem_get_info()  # makes the device's context current on this thread
            path = str(folder / self.file)
            *_, function, _, _ = driver._load_kernel(
                path, self.name, self.shared_bytes, self.device
            )
        launch, warps, shared = driver._launch_kernel, self.warps, self.shared_bytes
        types = self.argument_types + "O" * self.scratch_arguments
        scratch = (None,) * self.scratch_arguments

        def runner(x: int, y: int, z: int, stream: int, *args: Any) -> None:
            launch(function, x, y, z, warps, shared, types, args + scratch, stream)

        return FunctionType(marshal.loads(self.launcher), {"runner": runner})


@dataclass
class LeanKernels:
    filename: str
    source: str  # it defines `call`
    code: bytes
    kernels: dict[str, CppKernel | TritonKernel]
    constants: dict[str, Tensor]
    files: dict[str, bytes]

    def load(self, folder: Path) -> Callable[..., Sequence[Any]]:
        """`folder` holds `files`."""
        namespace: dict[str, Any] = {"__name__": self.filename, **HELPERS, **self.constants}
        namespace |= {name: kernel.load(folder) for name, kernel in self.kernels.items()}
        exec(marshal.loads(self.code), namespace)
        lines = self.source.splitlines(keepends=True)
        linecache.cache[self.filename] = len(self.source), None, lines, self.filename
        call: Callable[..., Sequence[Any]] = namespace["call"]
        return call


def _any_misaligned(*tensors: Tensor) -> int:
    return functools.reduce(operator.or_, map(Tensor.data_ptr, tensors)) % ALIGNMENT


def _call_on_aligned_copies(
    call: Callable[..., Sequence[Any]],
    args: Sequence[Any],
    aligned: Sequence[int],
    written: Sequence[int],
    aliases: dict[int, int],
) -> list[Any]:
    """`aliases` gives, for each result that is an input or a view of one, that input."""
    given = list(args)
    with torch.no_grad():
        for index in aligned:
            if (tensor := args[index]).data_ptr() % ALIGNMENT:
                memory = tensor.as_strided((span(tensor.shape, tensor.stride()),), (1,)).clone()
                given[index] = memory.as_strided(tensor.shape, tensor.stride())
        results = list(call(*given))
        for index in written:
            if given[index] is not args[index]:
                args[index].copy_(given[index])
    for position, index in aliases.items():
        result, tensor = results[position], args[index]
        if result is given[index]:
            results[position] = tensor
        elif given[index] is not tensor:
            offset = tensor.storage_offset() + result.storage_offset()
            results[position] = tensor.as_strided(result.shape, result.stride(), offset)
    return results


def _view_of(tensor: Tensor, size: Any = None, stride: Any = None, offset: int = 0) -> Tensor:
    if size is None:
        size, stride = tensor.shape, tensor.stride()
    return tensor.as_strided(size, stride, tensor.storage_offset() + offset)


def _addmm_with_bias_row(bias: Tensor, *operands: Tensor, **options: Any) -> Tensor:
    """cuBLAS fuses the addition only if a bias that repeats one row is passed as that row."""
    rows = bias.size(0)
    repeats = rows == 1 or (rows > 1 and bias.stride(0) == 0)
    return torch.addmm(bias[0] if repeats else bias, *operands, **options)  # type: ignore[call-overload,no-any-return]


# What the rewritten code calls, besides what it imports and its kernels.
HELPERS: dict[str, Any] = {
    "any_misaligned": _any_misaligned,
    "call_on_aligned_copies": _call_on_aligned_copies,
    "view_of": _view_of,
    "increment_versions": torch._C._increment_version,
    "set_grad_enabled": torch._C._set_grad_enabled,
    "autocast_disabled": torch._C._DisableAutocast,
    "extern_bias_addmm": _addmm_with_bias_row,
}
