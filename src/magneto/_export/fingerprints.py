"""What an export takes for constant about an object, in a form that later changes do not reach."""

from __future__ import annotations

import contextlib
import enum
import functools
import hashlib
import logging
import types
from collections import deque
from typing import Any

import torch

_BY_IDENTITY = (type, types.ModuleType, types.FunctionType, enum.Enum, logging.Logger)
_BY_TEXT = (type(None), bool, int, float, complex, str, bytes, torch.dtype, torch.device)
_ALL_IN_FIELDS = (functools.partial, types.MethodType, types.SimpleNamespace)
_DEEPEST = 100  # below which an object is only like itself
_C_METHODS = (types.WrapperDescriptorType, types.MethodDescriptorType)


def fingerprint(value: Any, with_tensors: bool = True) -> str:
    """Without `with_tensors`, any tensor is like any other."""
    seen: dict[int, tuple[str, Any]] = {}  # each with its object, which keeps the id its own

    def digest(value: Any, depth: int) -> str:
        if isinstance(value, torch.Tensor):
            return f"tensor {id(value) if with_tensors else ''}"
        if isinstance(value, _BY_IDENTITY):
            return f"object {id(value)}"
        if type(value) in _BY_TEXT:
            return repr(value)
        if depth > _DEEPEST:
            return f"object {id(value)}"
        if id(value) not in seen:
            seen[id(value)] = "a cycle", value
            items = [digest(each, depth + 1) for each in _contents(value)]
            fields = [(name, digest(each, depth + 1)) for name, each in _fields(value).items()]
            is_unordered = isinstance(value, set | frozenset)
            text = repr((id(value.__class__), sorted(items) if is_unordered else items, fields))
            seen[id(value)] = hashlib.sha256(text.encode()).hexdigest(), value
        return seen[id(value)][0]

    return digest(value, 0)


def _contents(value: Any) -> list[Any]:
    """What a class that is written in C keeps of it, outside any attribute."""
    if isinstance(value, dict):
        return [*value.keys(), *value.values()]
    if isinstance(value, tuple | list | deque | set | frozenset):
        return list(value)
    if hasattr(type(value), "__array_interface__"):
        return [str(value.dtype), value.shape, value.tobytes()]
    if isinstance(value, types.BuiltinFunctionType):
        return [value.__qualname__, value.__self__]
    if isinstance(value, _ALL_IN_FIELDS):
        return []
    # Its text may have an address, and then only the very object is like it.
    base = next(cls for cls in type(value).__mro__ if _is_written_in_c(cls))
    return [] if base is object else [base.__repr__(value)]  # type: ignore[call-arg]


def _is_written_in_c(cls: type) -> bool:
    methods = (each for each in vars(cls).values() if type(each) in _C_METHODS)
    return any(method.__objclass__ is cls for method in methods)


def _fields(value: Any) -> dict[str, Any]:
    """Its attributes and slots, with fields such as the `args` of a partial."""
    found = {} if isinstance(value, types.MethodType) else dict(getattr(value, "__dict__", {}))
    for cls in type(value).__mro__:
        for name, field in vars(cls).items():
            if type(field) is types.MemberDescriptorType and not name.endswith("offset__"):
                with contextlib.suppress(AttributeError):  # an empty slot
                    found[name] = field.__get__(value)
    return found
