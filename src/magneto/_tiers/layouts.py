"""A graph's inputs without their memory, and tensors that stand in for them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch

from magneto._backends.inputs import GraphInput, written_groups
from magneto._tiers.names import NotPortable
from magneto._torch import tensors
from magneto._torch.kernels.lean import ALIGNMENT
from magneto._torch.kernels.memory import bytes_of, storage_over, with_flags
from magneto._torch.storages import span

_STAGGER = 256  # bytes between stand-ins on the same memory, so that their values differ
_SAMPLE_BYTES = 8 << 20


class Layout(NamedTuple):
    dtype: torch.dtype
    device: torch.device
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int
    conjugated: bool
    negated: bool
    # The first input on its storage, if that storage is written and shared.
    shares_with: int | None

    @property
    def nbytes(self) -> int:
        """From the start of its storage to its last element."""
        return (self.offset + span(self.shape, self.strides)) * self.dtype.itemsize


def without_memory(inputs: Sequence[GraphInput]) -> list[GraphInput]:
    """Each example becomes a Layout, an int or a float."""
    groups = [group for group in written_groups(inputs) if len(group) > 1]
    firsts = {index: group[0] for group in groups for index in group}
    return [
        replace(described, example=_layout(described, firsts.get(index)))
        for index, described in enumerate(inputs)
    ]


def _layout(described: GraphInput, shares_with: int | None) -> Any:
    example = described.example
    if type(example) is int:
        return example
    if type(example) not in (torch.Tensor, torch.nn.Parameter) or not tensors.is_ordinary(example):
        raise NotPortable(f"an input is a {type(example).__name__} of an unusual kind")
    if not (example.is_cpu or example.is_cuda):
        raise NotPortable(f"an input is on {example.device}")
    if described.is_float:
        return example.item()
    place = tuple(example.shape), example.stride(), example.storage_offset()
    flags = example.is_conj(), example.is_neg()
    return Layout(example.dtype, example.device, *place, *flags, shares_with)


def input_identity(described: GraphInput, offsets_matter: bool) -> str:
    """Leaves out the sizes, strides and numbers that a variant's conditions cover."""
    layout, varying = described.example, described.dynamic_dims
    if type(layout) is not Layout:
        return repr(replace(described, example=type(layout).__name__))
    if not offsets_matter and layout.shares_with is None:
        is_misaligned = layout.offset * layout.dtype.itemsize % ALIGNMENT != 0
        layout = layout._replace(offset=is_misaligned and layout.device.type != "cpu")
    if varying:
        shape: Any = tuple(None if dim in varying else n for dim, n in enumerate(layout.shape))
        layout = layout._replace(shape=shape, strides=())
    return repr((tuple(layout), *[v for k, v in vars(described).items() if k != "example"]))


def devices_of(inputs: Sequence[GraphInput]) -> set[torch.device]:
    return {each.example.device for each in inputs if type(each.example) is Layout}


def sample_values(inputs: Sequence[GraphInput]) -> dict[int, bytes]:
    """The values of the smallest inputs, and first of those that may be indices or masks."""
    examples = {
        index: each.example
        for index, each in enumerate(inputs)
        if isinstance(each.example, torch.Tensor) and not each.is_float and each.example.numel()
    }
    values, room = {}, _SAMPLE_BYTES
    for index in sorted(
        examples, key=lambda i: (examples[i].is_floating_point(), examples[i].nbytes)
    ):
        if examples[index].nbytes <= room and 0 not in examples[index].stride():
            room -= examples[index].nbytes
            copy = torch.empty(examples[index].shape, dtype=examples[index].dtype, device="cpu")
            values[index] = bytes_of(copy.copy_(examples[index].detach()))
    return values


def stand_ins(inputs: Sequence[GraphInput], values: dict[int, bytes] | None) -> list[GraphInput]:
    """With `values`, they can be run on: the other inputs hold small numbers, or zeros.

    Inputs that are only read lie on the same memory, so that a model is not allocated twice.
    """
    layouts = {i: each.example for i, each in enumerate(inputs) if type(each.example) is Layout}
    owners = {i: i if each.shares_with is None else each.shares_with for i, each in layouts.items()}
    sizes: dict[int, int] = {}
    for index, owner in owners.items():
        sizes[owner] = max(sizes.get(owner, 0), layouts[index].nbytes)
    places: dict[int, Any] = {
        owner: (layouts[owner].dtype, layouts[owner].device) for owner in sizes
    }
    if values is not None:
        places |= {owners[i]: owners[i] for i in layouts if inputs[i].written or i in values}
    starts = {owner: _STAGGER * (owner % 1024) * (places[owner] != owner) for owner in sizes}

    with torch.inference_mode(False), torch.no_grad():
        memory = {}
        for owner in sorted(sizes, key=lambda owner: -starts[owner] - sizes[owner]):
            if places[owner] not in memory:
                nbytes = starts[owner] + sizes[owner]
                memory[places[owner]] = _memory(layouts[owner], nbytes, values is not None)
        storages = {
            owner: storage_over(memory[places[owner]], starts[owner], size)
            for owner, size in sizes.items()
        }
        examples: dict[int, Any] = {
            index: torch.tensor(each.example, dtype=torch.float64, device="cpu")
            for index, each in enumerate(inputs)
            if each.is_float
        }
        for index, layout in layouts.items():
            tensor = torch.empty(0, dtype=layout.dtype, device=layout.device)
            tensor.set_(storages[owners[index]], layout.offset, layout.shape, layout.strides)
            examples[index] = with_flags(tensor, layout.conjugated, layout.negated)
            if values and index in values:
                flat = torch.frombuffer(bytearray(values[index]), dtype=layout.dtype)
                tensor.copy_(flat.view(layout.shape))
    return [replace(each, example=examples.get(i, each.example)) for i, each in enumerate(inputs)]


def _memory(layout: Layout, nbytes: int, fill: bool) -> torch.Tensor:
    dtype = layout.dtype
    memory = torch.empty(nbytes // dtype.itemsize + 1, dtype=dtype, device=layout.device)
    if fill and dtype.is_floating_point and dtype.itemsize > 1:
        memory.uniform_(0.001, 0.02)
    elif fill:
        memory.view(torch.uint8).zero_()
    return memory
