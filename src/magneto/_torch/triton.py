"""A launch of a user's Triton kernel, as the higher-order operator that torch's compilers know."""

from __future__ import annotations

import functools
from collections.abc import Hashable
from typing import Any

import torch
from torch._higher_order_ops import triton_kernel_wrap

LAUNCH = triton_kernel_wrap.triton_kernel_wrapper_mutation
OPTIONS = frozenset({"num_warps", "num_stages", "num_ctas"})  # those that a graph can hold
_TABLE: Any = triton_kernel_wrap.kernel_side_table


@functools.cache
def kernel_index(kernel: Any, options: tuple[tuple[str, int], ...]) -> int:
    """A graph names a kernel by a number, and can give it options only as a config."""
    if options:
        import triton

        parameters = {name: value for name, value in options if name in kernel.arg_names}
        kernel = triton.autotune([triton.Config(parameters, **dict(options))], key=[])(kernel)
    return int(_TABLE.add_kernel(kernel))


def constants_index(constants: dict[str, Any]) -> int:
    """For the arguments that are no numbers or tensors."""
    return _constants_index(tuple(constants.items()))


@functools.cache
def _constants_index(items: tuple[tuple[str, Hashable], ...]) -> int:
    return int(_TABLE.add_constant_args(dict(items)))


def launch_arguments(
    kernel: int, constants: int, grid: tuple[Any, ...], arguments: dict[str, Any]
) -> dict[str, Any]:
    return {
        "kernel_idx": kernel,
        "constant_args_idx": constants,
        "grid": [grid],
        "tma_descriptor_metadata": {},
        "kwargs": arguments,
    }


def written_parameters(kernel: int, constants: int, arguments: dict[str, Any]) -> list[str]:
    """The tensors that the kernel may write to. Where that cannot be told, it is all of them."""
    try:
        return list(triton_kernel_wrap.get_mutated_tensors(kernel, constants, arguments, {}))
    except Exception:
        return [name for name, value in arguments.items() if isinstance(value, torch.Tensor)]
