"""Hooks on gradients inside a graph.

A hook is never traced: it runs as Python when autograd reaches it, so nothing that it reads needs a
guard. It rides on the storage of a token, which is a graph input. A compiler sees one opaque
operator in the backward, which takes the token.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import _C, Tensor
from torch.fx.experimental.proxy_tensor import get_proxy_mode
from torch.nn.modules._functions import BackwardHookFunction
from torch.utils.hooks import BackwardHook

from magneto._torch.autograd_nodes import Edge, edge_of, once
from magneto._torch.custom_backward import new_token

Gradients = Sequence[Tensor | None]
# As on an autograd node: it takes what the node gives and what it got, and may replace the first.
Hook = Callable[[Gradients, Gradients], Gradients | None]

WRAP_FOR_MODULE_HOOKS = BackwardHook._apply_on_tensors


class OwnHook:
    """A hook of Magneto's on a result. It needs no more of the gradient than comes from outside."""

    __torch_unserializable__ = True

    def __init__(self, run: Callable[[Any], Any], retains: bool = False) -> None:
        self._run, self.retains = run, retains

    def __call__(self, gradient: Any) -> Any:
        return self._run(gradient)


def entrust(token: Tensor, hook: Hook | None) -> None:
    with _C.DisableTorchFunction():
        token.untyped_storage().magneto_hook = hook  # type: ignore[attr-defined]


def _hook_of(token: Tensor) -> Hook | None:
    with _C.DisableTorchFunction():
        storage: Any = token.untyped_storage()
    if not hasattr(storage, "magneto_hook"):
        raise RuntimeError(
            "A hook on a gradient needs the graph's own inputs, and the backend ran it on copies. "
            "Pass the inputs on as they are, or use another backend."
        )
    return storage.magneto_hook  # type: ignore[no-any-return]


def stand_in(token: Tensor | None, memories: list[dict[Any, Any]]) -> Tensor:
    """A token with no hook, or one whose hook runs once for as long as there are `memories`."""
    made = new_token()
    entrust(made, None if token is None else once(partial(_run, token), memories))
    return made


def entrust_retention(token: Tensor, result: Tensor) -> None:
    """A compiled graph's result gets only what comes from outside. The hook knows the total."""
    entrust(token, None)
    if result.retains_grad:
        return
    held = weakref.ref(result)
    node = weakref.ref(result.grad_fn) if isinstance(result.grad_fn, _C._FunctionBase) else None

    def before(gradient: Any) -> None:
        if (tensor := held()) is not None and (node is None or tensor.grad_fn is node()):
            entrust(token, partial(_retain, held, tensor.grad, weakref.ref(token)))

    result.retain_grad()
    result.register_hook(OwnHook(before, retains=True))


def _retain(held: Any, earlier: Tensor | None, token: Any, gradients: Any, incoming: Any) -> None:
    entrust(token(), None)
    if (tensor := held()) is not None and (total := gradients[0]) is not None:
        tensor.grad = total.clone() if earlier is None else earlier + total


# The functions that graphs call


def hook_tensor(token: Tensor, tensor: Tensor) -> None:
    _note(token, tensor, True)
    tensor.register_hook(OwnHook(partial(run_on_tensor, token)))


def retain_gradient(token: Tensor, tensor: Tensor) -> None:
    if type(token) is Tensor:
        tensor.retain_grad()
    hook_tensor(token, tensor)


def hook_together(token: Tensor, *tensors: Tensor) -> Any:
    """Views of `tensors` from one node, as a module with backward hooks makes them."""
    views = BackwardHookFunction.apply(*tensors)  # type: ignore[no-untyped-call]
    tracked = [view for view in views if view.grad_fn is not None]
    for view in tracked:
        _note(token, view, False)
    tracked[0].grad_fn.register_hook(partial(_run, token))
    return views


def are_in(graph: torch.fx.Graph) -> bool:
    targets = hook_tensor, retain_gradient, hook_together
    return any(graph.find_nodes(op="call_function", target=target) for target in targets)


class Noted(NamedTuple):
    token: Tensor
    tensor: Tensor
    edge: Edge
    is_on_tensor: bool


_noted: ContextVar[list[Noted] | None] = ContextVar("noted_hooks", default=None)


@contextmanager
def noting() -> Iterator[list[Noted]]:
    noted: list[Noted] = []
    before = _noted.set(noted)
    try:
        yield noted
    finally:
        _noted.reset(before)


def _note(token: Tensor, tensor: Tensor, is_on_tensor: bool) -> None:
    if (noted := _noted.get()) is not None:
        noted.append(Noted(token, tensor, edge_of(tensor), is_on_tensor))


# The backward


def run_on_tensor(token: Tensor, gradient: Tensor | None) -> Tensor | None:
    found = _run(token, (gradient,), ())
    return gradient if found is None else found[0]


def _run(token: Tensor, gradients: Gradients, incoming: Gradients) -> Gradients | None:
    if type(token) is Tensor and get_proxy_mode() is None:
        hook = _hook_of(token)
        return None if hook is None else hook(gradients, incoming)
    if all(each is None for each in gradients):
        return None
    found = iter(torch.ops.magneto.run_hook(token, gradients, incoming))
    return tuple(each if each is None else next(found) for each in gradients)


def _opaque_hook(token: Tensor, gradients: Gradients, incoming: Gradients) -> list[Tensor]:
    # The compiled backward uses its buffers again, and a hook may keep what it sees or gives.
    copies = {id(each): each.clone() for each in (*gradients, *incoming) if each is not None}
    given, seen = (tuple(copies.get(id(each)) for each in part) for part in (gradients, incoming))
    # An operator runs below autograd, and a hook may use autograd itself.
    with (
        _C._SetExcludeDispatchKeyGuard(_C.DispatchKey.AutogradFunctionality, False),
        _C._SetExcludeDispatchKeyGuard(_C.DispatchKey.ADInplaceOrView, False),
        torch.no_grad(),
    ):
        found = _run(token, given, seen)
    pairs = zip(given, given if found is None else found, strict=True)
    return [_checked_copy(new, old) for old, new in pairs if old is not None]


def _checked_copy(new: Tensor | None, old: Tensor) -> Tensor:
    if new is None:
        return old.new_zeros(old.shape)
    if not isinstance(new, Tensor):
        raise TypeError(f"expected Variable, but hook returned '{type(new).__name__}'")
    if new.shape != old.shape:
        raise RuntimeError("a hook has changed the size of value")
    if (new.dtype, new.device.type) != (old.dtype, old.device.type):
        raise RuntimeError(f"a hook has changed the type of value ({old.type()} to {new.type()})")
    return old.new_empty(old.shape).copy_(new.detach())


def _fresh_results(token: Tensor, gradients: Gradients, incoming: Gradients) -> list[Tensor]:
    return [each.new_empty(each.shape) for each in gradients if each is not None]


_library = torch.library.Library("magneto", "FRAGMENT")
_library.define(
    "run_hook(Tensor token, Tensor?[] gradients, Tensor?[] incoming) -> Tensor[]",
    tags=(torch.Tag.cudagraph_unsafe, torch.Tag.needs_exact_strides),
)
_library.impl("run_hook", _opaque_hook, "CompositeExplicitAutograd")
torch.library.register_fake("magneto::run_hook", _fresh_results, lib=_library)
