"""What a graph calls to register hooks on gradients.

A compiler sees each hook as one opaque operator in the backward, which takes the hook's token.
"""

from __future__ import annotations

from functools import partial
from typing import Any

import torch
from torch import _C, Tensor
from torch.fx.experimental.proxy_tensor import get_proxy_mode
from torch.nn.modules._functions import BackwardHookFunction

from magneto._torch.gradient_hooks import Gradients, OwnHook, note, run, run_on_tensor


def hook_tensor(token: Tensor, tensor: Tensor) -> None:
    note(token, tensor, True)
    tensor.register_hook(OwnHook(partial(run_on_tensor, token, runner=_run)))


def retain_gradient(token: Tensor, tensor: Tensor) -> None:
    if type(token) is Tensor:
        tensor.retain_grad()
    hook_tensor(token, tensor)


def hook_together(token: Tensor, *tensors: Tensor) -> Any:
    """Views of `tensors` from one node, as a module with backward hooks makes them."""
    views = BackwardHookFunction.apply(*tensors)  # type: ignore[no-untyped-call]
    tracked = [view for view in views if view.grad_fn is not None]
    for view in tracked:
        note(token, view, False)
    tracked[0].grad_fn.register_hook(partial(_run, token))
    return views


def _run(token: Tensor, gradients: Gradients, incoming: Gradients) -> Gradients | None:
    if type(token) is Tensor and get_proxy_mode() is None:
        return run(token, gradients, incoming)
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
        found = run(token, given, seen)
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
