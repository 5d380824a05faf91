"""What `DistributedDataParallel` does around its module, and the sizes of its buckets."""

from __future__ import annotations

from contextlib import ExitStack
from typing import Any, NamedTuple

import torch
from torch.nn.parallel import DistributedDataParallel

FORWARD = DistributedDataParallel.forward
RUN_MODULE = DistributedDataParallel._run_ddp_forward
# These drive the reducer, or streams.
NATIVE_METHODS = [
    getattr(DistributedDataParallel, name)
    for name in ("_pre_forward", "_post_forward", "_root_copy_hook", "_module_wait_for_copy_hook")
]


class Buckets(NamedTuple):
    caps: tuple[int, ...]  # in bytes, in the order in which a backward fills them; the last repeats
    is_static: bool  # each backward must reach the parameters that the first one did


def active_buckets() -> Buckets | None:
    """Those of the wrapper whose module is running."""
    wrapper: Any = DistributedDataParallel._active_ddp_module
    if wrapper is None:
        return None
    caps = wrapper.bucket_bytes_cap_list or [wrapper.bucket_bytes_cap]
    if wrapper.bucket_bytes_cap_default and not wrapper.bucket_bytes_cap_list:
        caps = [torch.distributed._DEFAULT_FIRST_BUCKET_BYTES, *caps]
    return Buckets(tuple(caps), wrapper.static_graph)


def begin_forward(wrapper: Any, args: Any, kwargs: Any) -> tuple[Any, Any, Any]:
    """Gives what `end_forward` needs, and the module's arguments."""
    with ExitStack() as label:
        label.enter_context(torch.profiler.record_function("DistributedDataParallel.forward"))
        args, kwargs = wrapper._pre_forward(*args, **kwargs)
        opened = label.pop_all(), DistributedDataParallel._active_ddp_module
    DistributedDataParallel._active_ddp_module = wrapper
    return opened, args, kwargs


def run_module(wrapper: Any, args: Any, kwargs: Any) -> Any:
    if wrapper._delay_all_reduce_all_params:
        return wrapper.module.forward(*args, **kwargs)
    return wrapper._run_ddp_forward(*args, **kwargs)


def end_forward(wrapper: Any, opened: Any, output: Any) -> Any:
    label, DistributedDataParallel._active_ddp_module = opened
    with label:
        return wrapper._post_forward(output)


def abandon_forward(opened: Any) -> None:
    label, DistributedDataParallel._active_ddp_module = opened
    label.close()
