"""Splits a graph into submodules, and inlines them.

torch's `split_module` is not used: it adds nodes for grad mode and autocast, and inputs for sizes,
so that inlining would not give the graph back.
"""

from __future__ import annotations

import inspect
import itertools
import operator
from collections.abc import Iterator
from typing import Any

import torch
from torch import fx

from magneto._passes.nodes import Holder, Predicate, find_nodes, module_of
from magneto._torch import graph_modules


def split_sequential(gm: Holder, starts_new_part: Predicate) -> fx.GraphModule:
    """A module that does the same by calling `submod_0`, `submod_1` and so on, in turn.

    A part begins at each node for which `starts_new_part` is true. Parameters and buffers stay
    in the outer module, and are shared with `gm`, which is not changed.
    """
    original = module_of(gm)
    if not callable(starts_new_part):
        raise TypeError("starts_new_part must be a function that takes a node.")
    module, copies = graph_modules.editable_copy(original)
    parts: list[list[fx.Node]] = [[]]
    for node in original.graph.nodes:
        if node.op not in ("placeholder", "output"):
            if starts_new_part(node):
                parts.append([])
            if node.op != "get_attr":
                parts[-1].append(copies[node])
    names = _free_names(module, "submod")
    for nodes in filter(None, parts):
        _move_to_submodule(module, nodes, next(names))
    return _finished(module, original)


def _move_to_submodule(module: fx.GraphModule, nodes: list[fx.Node], name: str) -> None:
    outer, inner, members = module.graph, fx.Graph(), set(nodes)
    used = dict.fromkeys(e for node in nodes for e in node.all_input_nodes if e not in members)
    subgraphs = [node for node in used if _is_subgraph(module, node)]
    inputs = [node for node in used if node not in subgraphs]
    outputs = [node for node in nodes if not members.issuperset(node.users)]
    made = {node: _named_like(node, inner, "placeholder", node.name) for node in inputs}
    for placeholder in made.values():
        placeholder.target = placeholder.name
    for node in (*subgraphs, *nodes):
        made[node] = inner.node_copy(node, made.__getitem__)
    is_single = len(outputs) == 1
    inner.output(made[outputs[0]] if is_single else tuple(map(made.__getitem__, outputs)))
    module.add_module(name, fx.GraphModule(module, inner))
    with outer.inserting_before(nodes[-1].next):
        call = outer.call_module(name, tuple(inputs))
        if all("val" in node.meta for node in outputs):
            values = tuple(node.meta["val"] for node in outputs)
            call.meta["val"] = values[0] if is_single else values
        for index, node in enumerate(outputs):
            result = call if is_single else outer.call_function(operator.getitem, (call, index))
            result.meta |= _value_meta(node)
            node.replace_all_uses_with(result, lambda user: user not in members)
    for node in (*reversed(nodes), *subgraphs):
        if not node.users:
            outer.erase_node(node)


def _is_subgraph(module: fx.GraphModule, node: fx.Node) -> bool:
    return node.op == "get_attr" and isinstance(_target_of(module, node), fx.GraphModule)


def _named_like(node: fx.Node, graph: fx.Graph, op: str, target: Any) -> fx.Node:
    made = graph.create_node(op, target, name=node.name, type_expr=node.type)
    made.meta = _value_meta(node)
    return made


def _value_meta(node: fx.Node) -> dict[str, Any]:
    keys = ("val", "example_value", "tensor_meta")
    return {key: node.meta[key] for key in keys if key in node.meta}


def inline_submodules(gm: Holder, where: Predicate | None = None) -> fx.GraphModule:
    """A module in which each call of a GraphModule is replaced by that module's nodes.

    `where` chooses among the `call_module` nodes of `gm`. Without it, calls at any depth are
    inlined. Parameters and buffers are shared with `gm`, which is not changed.
    """
    original = module_of(gm)
    module, copies = graph_modules.editable_copy(original)
    calls = [copies[node] for node in find_nodes(original, where, op="call_module")]
    while calls := [call for call in calls if isinstance(_target_of(module, call), fx.GraphModule)]:
        for call in calls:
            _inline(module, call)
        calls = [] if where else find_nodes(module, op="call_module")
    return _finished(module, original)


def _inline(module: fx.GraphModule, call: fx.Node) -> None:
    graph, callee = module.graph, _target_of(module, call)
    if not graph_modules.runs_only_its_graph(callee):
        raise ValueError(
            f"Cannot inline {call.target}: it has hooks or a calling convention of its own, which "
            "would be lost. Leave it out with `where`."
        )
    bound = inspect.signature(callee.forward).bind(*call.args, **call.kwargs)
    bound.apply_defaults()
    placeholders = callee.graph.find_nodes(op="placeholder")
    made: dict[fx.Node, Any] = dict(zip(placeholders, bound.arguments.values(), strict=True))
    with graph.inserting_before(call):
        for node in callee.graph.nodes:
            if node.op == "output":
                _substitute(call, fx.map_arg(node.args[0], made.__getitem__))
            elif node.op in ("get_attr", "call_module"):
                target = _adopt(module, call, node)
                args, kwargs = fx.map_arg((node.args, node.kwargs), made.__getitem__)
                made[node] = graph.create_node(node.op, target, args, kwargs, node.name, node.type)  # type: ignore[arg-type]
                made[node].meta = dict(node.meta)
            elif node.op == "call_function" and node.target is operator.getitem:
                made[node] = _copy_getitem(graph, node, made)
            elif node.op != "placeholder":
                made[node] = graph.node_copy(node, made.__getitem__)


def _copy_getitem(graph: fx.Graph, node: fx.Node, made: dict[fx.Node, Any]) -> Any:
    """The caller may have passed a container of nodes, which is no node."""
    args: Any = fx.map_arg(node.args, made.__getitem__)
    container, key = args
    if isinstance(container, tuple | list | dict) and type(key) in (int, str):
        return container[key]
    return graph.node_copy(node, made.__getitem__)


def _substitute(node: fx.Node, value: Any) -> None:
    """`value` is a node, a constant or a container of them."""
    for user in list(node.users):
        is_item = user.op == "call_function" and user.target is operator.getitem
        if is_item and isinstance(value, tuple | list | dict) and type(user.args[1]) in (int, str):
            _substitute(user, value[user.args[1]])  # type: ignore[index]
        else:
            user.args, user.kwargs = fx.map_arg(
                (user.args, user.kwargs), lambda each: value if each is node else each
            )
    node.graph.erase_node(node)


def _adopt(module: fx.GraphModule, call: fx.Node, node: fx.Node) -> str:
    """The name in `module` for what a node of the called submodule names."""
    nested, name = f"{call.target}.{node.target}", str(node.target)
    value = operator.attrgetter(nested)(module)
    try:
        return name if operator.attrgetter(name)(module) is value else nested
    except AttributeError:
        return nested


def _target_of(module: fx.GraphModule, node: fx.Node) -> Any:
    return operator.attrgetter(str(node.target))(module)


def _free_names(module: torch.nn.Module, prefix: str) -> Iterator[str]:
    names = (f"{prefix}_{index}" for index in itertools.count())
    return (name for name in names if not hasattr(module, name))


def _finished(module: fx.GraphModule, original: fx.GraphModule) -> fx.GraphModule:
    """Drops the submodules that have been inlined, unless they alone hold something."""

    def roots(graph: fx.Graph) -> set[str]:
        named = (node for node in graph.nodes if node.op in ("get_attr", "call_module"))
        return {str(node.target).partition(".")[0] for node in named}

    called = {str(node.target) for node in original.graph.find_nodes(op="call_module")}
    inlined = {name for name in called - roots(module.graph) if "." not in name}
    inlined -= {str(node.target) for node in find_nodes(module, op="call_module", recurse=True)}
    for name in inlined:
        child = getattr(module, name)
        if isinstance(child, fx.GraphModule):
            delattr(module, name)
            if not _tensor_ids(child) <= _tensor_ids(module):
                module.add_module(name, child)
    module.recompile()
    return module


def _tensor_ids(module: torch.nn.Module) -> set[int]:
    return set(map(id, itertools.chain(module.parameters(), module.buffers())))
