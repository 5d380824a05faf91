"""Spells out the tensors that tracing makes from Python's numbers inside a subgraph.

torch lifts those of the main graph to inputs. It leaves a subgraph's as attributes, and cannot
save such a program.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import fx

_aten = torch.ops.aten


def spell_out(root: fx.GraphModule) -> None:
    for module in root.modules():
        if module is root or not isinstance(module, fx.GraphModule):
            continue
        found = {
            node: constant
            for node in module.graph.find_nodes(op="get_attr")
            if isinstance(constant := getattr(module, str(node.target), None), torch.Tensor)
        }
        for node, constant in found.items():
            _replace(node, constant)
        for name in {str(node.target) for node in found}:
            delattr(module, name)
        if found:
            module.recompile()


def _replace(node: fx.Node, constant: torch.Tensor) -> None:
    graph, copies = node.graph, list(node.users)
    if constant.is_meta or any(each.target is not _aten.lift_fresh_copy.default for each in copies):
        raise NotImplementedError(f"a subgraph holds the tensor {node.target}")

    def build(data: Any, shape: torch.Size, model: fx.Node) -> fx.Node:
        if shape and constant.numel():
            rows = [build(row, shape[1:], model) for row in data]
            made = graph.call_function(_aten.stack.default, (rows,))
        else:
            options: Any = {"dtype": constant.dtype, "device": constant.device}
            made = graph.call_function(
                _aten.full.default, ([*shape], 0 if shape else data), options
            )
        made.meta = model.meta | {"val": model.meta["val"].new_empty(shape)}
        made.meta.pop("tensor_meta", None)
        return made

    for each in copies:
        with graph.inserting_before(each):
            each.replace_all_uses_with(build(constant.tolist(), constant.shape, each))
        graph.erase_node(each)
    graph.erase_node(node)
