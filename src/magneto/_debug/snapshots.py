"""A graph's inputs as they were before a run, and copies of them to run it on again."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from magneto._torch import gradient_hooks, tensors
from magneto._torch.kernels.memory import with_flags
from magneto._torch.storages import on_storage, span, storage_groups

WIDER = dict.fromkeys((torch.float16, torch.bfloat16, torch.float32), torch.float64)
WIDER |= dict.fromkeys((torch.complex32, torch.complex64), torch.complex128)
_ALIGNMENT = 256  # bytes; kernels may be built for inputs that lie as the real ones do


def has_memory(value: Any) -> bool:
    return isinstance(value, Tensor) and tensors.is_ordinary(value) and not value.is_meta


def bytes_under(tensor: Tensor) -> tuple[int, int]:
    """Where in its storage it starts and ends."""
    first = int(tensor.storage_offset())
    return first * tensor.itemsize, (first + span(tensor.shape, tensor.stride())) * tensor.itemsize


def _over(storage: Any, dtype: torch.dtype, offset: int, *layout: Sequence[int]) -> Tensor:
    return torch.empty(0, dtype=dtype, device=storage.device).set_(storage, offset, *layout)


class _Stretch(NamedTuple):
    """The part of a storage that some inputs lie in."""

    start: int
    live: Tensor
    saved: Tensor

    @staticmethod
    def under(group: list[Tensor], is_whole: bool) -> _Stretch:
        storage = group[0].untyped_storage()
        start, end = 0, storage.nbytes()
        if not is_whole:
            starts, ends = zip(*map(bytes_under, group), strict=True)
            end = min(end, max(ends))
            start = min(*starts, end) // _ALIGNMENT * _ALIGNMENT
        live = _over(storage, torch.uint8, start, [end - start], [1])
        return _Stretch(start, live, live.clone())


class Copies(NamedTuple):
    inputs: list[Any]
    leaves: dict[int, Tensor]  # by position, what the gradient of an input is taken of


class Snapshot:
    """Copies have the inputs' layouts and aliases, and none of their history, hooks or `.grad`.

    `whole` is for a graph that may look past an input's own elements.
    """

    def __init__(
        self, inputs: Sequence[Any], written: Collection[int], whole: bool = False
    ) -> None:
        self._written = written
        self._stretches: dict[int, _Stretch] = {}
        self._hooked: set[int] = set()
        firsts: dict[int, int] = {}
        self._firsts = [firsts.setdefault(id(each), at) for at, each in enumerate(inputs)]
        self._needs_grad = [isinstance(each, Tensor) and each.requires_grad for each in inputs]
        self._has_history = [isinstance(each, Tensor) and not each.is_leaf for each in inputs]
        self._values = [self._alias(each) for each in inputs]
        with torch.inference_mode(False):
            for group in storage_groups([each if has_memory(each) else None for each in inputs]):
                stretch = _Stretch.under([inputs[index] for index in group], whole)
                self._stretches |= dict.fromkeys(group, stretch)
                if hasattr(inputs[group[0]].untyped_storage(), "magneto_hook"):
                    self._hooked.update(group)

    @staticmethod
    def _alias(value: Any) -> Any:
        if not isinstance(value, Tensor):
            return value
        with torch.inference_mode(value.is_inference()):
            if has_memory(value):
                return on_storage(value.untyped_storage(), value)
            return value.detach().clone()

    def restore(self) -> None:
        with torch.inference_mode(False):
            for _, live, saved in self._stretches.values():
                if not torch.equal(live, saved):  # the memory of others may be read-only
                    live.copy_(saved)

    def values(self, *, wide: bool = False, lend: bool = False) -> list[Any]:
        """In float64 if `wide`. With `lend`, what the graph only reads stays where it is."""
        storages: dict[tuple[int, Any], Any] = {}
        made: list[Any] = []
        for index, value in enumerate(self._values):
            if not isinstance(value, Tensor):
                made.append(value)
            elif self._firsts[index] != index:
                made.append(made[self._firsts[index]])
            elif index in self._hooked:
                made.append(gradient_hooks.stand_in(None, []))
            elif lend and index not in self._written and index in self._stretches:
                made.append(self._alias(value))
            else:
                with torch.inference_mode(value.is_inference()):
                    made.append(self._copy(index, wide and value.dtype in WIDER, storages))
        return made

    def _copy(self, index: int, wide: bool, storages: dict[tuple[int, Any], Any]) -> Tensor:
        like: Tensor = self._values[index]
        dtype = WIDER[like.dtype] if wide else like.dtype
        if (stretch := self._stretches.get(index)) is None:
            return like.to(dtype) if wide else like.clone()
        if (key := (id(stretch), wide and like.dtype)) not in storages:
            saved, count = stretch.saved, len(stretch.saved) // like.itemsize
            if wide:
                saved = _over(saved.untyped_storage(), like.dtype, 0, [count], [1])
            storages[key] = (saved.to(dtype) if wide else saved.clone()).untyped_storage()
        offset = int(like.storage_offset()) - stretch.start // like.itemsize
        copy = _over(storages[key], dtype, offset, like.shape, like.stride())
        return with_flags(copy, like.is_conj(), like.is_neg())

    def tracked(self, values: list[Any]) -> Copies:
        """Makes those of `values()` need gradients that stand for inputs which do."""
        inputs, leaves = list(values), {}
        with torch.inference_mode(False), torch.enable_grad():
            for index, value in enumerate(values):
                if self._firsts[index] != index:
                    inputs[index] = inputs[self._firsts[index]]
                elif self._needs_grad[index] and value.is_inference():
                    with torch.inference_mode():
                        value.requires_grad_()
                elif self._needs_grad[index]:
                    leaves[index] = value.requires_grad_()
                    if self._has_history[index]:
                        inputs[index] = _WithHistory.apply(value)  # type: ignore[no-untyped-call]
        return Copies(inputs, leaves)


class _WithHistory(torch.autograd.Function):
    """The same memory, in a tensor that is neither a leaf nor a view, and so may be written."""

    @staticmethod
    def forward(ctx: Any, leaf: Tensor) -> Tensor:
        return on_storage(leaf.untyped_storage(), leaf) if has_memory(leaf) else leaf.clone()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        return gradient
