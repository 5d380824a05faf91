"""Keys that are equal for graphs which can share their compiled code."""

from __future__ import annotations

import sys
from collections.abc import Hashable, Sequence
from dataclasses import replace

import torch

from magneto._backends import GraphInput
from magneto._torch import tensors
from magneto._trace.graph import Graph
from magneto._trace.segment import Segment

_DTENSORS = "magneto._torch.distributed.dtensors"


def graph_key(segment: Segment, examples: Sequence[GraphInput]) -> Hashable:
    assert segment.graph is not None
    placed = _placement_key(examples) if segment.traits.communicates else None
    return content_key(segment.graph, examples), segment.ambient, segment.traits, placed


def content_key(graph: Graph, examples: Sequence[GraphInput]) -> Hashable:
    """For graphs that run under the same modes."""
    given = [each for each in examples if isinstance(each.example, torch.Tensor)]
    written = tuple(index for index, each in enumerate(given) if each.written)
    with tensors.no_overrides():
        inputs = tuple(map(_input_key, examples))
        sharing = tensors.sharing_pattern(written, *(each.example for each in given))
    return graph.structure(), inputs, tuple(sharing)


def _input_key(described: GraphInput) -> Hashable:
    example, dims = described.example, described.dynamic_dims
    is_tensor = isinstance(example, torch.Tensor)
    spec = tensors.TensorSpec.of(example, frozenset(dims)) if is_tensor else None
    return replace(described, example=spec, dynamic_dims=tuple(dims.items()))  # type: ignore[arg-type]


def _placement_key(examples: Sequence[GraphInput]) -> Hashable:
    if (dtensors := sys.modules.get(_DTENSORS)) is None:  # then no trace can hold one
        return None
    wrappers = [each.example for each in examples if type(each.example) in dtensors.WRAPPERS]
    return dtensors.dispatch_state(), *map(dtensors.layout_of, wrappers)
