"""Spares an operation its probe if the segment has probed one just like it.

Watching the dispatcher costs several times what a small operation does, and like layers repeat the
same few. Until it reads a value, which operators a call reaches follows from its constants, its
tensors' metadata and torch's modes. A call that read one, wrote or drew sets no precedent.
"""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any

import torch

from magneto._torch import ambient, transforms
from magneto._trace.graph import Node


def form_of(
    function: Any, args: list[Any], kwargs: dict[str, Any], operands: list[torch.Tensor]
) -> Hashable:
    """`args` and `kwargs` are those of the node, and `operands` the tensors among them."""
    if transforms.are_active():
        return None  # which operands are batched or have tangents is not in their metadata
    form = [function, ambient.current(), *kwargs]
    _flatten(args, form)
    if kwargs:
        _flatten(list(kwargs.values()), form)
    for each in operands:
        form += type(each), each.dtype, each.device, each.shape, each.stride(), each.requires_grad
    return tuple(form)


def _flatten(items: Any, form: list[Any]) -> None:
    form.append(len(items))
    for item in items:
        form.append(kind := type(item))
        if kind is list or kind is tuple:
            _flatten(item, form)
        elif kind is slice:
            _flatten((item.start, item.stop, item.step), form)
        elif kind is not Node:
            form.append(item)
        elif type(item.result) is not tuple:  # a number that varies
            form += type(item.result), item.result
