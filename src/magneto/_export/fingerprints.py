"""What an export takes for constant about an object, in a form that later changes do not reach."""

from __future__ import annotations

import enum
import types
from collections import deque
from collections.abc import Hashable
from typing import Any

import torch

_BY_IDENTITY = (type, types.ModuleType, types.FunctionType, types.BuiltinFunctionType, enum.Enum)
_BY_TEXT = (type(None), bool, int, float, complex, str, bytes, torch.dtype, torch.device)
_DEPTH = 12


def fingerprint(value: Any, with_tensors: bool = True, within: tuple[int, ...] = ()) -> Hashable:
    """Without `with_tensors`, any tensor is like any other."""
    if isinstance(value, torch.Tensor):
        return id(value) if with_tensors else "a tensor"
    if isinstance(value, _BY_IDENTITY):
        return id(value)
    if isinstance(value, _BY_TEXT):
        return repr(value)
    if hasattr(type(value), "__array_interface__"):
        return str(value.dtype), value.shape, value.tobytes()
    if id(value) in within or len(within) > _DEPTH:
        return None
    if isinstance(value, set | frozenset):
        return frozenset(fingerprint(each, with_tensors, (*within, id(value))) for each in value)
    parts = list(
        value.items() if isinstance(value, dict) else getattr(value, "__dict__", {}).items()
    )
    if isinstance(value, tuple | list | deque):
        parts = list(value)
    elif not isinstance(value, dict) and not hasattr(value, "__dict__"):
        return repr(value)
    return value.__class__, *(
        fingerprint(each, with_tensors, (*within, id(value))) for each in parts
    )
