"""Tensor metadata, and which of torch's callables are tensor operations."""

from __future__ import annotations

import functools
import inspect
import sys
import types
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import _C

TensorBase = _C.TensorBase
no_overrides = _C.DisableTorchFunction
storage_id = _C._storage_address  # type: ignore[attr-defined]
data_of = _C._autograd._get_data_attr  # type: ignore[attr-defined]
NO_FUNCTION_OVERRIDE = _C._disabled_torch_function_impl
NO_DISPATCH_OVERRIDE = _C._disabled_torch_dispatch_impl
LegacyTensorType: Any = type(torch.FloatTensor)
make_subclass = torch.Tensor._make_subclass
OVERRIDE_TESTS = (_C._has_torch_function_unary, _C._has_torch_function_variadic)
OVERRIDE_TEST_OF_SEQUENCE = _C._has_torch_function
check_with = torch._check_with
default_device_type = _C._get_default_device
DEFAULT_SETUP_CONTEXT = inspect.getattr_static(torch.autograd.Function, "setup_context")

_NAMESPACES = (_C._nn, _C._linalg, _C._fft, _C._special)  # type: ignore[attr-defined]
_PYTHON_MODULES = ("torch.nn.functional", "torch.functional")


def is_ordinary(tensor: torch.Tensor) -> bool:
    """Dense and strided, so that a TensorSpec says all there is to say."""
    return tensor.layout is torch.strided and not (tensor.is_nested or tensor.is_quantized)


@dataclass(frozen=True, slots=True)
class TensorSpec:
    """All that a trace may assume about a tensor. A size of None may vary, and strides with it."""

    cls: Callable[[], type | None]
    dtype: torch.dtype
    device: torch.device
    requires_grad: bool
    shape: tuple[int | None, ...]
    strides: tuple[int, ...] | None
    conjugated: bool
    negated: bool

    @staticmethod
    def of(tensor: torch.Tensor, varying: frozenset[int] = frozenset()) -> TensorSpec:
        return TensorSpec(
            weakref.ref(type(tensor)),
            tensor.dtype,
            tensor.device,
            tensor.requires_grad,
            tuple(None if dim in varying else size for dim, size in enumerate(tensor.shape)),
            None if varying else tensor.stride(),
            tensor.is_conj(),
            tensor.is_neg(),
        )

    def matches(self, tensor: Any) -> bool:
        """The tensor's type has been checked."""
        if (
            tensor.dtype is not self.dtype
            or tensor.layout is not torch.strided
            or tensor.requires_grad is not self.requires_grad
            or tensor.is_nested
            or tensor.device != self.device
            or tensor.is_neg() is not self.negated
            or (self.dtype.is_complex and tensor.is_conj() is not self.conjugated)
        ):
            return False
        if self.strides is not None:
            return bool(tensor.shape == self.shape and tensor.stride() == self.strides)
        return tensor.ndim == len(self.shape) and all(
            want in (None, size) for want, size in zip(self.shape, tensor.shape, strict=True)
        )


def sharing_pattern(written: tuple[int, ...], *inputs: torch.Tensor) -> list[tuple[int, int, int]]:
    """Which inputs share storage with a written one, and at what offset."""
    storages = list(map(storage_id, inputs))
    if len(set(storages)) == len(storages):
        return []
    targets = {storages[index] for index in written}
    return [
        (index, storages.index(storage), int(inputs[index].storage_offset()))
        for index, storage in enumerate(storages)
        if storage in targets and storages.count(storage) > 1
    ]


def is_builtin_function(function: Any) -> bool:
    """One of the C functions behind `torch.add`, `torch.linalg.norm` and their like."""
    owner = function.__self__
    if owner is None or owner is _C._VariableFunctions:
        return getattr(_C._VariableFunctions, function.__name__, None) == function
    return any(owner is namespace for namespace in _NAMESPACES)


def is_python_function(function: types.FunctionType) -> bool:
    """One of torch's Python functions that go into a graph whole, such as `F.layer_norm`."""
    module = function.__module__
    return (
        type(module) is str
        and module in _PYTHON_MODULES
        # A wrapper made with functools.wraps has the same name, but its own globals.
        and function.__globals__.get("__name__") in (module, "torch._jit_internal")
        and vars(sys.modules[module]).get(function.__name__) is function
        and not function.__name__.startswith("_")
    )


def history_name(tensor: torch.Tensor) -> str | None:
    return None if tensor.grad_fn is None else type(tensor.grad_fn).__name__


class _Caught(BaseException):
    pass


class _Catcher(torch.overrides.TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        raise _Caught(func)


@functools.cache
def as_overrides_see_it(method: Any) -> Any:
    """`x + y` reaches `__torch_function__` as `Tensor.add`, and so on for other operators."""
    with _C._EnableTorchFunction(), _Catcher():  # type: ignore[attr-defined]
        try:
            method(_OPERAND, _OPERAND)
        except _Caught as caught:
            return caught.args[0]
    return method


with no_overrides():
    _OPERAND = torch.empty(0, device="cpu")


def with_history_named(tensor: torch.Tensor, name: str | None) -> torch.Tensor:
    """A tensor that prints as one whose `grad_fn` has this name, or as a leaf if there is none."""
    leaf = tensor.detach().requires_grad_()
    if name is None:
        return leaf

    class Renamed(torch.autograd.Function):
        @staticmethod
        def forward(ctx: Any, source: torch.Tensor) -> torch.Tensor:
            return source.view_as(source)

    Renamed._backward_cls.__name__ = name
    with torch.enable_grad():
        return Renamed.apply(leaf)  # type: ignore[no-any-return,no-untyped-call]
