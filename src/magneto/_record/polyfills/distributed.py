"""Calls of modules under DDP and `fully_shard`, and the collectives that work in place."""

from __future__ import annotations

from typing import Any

import torch

from magneto._torch.distributed import data_parallel, sharding
from magneto._torch.distributed.collectives import operators


def data_parallel_forward(wrapper: Any, /, *args: Any, **kwargs: Any) -> Any:
    """The module's graphs run between two native calls, while the wrapper counts as active."""
    opened, args, kwargs = data_parallel.begin_forward(wrapper, args, kwargs)
    try:
        output = data_parallel.run_module(wrapper, args, kwargs)
    except BaseException:
        data_parallel.abandon_forward(opened)
        raise
    return data_parallel.end_forward(wrapper, opened, output)


def call_wrapped_module(wrapper: Any, /, *args: Any, **kwargs: Any) -> Any:
    return wrapper.module(*args, **kwargs)


def call_sharded(module: Any, /, *args: Any, **kwargs: Any) -> Any:
    forward = module.forward
    if (arguments := sharding.run_hooks_before(module, args, kwargs)) is None:
        return sharding.call_as_usual(module, *args, **kwargs)
    args, kwargs = arguments
    return sharding.run_hooks_after(module, args, kwargs, forward(*args, **kwargs))


def collect_into(target: torch.Tensor, collective: Any, source: torch.Tensor, *args: Any) -> None:
    target.data.copy_(operators.wait_tensor(collective(source, *args)).view(target.shape))


def itself(tensor: torch.Tensor) -> torch.Tensor:
    return tensor
