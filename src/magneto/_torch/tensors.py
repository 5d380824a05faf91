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

from magneto._torch import transforms

TensorBase = _C.TensorBase
FunctionBase = _C._FunctionBase
no_overrides = _C.DisableTorchFunction
_storage_address = _C._storage_address  # type: ignore[attr-defined]
data_of = _C._autograd._get_data_attr  # type: ignore[attr-defined]
NO_FUNCTION_OVERRIDE = _C._disabled_torch_function_impl
NO_DISPATCH_OVERRIDE = _C._disabled_torch_dispatch_impl
LegacyTensorType: Any = type(torch.FloatTensor)
make_subclass = torch.Tensor._make_subclass
OVERRIDE_TESTS = (_C._has_torch_function_unary, _C._has_torch_function_variadic)
OVERRIDE_TEST_OF_SEQUENCE = _C._has_torch_function
check_with = torch._check_with
parse_conversion = _C._nn._parse_to
can_share_data = torch._has_compatible_shallow_copy_type
assert_true = torch.ops.aten._assert_async.msg
assert_number = torch.ops.aten._assert_scalar.default
pack_padded = torch._pack_padded_sequence
pad_packed = torch._pad_packed_sequence
default_device_type = _C._get_default_device
DEFAULT_SETUP_CONTEXT = inspect.getattr_static(torch.autograd.Function, "setup_context")
_APPLY = inspect.getattr_static(torch.autograd.Function, "apply")
APPLY_FUNCTION = getattr(_APPLY, "__func__", _APPLY)  # newer releases have it in C

_MADE_WITHOUT_GRAD = _C._autograd.CreationMeta.NO_GRAD_MODE  # type: ignore[attr-defined]
_NAMESPACES = (_C._nn, _C._linalg, _C._fft, _C._special)  # type: ignore[attr-defined]
_NAMES_OF_EFFECTS = frozenset({"warn", "any"})
_PYTHON_MODULES = ("torch.nn.functional", "torch.functional")


def storage_id(tensor: torch.Tensor) -> int:
    """Of a tensor that a transform has wrapped, it is that of the tensor inside."""
    if transforms.is_wrapped(tensor):
        tensor = transforms.innermost(tensor)
    return _storage_address(tensor)  # type: ignore[no-any-return]


def is_ordinary(tensor: torch.Tensor) -> bool:
    """Dense and strided, so that a TensorSpec says all there is to say."""
    return tensor.layout is torch.strided and not (tensor.is_nested or tensor.is_quantized)


is_inference = TensorBase.is_inference


def as_inference_tensor(tensor: torch.Tensor) -> torch.Tensor:
    """Compiled code gives an ordinary tensor where only part of its graph is in inference mode."""
    if is_inference(tensor):
        return tensor
    with no_overrides(), torch.inference_mode():
        place = tensor.storage_offset(), tensor.size(), tensor.stride()
        return tensor.new_empty(0).set_(tensor.untyped_storage(), *place)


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
    storages = list(map(_storage_address, inputs))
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
        return bool(getattr(_C._VariableFunctions, function.__name__, None) == function)
    return any(owner is namespace for namespace in _NAMESPACES)


def has_python_effects(function: types.FunctionType, args: Any, kwargs: dict[str, Any]) -> bool:
    """Whether this call of such a function may warn, or branch on a tensor's values."""
    names = function.__code__.co_names
    if not _NAMES_OF_EFFECTS.isdisjoint(names):
        return True
    given = dict(zip(function.__code__.co_varnames, args, strict=False)) | kwargs
    if "_get_softmax_dim" in names:
        return given.get("dim") is None
    return "_Reduction" in names and any(
        given.get(name) is not None for name in ("size_average", "reduce")
    )


def is_python_function(function: types.FunctionType) -> bool:
    """One of torch's Python functions that go into a graph whole, such as `F.layer_norm`."""
    module = function.__module__
    if function is torch.manual_seed:  # which importing Dynamo replaces with a wrapper
        return function.__globals__.get("__name__") in ("torch.random", "torch._compile")
    return (
        type(module) is str
        and module in _PYTHON_MODULES
        # A wrapper made with functools.wraps has the same name, but its own globals.
        and function.__globals__.get("__name__") in (module, "torch._jit_internal")
        and vars(sys.modules[module]).get(function.__name__) is function
        and not function.__name__.startswith("_")
    )


def layout_of(tensor: torch.Tensor) -> tuple[Any, ...]:
    flags = tensor.is_conj(), tensor.is_neg(), tensor.is_inference()
    return tensor.shape, tensor.stride(), tensor.dtype, tensor.device, flags


def is_view(tensor: torch.Tensor) -> bool:
    return bool(tensor._is_view())


def is_idle_view(tensor: torch.Tensor) -> bool:
    """A view taken under `no_grad`, which requires grad only because its base does."""
    return is_view(tensor) and _C._autograd._get_creation_meta(tensor) == _MADE_WITHOUT_GRAD


def is_sole_owner(tensor: torch.Tensor) -> bool:
    """Whether no other tensor shares its storage."""
    return not transforms.is_wrapped(tensor) and _C._storage_Use_Count(storage_id(tensor)) == 1


def is_last_view(tensor: torch.Tensor) -> bool:
    """Whether it shares its storage only with a base that nothing else holds."""
    if not is_view(tensor) or _C._storage_Use_Count(storage_id(tensor)) != 2:
        return False
    with torch.inference_mode(False):
        lone = torch.empty(1, device="cpu").view(1)
    return _holders_of_base(tensor) == _holders_of_base(lone)


def _holders_of_base(view: torch.Tensor) -> tuple[int, int]:
    base: Any = view._base
    return sys.getrefcount(base), base._use_count()


def leaf_over(cls: Any, data: torch.Tensor) -> Any:
    """A new leaf that requires grad, and shares the storage of `data`."""
    with no_overrides():
        return make_subclass(cls, data, True)


def empty_leaf(cls: Any, shape: Any, strides: Any, dtype: Any, device: Any) -> Any:
    with no_overrides():
        return leaf_over(cls, torch.empty_strided(shape, strides, dtype=dtype, device=device))


def fill_new(
    method: Any, shape: Any, strides: Any, dtype: Any, device: Any, /, *args: Any, **kwargs: Any
) -> Any:
    return method(torch.empty_strided(shape, strides, dtype=dtype, device=device), *args, **kwargs)


def set_data(tensor: torch.Tensor, data: torch.Tensor) -> None:
    with no_overrides():
        tensor.data = data


class _WithData(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: torch.Tensor, data: torch.Tensor) -> Any:
        return data_of(data)

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> Any:
        return grads[0], None


def with_data(tensor: torch.Tensor, data: torch.Tensor) -> Any:
    """What `tensor` is after `tensor.data = data`: new values, with its place in autograd."""
    with torch.enable_grad():
        return _WithData.apply(tensor, data)  # type: ignore[no-untyped-call]


def call_with_lengths(name: str, data: torch.Tensor, lengths: torch.Tensor, *rest: Any) -> Any:
    """One of torch's operators for packed sequences, which read `lengths` straight from memory."""
    bool(lengths.any())  # a compiler's stand-in has no memory, and refuses this in an orderly way
    return getattr(torch, name)(data, lengths, *rest)


def script_source(function: Any) -> Any:
    """The Python function that a TorchScript function was compiled from, if that is known."""
    return getattr(function, "_torchdynamo_inline", None)


def script_signature(function: Any) -> tuple[dict[str, str], list[str]]:
    """The types of a TorchScript function's parameters, by name, and of its results."""
    schema = function.schema
    return {a.name: str(a.type) for a in schema.arguments}, [str(r.type) for r in schema.returns]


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


def has_plain_strides(tensor: torch.Tensor) -> bool:
    expected = 1
    for size, stride in zip(reversed(tensor.shape), reversed(tensor.stride()), strict=True):
        if stride != expected:
            return False
        expected *= size
    return expected > 0
