"""Rewrites a graph so that floats which change between calls reach its kernels as data.

Arithmetic on the floats alone moves to a prologue, where Python does it exactly as it did in the
user's code. The prologue packs the results into one float64 tensor, which becomes an input.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node
from torch.fx.node import map_arg

from magneto._backends.float_ops import call_with_floats, find_rule
from magneto._backends.inputs import GraphInput, placeholders

_NUMBER_MODULES = ("_operator", "math", "builtins")
_NUMBER_FUNCTIONS = (torch.sym_float, torch.sym_int, torch.sym_max, torch.sym_min, torch.sym_not)
_NUMBER_METHODS = ("item", "tolist", "size", "stride", "numel", "nelement", "dim", "storage_offset")
_TENSOR_ATTRIBUTES = ("T", "mT", "H", "mH", "data", "real", "imag", "values", "indices")


@dataclass(frozen=True)
class FloatRewrite:
    # Turns the arguments of the graph as it was into those of the graph as it is.
    prologue: GraphModule
    examples: list[Any]
    # The placeholders whose values were compiled in, because no rule covers a use of them.
    pinned: set[Node]


def replace_by_constant(node: Node, value: Any) -> None:
    for user in list(node.users):
        substitute(user, lambda used: value if used is node else used)
    node.graph.erase_node(node)


def substitute(node: Node, replacement: Callable[[Node], Any]) -> None:
    node.args, node.kwargs = map_arg(node.args, replacement), map_arg(node.kwargs, replacement)


def rewrite_floats(
    gm: GraphModule, inputs: Sequence[GraphInput], numbers: dict[int, int]
) -> FloatRewrite:
    """`numbers` has the concrete value of each int input, by its position."""
    graph, nodes = gm.graph, placeholders(gm)
    floats = [node for node, described in zip(nodes, inputs, strict=True) if described.is_float]
    known = {node: inputs[index].example for index, node in enumerate(nodes) if node in floats}
    known |= {nodes[index]: value for index, value in numbers.items()}
    values, sources = _evaluate_numbers(graph, known)
    moved = {node: None for node in values if not sources[node].isdisjoint(floats)}
    packable = {node for node in moved if type(values[node]) is float}

    with graph.inserting_after(nodes[-1]):
        packed = graph.placeholder("floats")
        packed.target = packed.name
    slots: dict[Node, int] = {}
    pinned: set[Node] = set()

    def unpack(number: Node) -> Node:
        return graph.call_function(operator.getitem, (packed, slots.setdefault(number, len(slots))))

    def pin(number: Node) -> Any:
        pinned.update(sources[number])
        return values[number]

    tensors = tensor_nodes(graph, inputs)
    for node in list(graph.nodes):
        if node in moved or moved.keys().isdisjoint(node.all_input_nodes):
            continue
        if node in tensors and restate(node, packable.__contains__):
            with graph.inserting_before(node):
                substitute(node, lambda used: unpack(used) if used in packable else used)
        substitute(node, lambda used: pin(used) if used in moved else used)

    kept = [index for index, node in enumerate(nodes) if node not in floats]
    device = _device_for_floats(inputs)
    prologue = _build_prologue(nodes, values, kept, list(slots), device)
    for node in reversed(moved):
        graph.erase_node(node)
    examples = [inputs[index].example for index in kept]
    if slots:
        examples.append(_pack([values[number] for number in slots], device))
    else:
        graph.erase_node(packed)
    gm.recompile()
    return FloatRewrite(prologue, examples, pinned)


def _is_number_function(node: Node) -> bool:
    return node.op == "call_function" and (
        getattr(node.target, "__module__", None) in _NUMBER_MODULES
        or node.target in _NUMBER_FUNCTIONS
    )


def _evaluate_numbers(
    graph: Graph, known: dict[Node, Any]
) -> tuple[dict[Node, Any], dict[Node, set[Node]]]:
    """The value of each node that follows from number inputs alone, and those inputs."""
    values = dict(known)
    sources = {node: {node} for node in known}
    for node in graph.nodes:
        used = node.all_input_nodes
        if not used or not all(source in values for source in used):
            continue
        if node.op == "call_method" and node.target == "item":
            values[node] = values[used[0]].item()
        elif _is_number_function(node):
            args, kwargs = map_arg((node.args, node.kwargs), values.__getitem__)
            values[node] = node.target(*args, **kwargs)
        else:
            continue
        sources[node] = set().union(*(sources[source] for source in used))
    return values, sources


def tensor_nodes(graph: Graph, inputs: Sequence[GraphInput]) -> set[Node]:
    """The nodes that compute on tensors, as opposed to sizes and other numbers."""
    tensors = {
        node
        for node, described in zip(graph.find_nodes(op="placeholder"), inputs, strict=False)
        if isinstance(described.example, torch.Tensor)
    }
    for node in graph.nodes:
        if node.op == "call_method":
            is_tensor = node.target not in _NUMBER_METHODS
        elif node.target is getattr:
            is_tensor = node.args[1] in _TENSOR_ATTRIBUTES
        elif _is_number_function(node):
            is_operator = node.target.__module__ == "_operator"
            is_tensor = is_operator and not tensors.isdisjoint(node.all_input_nodes)
        else:
            is_tensor = node.op != "placeholder" and node.target is not torch.numel
        if is_tensor:
            tensors.add(node)
    return tensors


def restate(node: Node, is_packed: Callable[[Node], bool]) -> bool:
    """Turns a call into `call_with_floats`, if there is a rule for it."""

    def is_float(value: Any) -> bool:
        return isinstance(value, Node) and is_packed(value)

    def holds_float(value: Any) -> bool:
        found: list[Node] = []
        map_arg(value, found.append)
        return any(map(is_packed, found))

    arguments: dict[Any, Any] = dict(enumerate(node.args))
    arguments |= node.kwargs
    floats = tuple(key for key, value in arguments.items() if is_float(value))
    if not floats or any(holds_float(v) and not is_float(v) for v in arguments.values()):
        return False
    rule = find_rule(node.target, node.args, node.kwargs, holds_float)
    if rule is not None:
        node.op, node.target = "call_function", call_with_floats
        node.args = (rule, floats, *node.args)
    return rule is not None


def _device_for_floats(inputs: Sequence[GraphInput]) -> torch.device:
    """A CUDA graph can only replay reads of the GPU's own memory."""
    for described in inputs:
        if isinstance(described.example, torch.Tensor) and described.example.is_cuda:
            return described.example.device
    return torch.device("cpu")


def _pack(numbers: list[float], device: torch.device) -> torch.Tensor:
    return torch.tensor(numbers, dtype=torch.float64, device="cpu").to(device, non_blocking=True)


def _build_prologue(
    inputs: list[Node],
    numbers: dict[Node, Any],
    kept: list[int],
    packed: list[Node],
    device: torch.device,
) -> GraphModule:
    graph = Graph()
    copies = {node: graph.placeholder(f"input{index}") for index, node in enumerate(inputs)}
    for node in numbers:
        if node not in copies:
            copies[node] = graph.node_copy(node, copies.__getitem__)
    arguments = [copies[inputs[index]] for index in kept]
    if packed:
        arguments.append(graph.call_function(_pack, ([copies[node] for node in packed], device)))
    graph.output(tuple(arguments))
    for node in graph.nodes:
        node.meta.clear()
    return GraphModule({}, graph)
