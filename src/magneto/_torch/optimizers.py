"""What the recorder needs of `torch.optim`, and what a replay does for it."""

from __future__ import annotations

import ctypes
import operator
import os
from typing import Any

import torch
from torch.optim import LBFGS, optimizer

_FOLDER = os.path.dirname(optimizer.__file__) + os.sep
CAPTURE_CHECKS = ("_accelerator_graph_capture_health_check", "_cuda_graph_capture_health_check")
STEP_WRAPPER = optimizer.Optimizer.profile_hook_step(id)
STEP_UNLESS_OVERFLOWED = torch.amp.GradScaler._maybe_opt_step
UNTRACED_BY_DYNAMO = torch._disable_dynamo(id)
# What LBFGS does to the weights just before it calls the closure, and to the gradients just after.
AROUND_A_CLOSURE = LBFGS._add_grad, LBFGS._gather_flat_grad
_SEARCH_FILE = LBFGS._add_grad.__code__.co_filename
group_by_device_and_dtype = torch._C._group_tensors_by_device_and_dtype


def is_own_code(place: Any) -> bool:
    """For a scope, or a code object."""
    filename = getattr(place, "filename", None) or getattr(place, "co_filename", "")
    return str(filename).startswith(_FOLDER)


def is_part_of_a_search(scope: Any) -> bool:
    """LBFGS loops over a history that grows, so each of its iterations has another graph."""
    return scope is not None and bool(scope.filename == _SEARCH_FILE)


def _rounded(number: float, dtype: torch.dtype) -> float:
    return ctypes.c_float(number).value if dtype is torch.float32 else number


def added(value: float, amount: float, dtype: torch.dtype) -> float:
    """What a float32 or float64 tensor holds after `+=`."""
    return _rounded(value + _rounded(amount, dtype), dtype)


def multiplied(value: float, amount: float, dtype: torch.dtype) -> float:
    return _rounded(value * _rounded(amount, dtype), dtype)


UPDATES = {operator.add: added, operator.mul: multiplied}


def fill_all(value: float, *scalars: torch.Tensor) -> None:
    with torch._C.DisableTorchFunction():
        source = torch.scalar_tensor(value, dtype=scalars[0].dtype, device="cpu")
        torch._foreach_copy_(scalars, [source] * len(scalars))
