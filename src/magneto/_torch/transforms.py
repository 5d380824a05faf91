"""The steps of `torch.func`'s transforms, as functions that a graph can call.

A transform opens a level, wraps tensors for it, calls its function, unwraps the results and closes
the level. A graph never runs under a level of its caller's, so it holds levels as plain numbers.
"""

from __future__ import annotations

import importlib
from collections.abc import Iterator
from contextlib import contextmanager
from types import FunctionType
from typing import Any

from torch import _C, Tensor
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.autograd import forward_ad
from torch.fx.node import has_side_effect
from torch.utils._device import DeviceContext

_functorch: Any = _C._functorch
_apis, _vmap, _eager = (
    importlib.import_module(f"torch._functorch.{name}")
    for name in ("apis", "vmap", "eager_transforms")
)

MODULES = frozenset(module.__name__ for module in (_apis, _vmap, _eager))
TRACED_PACKAGES = tuple(f"{name}." for name in (*MODULES, "torch._functorch.functional_call"))
DefaultDeviceMode = DeviceContext
are_active = _C._are_functorch_transforms_active
top_level = _functorch.peek_interpreter_stack
suspended = _C._DisableFuncTorch
is_wrapped = _functorch.is_functorch_wrapped_tensor
load_decompositions = _vmap.lazy_load_decompositions
name_for_errors = _vmap._get_name
is_batched_on_top = _functorch.is_batchedtensor
set_forward_grad = _C._set_fwd_grad_enabled
is_forward_grad_enabled = _C._is_fwd_grad_enabled
_CLOSERS = {
    "Vmap": _functorch._vmap_decrement_nesting,
    "Grad": _functorch._grad_decrement_nesting,
    "Jvp": _functorch._jvp_decrement_nesting,
    "Functionalize": _functorch._func_decrement_nesting,
}
# What a transform switches and puts back only so that misuse raises.
SAFEGUARDS = (
    _functorch.get_inplace_requires_grad_allowed,
    _functorch.set_inplace_requires_grad_allowed,
    _C._autograd._saved_tensors_hooks_get_disabled_error_message,  # type: ignore[attr-defined]
    _C._autograd._saved_tensors_hooks_disable,  # type: ignore[attr-defined]
    _C._autograd._saved_tensors_hooks_enable,  # type: ignore[attr-defined]
)


def layers(tensor: Tensor) -> Iterator[Tensor]:
    """The tensor, then what it wraps, down to the one that has a storage."""
    yield tensor
    while is_wrapped(tensor):
        yield (tensor := _functorch.get_unwrapped(tensor))


def innermost(tensor: Tensor) -> Tensor:
    return list(layers(tensor))[-1]


def is_inside(tensor: Tensor, wrappers: list[Tensor]) -> bool:
    return any(is_wrapped(each) and innermost(each) is tensor for each in wrappers)


def is_batched(tensor: Tensor) -> bool:
    return any(map(is_batched_on_top, layers(tensor)))


def plain_alias(tensor: Tensor) -> Tensor:
    """A detached tensor that belongs to no level."""
    with suspended():
        return Tensor.detach(innermost(tensor) if is_wrapped(tensor) else tensor)


def transformed_function(function: Any) -> Any:
    """What a transform made `function` from, or None."""
    if type(function) is FunctionType and function.__globals__.get("__name__") in MODULES:
        return vars(function).get("__wrapped__")
    return None


def depth() -> int:
    return int(_functorch.get_dynamic_layer_stack_depth())


def unwind(to_depth: int, to_dual_level: int) -> None:
    """Closes what a graph had open when it raised."""
    while forward_ad._current_level > to_dual_level:
        forward_ad.exit_dual_level()  # type: ignore[no-untyped-call]
    while depth() > to_depth:  # torch 2.11's own function for this closes each level twice
        _CLOSERS[top_level().key().name]()


@contextmanager
def unwinding() -> Iterator[None]:
    before = depth(), forward_ad._current_level
    try:
        yield
    finally:
        unwind(*before)


@has_side_effect
def enter_vmap(batch_size: int, randomness: str) -> int:
    load_decompositions()
    return int(_functorch._vmap_increment_nesting(batch_size, randomness))


@has_side_effect
def exit_vmap() -> int:
    return int(_functorch._vmap_decrement_nesting())


@has_side_effect
def enter_grad() -> int:
    return int(_functorch._grad_increment_nesting())


@has_side_effect
def exit_grad() -> int:
    return int(_functorch._grad_decrement_nesting())


@has_side_effect
def enter_jvp() -> int:
    return int(_functorch._jvp_increment_nesting())


@has_side_effect
def exit_jvp() -> int:
    return int(_functorch._jvp_decrement_nesting())


@has_side_effect
def enter_dual_level() -> int:
    return int(forward_ad.enter_dual_level())  # type: ignore[no-untyped-call]


@has_side_effect
def exit_dual_level() -> None:
    forward_ad.exit_dual_level()  # type: ignore[no-untyped-call]


def add_batch_dim(tensor: Tensor, dim: int, level: int) -> Any:
    return _functorch._add_batch_dim(tensor, dim if dim >= 0 else dim + tensor.ndim, level)


def remove_batch_dim(tensor: Tensor, level: int, batch_size: int, dim: int) -> Any:
    return _functorch._remove_batch_dim(tensor, level, batch_size, dim)


def wrap_for_grad(tensor: Tensor, level: int) -> Any:
    return _functorch._wrap_for_grad(tensor, level)


def unwrap_for_grad(tensor: Tensor, level: int) -> Any:
    return _functorch._unwrap_for_grad(tensor, level)


@has_side_effect
def make_differentiable(tensor: Tensor) -> Tensor:
    with _eager.enable_inplace_requires_grad(True):
        return tensor.requires_grad_()


def make_dual(primal: Tensor, tangent: Tensor, may_copy: bool = False) -> Any:
    inner = innermost(primal)
    if may_copy and isinstance(inner, FunctionalTensor) and inner._is_view():
        primal = primal.clone()  # under AOTAutograd, a view of a dual view fails an assertion
    return forward_ad.make_dual(primal, tangent)  # type: ignore[no-untyped-call]


def unpack_dual(dual: Tensor) -> Any:
    return forward_ad.unpack_dual(dual)  # type: ignore[no-untyped-call]


def differentiate(*args: Any, **kwargs: Any) -> Any:
    """Takes the outputs, the inputs and then options. Gives a gradient for each input."""
    return _eager._autograd_grad(*args, **kwargs)


def load_for_differentiating() -> None:
    importlib.import_module("torch._dynamo")


def load_for_duals() -> None:
    """The first dual tensor makes torch import and script its formulas."""
    if __debug__:
        importlib.import_module("torch._functorch.predispatch")
        with suspended():
            getattr(forward_ad, "_maybe_load_decompositions", bool)()


# For each function above, the one in torch that it stands for.
OPENING = {
    enter_vmap: _vmap._vmap_increment_nesting,
    enter_grad: _eager._grad_increment_nesting,
    enter_jvp: _eager._jvp_increment_nesting,
    enter_dual_level: forward_ad.enter_dual_level,
}
CLOSING = {
    exit_vmap: _vmap._vmap_decrement_nesting,
    exit_grad: _eager._grad_decrement_nesting,
    exit_jvp: _eager._jvp_decrement_nesting,
    exit_dual_level: forward_ad.exit_dual_level,
}
WRAPPING = {add_batch_dim: _vmap._add_batch_dim, wrap_for_grad: _eager._wrap_for_grad}
UNWRAPPING = {remove_batch_dim: _vmap._remove_batch_dim, unwrap_for_grad: _eager._unwrap_for_grad}
COMPUTING = {
    make_differentiable: _eager._set_tensor_requires_grad,
    make_dual: forward_ad.make_dual,
    unpack_dual: forward_ad.unpack_dual,
    differentiate: _eager._autograd_grad,
}
