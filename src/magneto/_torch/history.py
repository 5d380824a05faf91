"""Looks into the autograd graph behind real tensors."""

from __future__ import annotations

import functools
from collections.abc import Collection, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction
from torch.utils.hooks import RemovableHandle

from magneto._torch.tensors import no_overrides

_SAVED = "_raw_saved_"
# AOTAutograd traces through the Python of these, as it does in any compiled backward.
_TRACEABLE = ("torch._higher_order_ops.", "torch._library.", "magneto._torch.tensors.")
_REMEMBERED = 64
_found_unhooked: set[tuple[int, ...]] = set()


def nodes_behind(
    roots: Iterable[Any], limits: Collection[Any] = (), only_whole: bool = False
) -> Iterator[Any]:
    """Each node once, in an order that is the same for like graphs. It stops at `limits`."""
    pending = [root for root in roots if root is not None]
    seen = set(pending)
    while pending:
        yield (node := pending.pop())
        if node not in limits and (not only_whole or _has_its_tensors(node)):
            for earlier, _ in node.next_functions:
                if earlier is not None and earlier not in seen:
                    seen.add(earlier)
                    pending.append(earlier)


def leaf_of(node: Any) -> Tensor | None:
    return node.variable if type(node) is torch._C._functions.AccumulateGrad else None  # type: ignore[attr-defined]


def untraceable_function(node: Any) -> Any:
    """The `autograd.Function` that the node runs, if a compiler cannot be left to trace it."""
    function = node._forward_cls if isinstance(node, BackwardCFunction) else None  # type: ignore[attr-defined]
    if function is None or f"{function.forward.__module__}.".startswith(_TRACEABLE):
        return None
    return function


def is_spent(tensor: Tensor, limits: Collection[Any]) -> bool:
    """Whether a backward pass from it would raise, as what it needs is freed or overwritten."""
    return not all(
        node in limits or _has_its_tensors(node) for node in nodes_behind([tensor.grad_fn], limits)
    )


def only_some_are_spent(tensors: Collection[Tensor]) -> bool:
    behind = nodes_behind([tensor.grad_fn for tensor in tensors])
    return not all(map(_has_its_tensors, behind)) and not all(is_spent(t, ()) for t in tensors)


def _has_its_tensors(node: Any) -> bool:
    kind: Any = type(node)
    try:
        for name in _saved_names(kind):
            saved = getattr(node, _SAVED + name)
            # To unpack a checkpointed tensor would compute it again.
            parts = saved if type(saved) is tuple else (saved,)
            if all(part is None or part.unpack_hook is None for part in parts):
                is_python = isinstance(node, BackwardCFunction)
                getattr(node, "saved_tensors" if is_python else f"_saved_{name}")
    except RuntimeError:
        return False
    return True


@functools.lru_cache(maxsize=1024)
def _saved_names(kind: type) -> list[str]:
    return [name.removeprefix(_SAVED) for name in dir(kind) if name.startswith(_SAVED)]


def with_spent_history(tensor: Tensor, name: str, *sources: Tensor) -> Tensor:
    """What stands for a result after the backward pass that used up its `grad_fn` of this name.

    To ask it for the gradient of one of `sources` raises too, and does not find that unused.
    """
    was_enabled = torch.is_grad_enabled()
    torch._C._set_grad_enabled(True)
    try:
        with no_overrides():
            return _spent_function(name)((tensor,), _ANCHOR, *sources)  # type: ignore[no-any-return]
    finally:
        torch._C._set_grad_enabled(was_enabled)


@functools.cache
def _spent_function(name: str) -> Any:
    class Spent(torch.autograd.Function):
        @staticmethod
        def forward(ctx: Any, hidden: tuple[Tensor], *sources: Tensor) -> Tensor:
            return hidden[0].detach()  # as an argument it would come back as a view

        @staticmethod
        def backward(ctx: Any, *gradients: Any) -> Any:
            # Programs may look for the words of torch's own error.
            with torch.enable_grad():
                result = _ANCHOR.exp()
            for _ in range(2):
                torch.autograd.grad(result, _ANCHOR)

    Spent._backward_cls.__name__ = name
    return super(torch.autograd.Function, Spent).apply  # type: ignore[misc]


with no_overrides(), torch.inference_mode(False):
    _ANCHOR = torch.zeros((), dtype=torch.float32, device="cpu", requires_grad=True)


def are_unhooked_leaves(*leaves: Tensor) -> bool:
    """Whether nothing watches or casts their gradients. A new hook raises the count of handles."""
    if not all(map(_is_leaf, leaves)):
        return False
    if [*map(_grad_dtype, leaves)] != [*map(_dtype, leaves)]:
        return False
    if (RemovableHandle.next_id, *map(id, leaves)) in _found_unhooked:
        return True
    count = RemovableHandle.next_id
    with no_overrides():
        if any(map(_is_hooked, leaves)):
            return False
    if RemovableHandle.next_id == count:
        if len(_found_unhooked) >= _REMEMBERED:
            _found_unhooked.clear()
        _found_unhooked.add((count, *map(id, leaves)))
    return True


_is_leaf, _dtype, _grad_dtype = (
    vars(torch._C.TensorBase)[name].__get__ for name in ("is_leaf", "dtype", "grad_dtype")
)


def _is_hooked(leaf: Tensor) -> bool:
    if leaf._backward_hooks or leaf._post_accumulate_grad_hooks:
        return True
    if not leaf.requires_grad:
        return False
    with torch.inference_mode(False), torch.enable_grad():
        node: Any = leaf.view_as(leaf).grad_fn.next_functions[0][0]  # type: ignore[union-attr]
    return _has_other_hooks(node.register_hook) or _has_other_hooks(node.register_prehook)


def _has_other_hooks(register: Any) -> bool:
    """A node shows its hooks only through the handle of another."""
    with register(id) as handle:
        if RemovableHandle.next_id == handle.id + 1:
            RemovableHandle.next_id = handle.id
        return len(handle.hooks_dict_ref()) > 1
