"""Gives the caller results of its own, laid out and aliased as the graph's are."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from magneto._cuda_graphs.copies import Copier, borrowed, is_dense
from magneto._torch import cuda
from magneto._torch.cuda_capture import CaptureFailed
from magneto._torch.storages import on_storage, storage_groups, storage_id, view_base

Derive = Callable[[Tensor], Tensor]


class Results:
    """Each storage is copied out once, and its other results are made from that copy."""

    def __init__(self, given: Sequence[Any], outputs: Sequence[Any]) -> None:
        self._template = [None if isinstance(each, Tensor) else each for each in outputs]
        if not all(isinstance(each, int | float | None) for each in self._template):
            raise CaptureFailed("a result is neither a tensor nor a number")
        self._sources: list[Tensor] = []
        self._copies: list[tuple[int, int, Derive | None]] = []  # position, source, how
        self._inputs: list[tuple[int, int, Derive | None]] = []  # position, input, how
        first: dict[int, int] = {}
        places = [first.setdefault(id(each), at) for at, each in enumerate(outputs)]
        self._repeats = [(at, place) for at, place in enumerate(places) if at != place]
        inputs = {storage_id(given[group[0]]): group for group in storage_groups(given)}
        modes = set()
        for group in storage_groups(outputs):
            members = {at: outputs[at] for at in group if places[at] == at}
            if sharing := inputs.get(storage_id(outputs[group[0]])):
                self._inputs += [(at, *_of_input(t, given, sharing)) for at, t in members.items()]
            else:
                self._add_storage(members)
                modes |= {tensor.is_inference() for tensor in members.values()}
        if len(modes) > 1:
            raise CaptureFailed("only some results are made in inference mode")
        self._inference = any(modes)
        self._switches_mode = bool(modes) and any(modes) != torch.is_inference_mode_enabled()
        self._copier = Copier(self._sources)
        self.launches = self._copier.launches
        self._are_all_copies = self._copies == [(at, at, None) for at in range(len(outputs))]

    def _add_storage(self, members: dict[int, Tensor]) -> None:
        if any(t.requires_grad or t.device.type != cuda.DEVICE_TYPE for t in members.values()):
            raise CaptureFailed("a result has autograd history, or is not on the GPU")
        whole = min(filter(_is_whole, members.values()), key=cuda.is_view, default=None)
        source = _flat(list(members.values())) if whole is None else whole
        for at, tensor in members.items():
            how = None if tensor is whole else _of_copy(tensor, source)
            self._copies.append((at, len(self._sources), how))
        self._sources.append(borrowed(source))

    def take(self, values: Sequence[Any]) -> list[Any]:
        if self._switches_mode:
            with torch.inference_mode(self._inference):
                results = self._copy_out()
        else:
            results = self._copy_out()
        if self._are_all_copies:
            return results
        for at, position, derive in self._inputs:
            results[at] = derive(values[position]) if derive else values[position]
        for at, place in self._repeats:
            results[at] = results[place]
        return results

    def _copy_out(self) -> list[Any]:
        copies = self._copier.clone(self._sources)
        if self._are_all_copies:
            return copies
        results: list[Any] = self._template.copy()
        for at, source, derive in self._copies:
            results[at] = derive(copies[source]) if derive else copies[source]
        return results


def _has_bits(tensor: Tensor) -> bool:
    return tensor.is_conj() or tensor.is_neg()


def _is_whole(tensor: Tensor) -> bool:
    fills = tensor.nbytes == tensor.untyped_storage().nbytes()
    return fills and is_dense(tensor) and not _has_bits(tensor)


def _flat(members: list[Tensor]) -> Tensor:
    storage, first = members[0].untyped_storage(), members[0]
    dtype = torch.uint8 if storage.nbytes() % first.itemsize else first.dtype
    return torch.empty(0, dtype=dtype, device=first.device).set_(storage)


def _of_copy(tensor: Tensor, source: Tensor) -> Derive:
    if tensor.dtype == source.dtype and not _has_bits(tensor):
        layout = tensor.shape, tensor.stride(), tensor.storage_offset()
        if cuda.is_view(tensor):
            return lambda copy: copy.as_strided(*layout)
        return lambda copy: copy.as_strided(*layout).detach()
    like = borrowed(tensor)
    return lambda copy: on_storage(copy.untyped_storage(), like)


def _of_input(
    tensor: Tensor, given: Sequence[Any], sharing: list[int]
) -> tuple[int, Derive | None]:
    for position in sharing:
        if given[position] is tensor:
            return position, None
    base = given[sharing[0]]
    # Inputs that share a storage in this call may share none in another, at the same addresses.
    if len(sharing) > 1 or tensor.dtype != base.dtype or _has_bits(tensor) or _has_bits(base):
        raise CaptureFailed("a result is an unusual view of an input")
    if tensor.grad_fn is not None:
        raise CaptureFailed("a result has autograd history")
    size, strides = tensor.shape, tensor.stride()
    offset = tensor.storage_offset() - base.storage_offset()
    is_view = cuda.is_view(tensor)
    is_tied = is_view and view_base(tensor) is view_base(base)
    shares_version = cuda.share_version(tensor, base)

    def derive(value: Tensor) -> Tensor:
        if not is_tied:
            value = value.detach() if shares_version else value.data
        with torch.set_grad_enabled(torch.is_grad_enabled() and not value.requires_grad):
            view = value.as_strided(size, strides, value.storage_offset() + offset)
        return view if is_view else view.detach()

    return sharing[0], derive
