"""Names that mean the same object in a worker, which has torch and Magneto but no user code."""

from __future__ import annotations

import importlib
import io
import pickle
import sys
from collections.abc import Iterator
from typing import Any

import torch

from magneto._torch import higher_order

_SHARED_PACKAGES = frozenset({"torch", "magneto", "builtins", "_operator", "math"})
_SHARED_OPERATORS = ("aten.", "prims.", "quantized.")
_BY_REPR = (type(None), type(...), bool, int, float, complex, str, bytes, torch.device)
_TORCH_CONSTANTS = (torch.dtype, torch.layout, torch.memory_format)
_names: dict[int, tuple[Any, str]] = {}


class NotPortable(Exception):
    """A graph or a setting holds something that exists in this process alone."""


def describe(value: Any) -> str:
    """Text that is equal in any two processes exactly if the values are."""
    kind = type(value)
    if kind in _BY_REPR or kind in _TORCH_CONSTANTS:
        return repr(value)
    if kind is dict:
        return f"dict({describe(list(value.items()))})"
    if kind is set or kind is frozenset:
        return f"set({sorted(map(describe, value))})"
    if kind is list or isinstance(value, tuple):
        return f"{name_of(kind)}({', '.join(map(describe, value))})"
    return name_of(value)


def name_of(value: Any) -> str:
    if known := _names.get(id(value)):
        return known[1]
    for name in _candidates(value):
        module = name.partition(":")[0]
        if module.partition(".")[0] in _SHARED_PACKAGES and module in sys.modules:
            try:
                is_found = find(name) is value
            except AttributeError:
                continue
            if is_found:
                _names[id(value)] = value, name
                return name
    raise NotPortable(f"a {type(value).__name__} that a worker cannot import")


def _candidates(value: Any) -> Iterator[str]:
    if higher_order.is_operator(value):
        yield from (f"{module}:{name}" for module, name in higher_order.holders(value))
        return
    if type(value).__module__ == "torch._ops":
        if str(value).startswith(_SHARED_OPERATORS):
            yield f"torch:ops.{value}"
        return
    if not callable(value):
        return
    # A wrapper of the user's, patched into torch, has torch's names but its own globals.
    home = getattr(value, "__globals__", {}).get("__name__", "torch")
    if home.partition(".")[0] not in _SHARED_PACKAGES:
        return
    name, module = getattr(value, "__name__", ""), getattr(value, "__module__", None)
    yield f"{module}:{getattr(value, '__qualname__', name)}"
    yield f"{module}:{name}"
    yield f"torch:_C._VariableFunctions.{name}"
    yield f"torch:_C.TensorBase.{name}"
    yield f"torch:_C.{name}"


def find(name: str) -> Any:
    module, _, path = name.partition(":")
    value = importlib.import_module(module)
    for part in path.split("."):
        value = getattr(value, part)
    return value


class Pickler(pickle.Pickler):
    """Pickles torch's functions and operators too."""

    @classmethod
    def dumps(cls, value: Any) -> bytes:
        file = io.BytesIO()
        cls(file).dump(value)
        return file.getvalue()

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, _TORCH_CONSTANTS):
            return find, (repr(value).replace(".", ":"),)
        if callable(value) and value is not find and not isinstance(value, type):
            return find, (name_of(value),)
        return NotImplemented


dumps = Pickler.dumps
