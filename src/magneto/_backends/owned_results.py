"""Moves results out of a CUDA graph's memory, which its next replay overwrites.

With nothing of theirs left alive between calls, Inductor's CUDA graphs replay in any order, and
never need to be told that a step has begun.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from magneto._torch.autograd_nodes import compiled_edge_behind
from magneto._torch.storages import copy_all, on_storage, storage_groups, storage_id, view_base


def with_owned_results(compiled: Callable[..., Sequence[Any]]) -> Callable[..., Sequence[Any]]:
    plan: _CopyPlan | None = None

    def run(*args: Any) -> Sequence[Any]:
        nonlocal plan
        outputs = compiled(*args)
        if plan is None:
            plan = _CopyPlan(args, outputs)
        return plan.copy(outputs)

    return run


class _CopyPlan:
    """Which results share memory is fixed when the graph is compiled, so one call shows it."""

    def __init__(self, args: Sequence[Any], outputs: Sequence[Any]) -> None:
        users_storages = set(map(storage_id, args))
        self._batches: dict[Any, list[int]] = {}
        self._groups: list[list[int]] = []
        self._differentiable: list[int] = []
        for group in storage_groups(outputs):
            first = outputs[group[0]]
            if storage_id(first) in users_storages:
                continue
            self._differentiable += [index for index in group if outputs[index].requires_grad]
            if len(group) == 1 and not first.requires_grad and _is_dense(first):
                self._batches.setdefault((first.device, first.dtype), []).append(group[0])
            else:
                self._groups.append(group)

    def copy(self, outputs: Sequence[Any]) -> list[Any]:
        results = list(outputs)
        for batch in self._batches.values():
            for index, copy in zip(batch, copy_all([outputs[i] for i in batch]), strict=True):
                results[index] = copy
        for group in self._groups:
            for index, copy in zip(group, _copy_aliases([outputs[i] for i in group]), strict=True):
                results[index] = copy
        for index in self._differentiable:
            if (node := compiled_edge_behind(outputs[index])[0]) is not None:
                node.register_hook(_copy_gradients)
                break
        return results


def _is_dense(tensor: Tensor) -> bool:
    return torch.empty_like(tensor, device="meta").stride() == tensor.stride()


def _copy_aliases(tensors: list[Tensor]) -> list[Tensor]:
    """Copies tensors of one storage, keeping their strides, their overlap and their history."""
    storage = tensors[0].untyped_storage().clone()
    copies: dict[int, Tensor] = {}
    held = []  # An id is only unique while its object lives.
    for tensor in tensors:
        if id(tensor) in copies:
            continue
        if not tensor.requires_grad:
            copies[id(tensor)] = on_storage(storage, tensor)
            continue
        base = view_base(tensor)
        held.append(base)
        with torch.enable_grad():
            if id(base) not in copies:
                copies[id(base)] = _relocate(base, storage)
            if tensor is not base:
                copies[id(tensor)] = _same_view(tensor, copies[id(base)], storage)
    return [copies[id(tensor)] for tensor in tensors]


def _same_view(view: Tensor, base: Tensor, storage: torch.UntypedStorage) -> Tensor:
    if view.dtype != base.dtype:
        return _relocate(view, storage)
    return base.as_strided(view.size(), view.stride(), view.storage_offset())


class _Relocate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor, storage: torch.UntypedStorage) -> Tensor:
        return on_storage(storage, tensor)

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> tuple[Any, None]:
        return gradients[0], None


_relocate: Callable[[Tensor, torch.UntypedStorage], Tensor] = _Relocate.apply


def _copy_gradients(gradients: Sequence[Any], _: Sequence[Any]) -> tuple[Any, ...] | None:
    if torch.is_grad_enabled():
        return tuple(gradient if gradient is None else gradient.clone() for gradient in gradients)
    results = list(gradients)
    batches: dict[torch.dtype, list[int]] = {}
    for index, gradient in enumerate(gradients):
        if gradient is not None:
            batches.setdefault(gradient.dtype, []).append(index)
    for batch in batches.values():
        for index, copy in zip(batch, copy_all([gradients[i] for i in batch]), strict=True):
            results[index] = copy
    return tuple(results)
