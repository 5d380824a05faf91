"""How each input reaches a captured graph: read where it lies, copied in, or fixed in it."""

from __future__ import annotations

import copy
import operator
from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch
from torch import Tensor

from magneto._backends.inputs import GraphInput, written_groups
from magneto._cuda_graphs.copies import Copier, borrowed, is_dense
from magneto._torch import cuda
from magneto._torch.storages import span

_DEAR_TO_COPY = 4 << 20  # bytes

Picker = Callable[[Sequence[Any]], Sequence[Any]]


def picker(positions: Sequence[int]) -> Picker:
    if len(positions) > 1:
        return operator.itemgetter(*positions)
    return operator.itemgetter(slice(positions[0], positions[0] + 1) if positions else slice(0))


class InputRoles:
    """Holds positions only, so that it keeps no tensor alive."""

    def __init__(self, inputs: Sequence[GraphInput], *, may_copy: bool = True) -> None:
        tensors = {at: each for at, each in enumerate(inputs) if isinstance(each.example, Tensor)}
        on_gpu = {
            at: each for at, each in tensors.items() if each.example.device.type == cuda.DEVICE_TYPE
        }
        self.written = [at for at, each in on_gpu.items() if each.written]
        self.static = [at for at, each in on_gpu.items() if each.static]
        self._on_gpu = list(on_gpu)
        self._never_copied = {at for group in written_groups(inputs) for at in group}
        self._never_copied |= {
            at for at, each in on_gpu.items() if _must_stay(each) or not may_copy
        }
        self._numbers = picker([at for at in range(len(inputs)) if at not in tensors])
        self._scalars = [at for at in tensors if at not in on_gpu]
        self._written = picker(self.written)
        # Guards fix the strides of parameters, and the int inputs hold every size that varies.
        self._strided = picker([at for at, e in on_gpu.items() if not e.is_parameter])
        self._place([at for at, each in on_gpu.items() if each.static or _is_dear_to_copy(each)])

    def _place(self, staying: Collection[int]) -> None:
        in_place = self._never_copied.union(staying)
        self.in_place = sorted(in_place)
        self.copied = [at for at in self._on_gpu if at not in in_place]
        self._in_place = picker(self.in_place)

    def copying(self, positions: Collection[int]) -> InputRoles | None:
        """For inputs that turn out to move. None if none of them can be copied."""
        if self._never_copied.issuperset(set(positions).intersection(self.in_place)):
            return None
        roles = copy.copy(self)
        roles._place(set(self.in_place).difference(positions))
        return roles

    def form(self, values: Sequence[Any]) -> tuple[Any, ...]:
        """All that a capture fixes about the inputs, other than addresses."""
        form: tuple[Any, ...]
        form = self._numbers(values), *map(cuda.strides_of, self._strided(values))
        if self._scalars:  # as text, in which -0.0 is not 0.0 and a NaN equals itself
            form += (*[repr(values[at].item()) for at in self._scalars],)
        if self.written:
            form += (*map(Tensor.is_inference, self._written(values)),)
        return form

    def addresses(self, values: Sequence[Any]) -> tuple[int, ...]:
        return tuple(map(cuda.address_of, self._in_place(values)))


def _must_stay(described: GraphInput) -> bool:
    example = described.example
    return (
        described.is_parameter or described.requires_grad or example.is_conj() or example.is_neg()
    )  # type: ignore[no-any-return]


def _is_dear_to_copy(described: GraphInput) -> bool:
    example = described.example
    if described.dynamic_dims:
        return False
    return bool(span(example.shape, example.stride()) * example.itemsize >= _DEAR_TO_COPY)


def stand_ins(values: Sequence[Any], roles: InputRoles) -> list[Any]:
    """What a capture runs on. Call it during the capture, so that the buffers are in its pool."""
    given, seen = list(values), set()
    for at in roles.copied:
        value = values[at]
        given[at] = torch.empty_strided(
            value.shape, value.stride(), dtype=value.dtype, device=value.device
        )
    for at in roles.in_place:
        # Capturing must not count as a write, and a result must show which input it is.
        if at in roles.written or id(values[at]) in seen:
            given[at] = values[at].data
            if values[at].requires_grad:
                given[at].requires_grad_()
        seen.add(id(values[at]))
    return given


class InputBuffers:
    """The places in a capture's memory that inputs are copied to."""

    def __init__(self, given: Sequence[Any], positions: Sequence[int]) -> None:
        positions = [at for at in positions if given[at].numel()]
        self._pick = picker(positions)
        self._buffers = [borrowed(given[at]) for at in positions]
        # One that is sliced or expanded is copied as the stretch of memory that it lies in.
        self._spans = [
            (index, (span(buffer.shape, buffer.stride()),))
            for index, buffer in enumerate(self._buffers)
            if not is_dense(buffer)
        ]
        for index, size in self._spans:
            self._buffers[index] = self._buffers[index].as_strided(size, (1,))
        copier = Copier(self._buffers)
        self._copy, self.launches = copier.copy, copier.launches

    def fill(self, values: Sequence[Any]) -> None:
        sources = self._pick(values)
        if self._spans:
            sources = list(sources)
            for index, size in self._spans:
                sources[index] = sources[index].as_strided(size, (1,))
        self._copy(self._buffers, sources)
