"""Descriptions of a graph's inputs, and the examples that a backend gets in their place."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch.fx import GraphModule, Node

from magneto._torch.dispatch import is_wrapper_subclass
from magneto._torch.storages import on_storage, storage_groups

_DESCRIPTION = "magneto_input"
_POSITION = "magneto_position"


@dataclass(frozen=True)
class GraphInput:
    # An int, or a detached alias of the user's tensor.
    example: Any
    requires_grad: bool = False
    is_leaf: bool = True
    is_parameter: bool = False
    # Its address is usually the same on each call.
    static: bool = False
    written: bool = False
    # For each dimension whose size varies, the position of the int input that holds the size.
    dynamic_dims: Mapping[int, int] = field(default_factory=dict)
    # A 0-d float64 tensor that stands for a Python float. The graph only calls `item()` on it.
    is_float: bool = False


def placeholders(gm: GraphModule) -> list[Node]:
    return list(gm.graph.find_nodes(op="placeholder"))


def label_placeholders(gm: GraphModule, inputs: Sequence[GraphInput]) -> None:
    """Labels travel with the graph through a user's backend to the one of ours that it calls."""
    for position, (node, described) in enumerate(zip(placeholders(gm), inputs, strict=True)):
        node.meta[_DESCRIPTION] = replace(described, example=None)
        node.meta[_POSITION] = position


def labelled_position(node: Node) -> int | None:
    return node.meta.get(_POSITION)


def describe(node: Node, example: Any) -> GraphInput:
    if _DESCRIPTION in node.meta:
        label: GraphInput = node.meta[_DESCRIPTION]
        return replace(label, example=example)
    if not isinstance(example, torch.Tensor):
        return GraphInput(example)
    is_parameter = isinstance(example, torch.nn.Parameter)
    return GraphInput(
        example, example.requires_grad, example.is_leaf, is_parameter, static=is_parameter
    )


def with_examples(inputs: Sequence[GraphInput], args: Sequence[Any]) -> list[GraphInput]:
    return [
        replace(described, example=arg.detach() if isinstance(arg, torch.Tensor) else arg)
        for described, arg in zip(inputs, args, strict=True)
    ]


def written_groups(inputs: Sequence[GraphInput]) -> list[list[int]]:
    """For each storage that the graph writes to, the positions of all the inputs on it."""
    groups = storage_groups([described.example for described in inputs])
    return [group for group in groups if any(inputs[index].written for index in group)]


def make_examples(inputs: Sequence[GraphInput], *, may_be_run: bool) -> list[Any]:
    """Tensors with their own `.grad` and version, and their own data if a run would change it."""
    examples = [
        described.example.data if isinstance(described.example, torch.Tensor) else described.example
        for described in inputs
    ]
    if may_be_run:
        for group in written_groups(inputs):
            if is_wrapper_subclass(examples[group[0]]):  # it has no memory of its own
                examples[group[0]] = examples[group[0]].clone()
                continue
            storage = examples[group[0]].untyped_storage().clone()
            for index in group:
                examples[index] = on_storage(storage, examples[index])
    for index, described in enumerate(inputs):
        if described.written and examples[index].layout is not torch.strided:
            examples[index] = examples[index].clone()
        if described.is_parameter:
            examples[index] = torch.nn.Parameter(examples[index], described.requires_grad)
        elif described.requires_grad:
            require_grad(examples[index], described.is_leaf)
    return examples


def require_grad(tensor: torch.Tensor, is_leaf: bool) -> None:
    if is_leaf or torch.is_inference_mode_enabled():
        tensor.requires_grad_()
        return
    with torch.enable_grad():
        _GiveHistory.apply(tensor, torch.empty(0, device="cpu", requires_grad=True))  # type: ignore[no-untyped-call]


class _GiveHistory(torch.autograd.Function):
    """Makes a tensor a non-leaf where it lies, so that its strides and aliases are kept."""

    @staticmethod
    def forward(ctx: Any, tensor: torch.Tensor, anchor: torch.Tensor) -> torch.Tensor:
        ctx.mark_dirty(tensor)
        return tensor

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> tuple[None, None]:
        return None, None
