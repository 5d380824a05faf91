"""Ranges in `torch.profiler`."""

from __future__ import annotations

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch.autograd import profiler

# Reading this costs a call less than asking torch does.
state: dict[str, Any] = vars(profiler)
IS_ON = "_is_profiler_enabled"


def named_range(name: str) -> AbstractContextManager[Any]:
    """Unlike `record_function`, it is no operator, so modes and tracers do not see it."""
    if not state[IS_ON]:
        return nullcontext()
    return torch._C._profiler._RecordFunctionFast(name.encode(errors="replace").decode())  # type: ignore[return-value]
