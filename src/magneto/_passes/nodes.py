"""Finds and replaces the nodes of a graph."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import Any

from torch import fx
from torch.export import ExportedProgram

Holder = fx.GraphModule | ExportedProgram
Predicate = Callable[[fx.Node], object]

_OPS = ("placeholder", "get_attr", "call_function", "call_method", "call_module", "output")


def module_of(gm: Holder) -> fx.GraphModule:
    module = gm.graph_module if isinstance(gm, ExportedProgram) else gm
    if not isinstance(module, fx.GraphModule):
        raise TypeError(f"Expected a GraphModule or an ExportedProgram, not a {type(gm).__name__}.")
    return module


def find_nodes(
    gm: Holder,
    where: Predicate | None = None,
    *,
    op: str | None = None,
    target: Any = None,
    recurse: bool = False,
) -> list[fx.Node]:
    """The nodes that meet every condition given, in the graph's order.

    A `target` such as `torch.ops.aten.add` matches all its overloads. With `recurse`, the nodes
    of submodules and of subgraphs, such as the arms of a `cond`, follow.
    """
    if op is not None and op not in _OPS:
        raise ValueError(f"op must be one of {', '.join(_OPS)}, not {op!r}.")
    if where is not None and (not callable(where) or _is_from_torch(where)):
        raise TypeError(f"where must be a function of a node. Did you mean target={where!r}?")
    root = module_of(gm)
    return [
        node
        for module in (root.modules() if recurse else [root])
        if isinstance(module, fx.GraphModule)
        for node in module.graph.nodes
        if op in (None, node.op)
        and (
            target is None or target in (node.target, getattr(node.target, "overloadpacket", None))
        )
        and (where is None or where(node))
    ]


def _is_from_torch(function: Any) -> bool:
    module = getattr(function, "__module__", None) or ""
    return module.partition(".")[0] == "torch" and not module.startswith("torch.fx")


def count_nodes(
    gm: Holder,
    where: Predicate | None = None,
    *,
    op: str | None = None,
    target: Any = None,
    recurse: bool = False,
) -> int:
    """How many nodes `find_nodes` gives."""
    return len(find_nodes(gm, where, op=op, target=target, recurse=recurse))


def replace_node(gm: Holder, old: fx.Node, new: fx.Node) -> None:
    """Makes the users of `old` use `new`, in place, and recompiles.

    `old` is erased, unless it is a placeholder or `new` is computed from it. `new` gets the
    metadata that it lacks, and a program's signature follows.
    """
    root = module_of(gm)
    for name, node in (("old", old), ("new", new)):
        if not isinstance(node, fx.Node):
            raise TypeError(f"{name} must be a torch.fx.Node, not a {type(node).__name__}.")
    graphs = (each for each in root.modules() if isinstance(each, fx.GraphModule))
    owner = next((each for each in graphs if each.graph is old.graph), None)
    order = {node: at for at, node in enumerate(old.graph.nodes)}
    if owner is None or old not in order or new not in order:
        raise ValueError(f"{old} and {new} must be in one graph of this module, and not erased.")
    if "output" in (old.op, new.op):
        raise ValueError("The output node has no value. To change the result, set its args.")
    if old is new:
        return
    sources = _sources_of(new)
    users = [user for user in old.users if user not in sources]
    if early := [user for user in users if order[user] < order[new]]:
        raise ValueError(
            f"{early[0]} uses {old} before {new} is computed. "
            "Make the new node under `graph.inserting_after(old)`."
        )
    for user in users:
        user.replace_input_with(old, new)
    if new.op not in ("placeholder", "get_attr"):
        new.meta = old.meta | new.meta
    if not old.users and old.op != "placeholder":
        owner.graph.erase_node(old)
    if isinstance(gm, ExportedProgram) and owner is root:
        _rename_in_signatures(gm, old, new)
    owner.recompile()


def _sources_of(node: fx.Node) -> set[fx.Node]:
    found, pending = {node}, [node]
    while pending:
        unseen = set(pending.pop().all_input_nodes) - found
        found |= unseen
        pending += unseen
    return found


def _rename_in_signatures(program: ExportedProgram, old: fx.Node, new: fx.Node) -> None:
    def renamed(argument: Any) -> Any:
        is_old = argument.name == old.name
        return dataclasses.replace(argument, name=new.name) if is_old else argument

    for spec in program.graph_signature.output_specs:
        spec.arg = renamed(spec.arg)
    for entry in program.module_call_graph:
        if entry.signature and entry.fqn:
            entry.signature.inputs = list(map(renamed, entry.signature.inputs))
            entry.signature.outputs = list(map(renamed, entry.signature.outputs))
