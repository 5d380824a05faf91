"""What a GraphModule holds besides its graph."""

from __future__ import annotations

import copy
from typing import Any

import torch
from torch import fx

# They are bound to the graph or the signature that they were registered for.
_GRAPH_HOOKS = ("_replace_hooks", "_create_node_hooks", "_erase_node_hooks")


def editable_copy(module: fx.GraphModule) -> tuple[fx.GraphModule, dict[fx.Node, fx.Node]]:
    """It shares the tensors and submodules, and has the same hooks and calling convention.

    Also gives the copy of each node.
    """
    graph, copies = fx.Graph(), dict[fx.Node, fx.Node]()
    result: Any = graph.graph_copy(module.graph, copies, return_output_node=True)
    if result is not None:
        value, output = result
        graph.output(value, output.type).meta = dict(output.meta)
    graph.set_codegen(copy.copy(module.graph._codegen))
    made = fx.GraphModule(module, graph)
    own = {name: vars(made)[name] for name in ("_graph", *_GRAPH_HOOKS) if name in vars(made)}
    vars(made).update({name: _unshared(value) for name, value in vars(module).items()} | own)
    return made, copies


def _unshared(value: Any) -> Any:
    return copy.copy(value) if isinstance(value, dict | set | list) else value


def runs_only_its_graph(module: fx.GraphModule) -> bool:
    codegen = module.graph._codegen
    is_plain = type(codegen) is fx.graph.CodeGen and codegen._body_transformer is None
    return is_plain and not _has_hooks(module)


def _has_hooks(module: torch.nn.Module) -> bool:
    forward = module._forward_hooks or module._forward_pre_hooks
    return bool(forward or module._backward_hooks or module._backward_pre_hooks)
