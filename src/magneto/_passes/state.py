"""The tensors that a graph's nodes stand for."""

from __future__ import annotations

import operator
from typing import Literal, NamedTuple

import torch
from torch import fx
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind

from magneto._passes.nodes import Holder, module_of

Kind = Literal["parameter", "buffer", "constant"]

_KINDS: dict[InputKind, Kind] = {
    InputKind.PARAMETER: "parameter",
    InputKind.BUFFER: "buffer",
    InputKind.CONSTANT_TENSOR: "constant",
}


class HeldTensor(NamedTuple):
    """A parameter, buffer or constant, with its full name in the model."""

    kind: Kind
    name: str
    tensor: torch.Tensor


def tensor_behind(gm: Holder, node: fx.Node) -> HeldTensor | None:
    """What a program's placeholder or a `get_attr` node stands for. None for any other node."""
    module = module_of(gm)
    if not isinstance(node, fx.Node):
        raise TypeError(f"node must be a torch.fx.Node, not a {type(node).__name__}.")
    if node.graph is not module.graph:
        raise ValueError(f"{node} is a node of another graph. Pass the module that it belongs to.")
    if node.op == "get_attr":
        return _attribute(module, str(node.target))
    if node.op == "placeholder" and isinstance(gm, ExportedProgram):
        for spec in gm.graph_signature.input_specs:
            if spec.arg.name == node.name and spec.kind in _KINDS and spec.target:
                # A buffer that is not persistent is among the constants.
                table = gm.state_dict if spec.target in gm.state_dict else gm.constants
                tensor = table[spec.target]
                assert isinstance(tensor, torch.Tensor)
                return HeldTensor(_KINDS[spec.kind], spec.target, tensor)
    return None


def _attribute(module: fx.GraphModule, name: str) -> HeldTensor | None:
    value = operator.attrgetter(name)(module)
    if isinstance(value, torch.nn.Parameter):
        return HeldTensor("parameter", name, value)
    if not isinstance(value, torch.Tensor):
        return None
    is_buffer = name in dict(module.named_buffers(remove_duplicate=False))
    return HeldTensor("buffer" if is_buffer else "constant", name, value)
