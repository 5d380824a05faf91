"""Tools for passes over FX graphs. An `ExportedProgram` stands for its `graph_module`."""

from magneto._passes.nodes import count_nodes, find_nodes, replace_node
from magneto._passes.parts import inline_submodules, split_sequential
from magneto._passes.state import HeldTensor, tensor_behind

__all__ = [
    "HeldTensor",
    "count_nodes",
    "find_nodes",
    "inline_submodules",
    "replace_node",
    "split_sequential",
    "tensor_behind",
]
