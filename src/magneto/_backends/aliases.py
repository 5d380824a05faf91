"""Rewrites a graph that writes to overlapping inputs so that it takes their storage once.

AOTAutograd would do the like by itself, but its result then depends on the size of the storage and
on which tensor each input is a view of, and nothing guards those.
"""

from __future__ import annotations

from collections.abc import Sequence
from itertools import pairwise
from typing import Any, NamedTuple

from torch import Tensor
from torch.fx import GraphModule

from magneto._backends.inputs import GraphInput, placeholders, written_groups
from magneto._torch.storages import span


def overlapping_groups(inputs: Sequence[GraphInput]) -> list[list[int]]:
    return [
        group
        for group in written_groups(inputs)
        if len(group) > 1 and not _lie_apart([inputs[index].example for index in group])
    ]


def can_merge(inputs: Sequence[GraphInput], group: list[int]) -> bool:
    """Views of one tensor all have its dtype, and are lazily conjugated or negated if it is."""
    examples = [inputs[index].example for index in group]
    return len({(each.dtype, each.is_conj(), each.is_neg()) for each in examples}) == 1


def _lie_apart(tensors: list[Tensor]) -> bool:
    ordered = sorted(tensors, key=Tensor.storage_offset)
    return all(t.is_contiguous() and t.dtype == ordered[0].dtype for t in tensors) and all(
        _end(left) <= right.storage_offset() for left, right in pairwise(ordered)
    )


def _end(tensor: Tensor) -> int:
    if tensor.numel() == 0:
        return 0
    return int(tensor.storage_offset()) + span(tensor.shape, tensor.stride())


class Merge(NamedTuple):
    offsets: dict[int, int]  # of each alias, by its position
    spans: list[tuple[int, int]]  # for each storage, an input on it and the length in use
    kept: list[int]

    def arguments(self, args: Sequence[Any]) -> list[Any] | None:
        """None if the aliases have moved within their storage."""
        if any(args[index].storage_offset() != offset for index, offset in self.offsets.items()):
            return None
        storages = [args[index].detach().as_strided((end,), (1,), 0) for index, end in self.spans]
        return [*(args[index] for index in self.kept), *storages]


def merge_aliases(
    gm: GraphModule, inputs: Sequence[GraphInput], groups: list[list[int]]
) -> tuple[list[GraphInput], Merge]:
    """Returns the graph's new inputs, and how to get its new arguments from its old ones."""
    graph, nodes = gm.graph, placeholders(gm)
    offsets = {i: inputs[i].example.storage_offset() for group in groups for i in group}
    spans = [(group[0], max(_end(inputs[i].example) for i in group)) for group in groups]
    kept = [index for index in range(len(inputs)) if index not in offsets]

    with graph.inserting_before(nodes[-1].next):
        bases = [graph.placeholder(f"{nodes[group[0]].name}_storage") for group in groups]
        for base, group in zip(bases, groups, strict=True):
            base.target = base.name
            for index in group:
                example = inputs[index].example
                layout = tuple(example.shape), example.stride(), offsets[index]
                nodes[index].replace_all_uses_with(graph.call_method("as_strided", (base, *layout)))
                graph.erase_node(nodes[index])
    gm.recompile()

    merged = [inputs[index] for index in kept]
    for group, (first, end) in zip(groups, spans, strict=True):
        example = inputs[first].example.as_strided((end,), (1,), 0).detach()
        merged.append(
            GraphInput(example, static=all(inputs[i].static for i in group), written=True)
        )
    return merged, Merge(offsets, spans, kept)
