"""Makes the graph that the user gets: of torch-level calls, or of ATen operators."""

from __future__ import annotations

import operator
import re
from collections.abc import Sequence
from typing import Any

import torch
from torch import fx

from magneto._capture.survey import Survey, tensors_of
from magneto._export.forms import Leaf
from magneto._export.numbers import assume
from magneto._export.translation import Captured
from magneto._torch import ambient, export_symbols, tensors

_NUMBERS = (int, float, torch.SymInt, torch.SymFloat, torch.SymBool)
_OWN_META = ("line", "is_tensor", "is_asserted")


def torch_level(
    captured: Captured, survey: Survey, leaves: Sequence[Leaf]
) -> tuple[fx.GraphModule, list[fx.Node]]:
    """Also the nodes of the recording that have become constants.

    What was assumed of the inputs' sizes is checked before the graph, so it has no node.
    """
    graph, folded = fx.Graph(), []
    made: dict[fx.Node, Any] = dict(
        zip(captured.graph.find_nodes(op="placeholder"), _inputs(graph, leaves), strict=True)
    )
    for node in captured.graph.nodes:
        value, is_known = survey.values.get(node), node not in survey.by_values
        if node.target is assume and is_known:
            continue
        if node.op == "output":
            graph.output(list(fx.map_arg(node.args[0], made.__getitem__)))
            continue
        if node.op != "placeholder":
            if is_known and type(constant := export_symbols.expression(value)) in (int, bool):
                if _is_arithmetic(node, survey):
                    made[node] = constant
                    folded.append(node)
                    continue
            made[node] = _copy(graph, node, made)
        if value is not None or node.op == "placeholder":
            made[node].meta["val"] = value
    return _module(captured.root, graph), folded


def _is_arithmetic(node: fx.Node, survey: Survey) -> bool:
    operands = (survey.values[each] for each in node.all_input_nodes)
    return node.target == "size" or all(isinstance(each, _NUMBERS) for each in operands)


def _copy(graph: fx.Graph, node: fx.Node, made: dict[fx.Node, Any]) -> fx.Node:
    args, kwargs = fx.map_arg((node.args, node.kwargs), made.__getitem__)
    target = tensors.assert_number if node.target is assume else node.target
    copy = graph.create_node(node.op, target, args, kwargs)  # type: ignore[arg-type]
    copy.meta = dict(node.meta)
    if node.op != "get_attr":
        copy.meta.setdefault("source_fn_stack", [(copy.name, target)])
        if (line := node.meta.get("line")) and "stack_trace" not in copy.meta:
            copy.meta["stack_trace"] = f"{line}\n"
    return copy


def trace(survey: Survey, table: Any, pre_dispatch: bool) -> fx.GraphModule:
    """The model's tensors are traced as inputs, so that they can get their names back."""
    names, inputs, traced_at = list(survey.state), survey.inputs, _traced_positions(survey)

    def forward(*values: Any) -> Any:
        survey.state = dict(zip(names, values, strict=False))
        given = dict(zip(traced_at, values[len(names) :], strict=True))
        return list(survey.prove([given.get(at, each) for at, each in enumerate(inputs)]))

    values = [*survey.state.values(), *map(inputs.__getitem__, traced_at)]
    return survey.fakes.trace(forward, values, table, pre_dispatch)


def _traced_positions(survey: Survey) -> list[int]:
    kinds = torch.Tensor, torch.SymInt
    return [at for at, each in enumerate(survey.inputs) if isinstance(each, kinds)]


def aten_level(
    captured: Captured, survey: Survey, leaves: Sequence[Leaf], traced: fx.GraphModule
) -> fx.GraphModule:
    names, inputs, traced_at = list(survey.state), survey.inputs, _traced_positions(survey)
    graph = fx.Graph()
    placeholders = _inputs(graph, leaves)
    for placeholder, value in zip(placeholders, inputs, strict=True):
        placeholder.meta["val"] = value
    sources = [graph.create_node("get_attr", name) for name in names]
    sources += map(placeholders.__getitem__, traced_at)
    made = dict(zip(traced.graph.find_nodes(op="placeholder"), sources, strict=True))
    for node, source in made.items():
        source.meta["val"] = node.meta.get("val")
    held: dict[str, Any] = dict(tensors_of(captured))
    for node in traced.graph.nodes:
        if node.op == "get_attr":
            name = str(node.target)
            while hasattr(captured.root, name):
                name += "_"
            held[name] = operator.attrgetter(str(node.target))(traced)
            made[node] = graph.create_node("get_attr", name)
            made[node].meta = dict(node.meta)
        elif node.op != "placeholder":
            made[node] = graph.node_copy(node, made.__getitem__)
    return _module(captured.root, graph, held)


def _inputs(graph: fx.Graph, leaves: Sequence[Leaf]) -> list[fx.Node]:
    names = ("_".join(re.findall(r"[A-Za-z0-9_]+", leaf.path)) for leaf in leaves)
    nodes = [graph.placeholder(name if name not in ("", "self") else "arg") for name in names]
    for node in nodes:
        node.target = node.name
    return nodes


def _module(root: torch.nn.Module, graph: fx.Graph, held: Any = None) -> fx.GraphModule:
    for node in reversed(graph.nodes):
        if not node.users and _is_idle(node):
            graph.erase_node(node)
    _restore_callers_grad_mode(graph)
    module = fx.GraphModule(root if held is None else held, graph)
    for each in module.modules():
        for node in each.graph.nodes if isinstance(each, fx.GraphModule) else ():
            node.meta = {key: value for key, value in node.meta.items() if key not in _OWN_META}
    persistent = root.state_dict(keep_vars=True)
    for name, buffer in list(module.named_buffers(remove_duplicate=False)):
        path, _, key = name.rpartition(".")
        module.get_submodule(path).register_buffer(key, buffer, persistent=name in persistent)
    return module


def _is_idle(node: fx.Node) -> bool:
    """Arithmetic that only an assumption needed, and what autograd saved while it was traced."""
    if node.op == "placeholder" or node.meta.get("unbacked_bindings"):
        return False
    return (
        isinstance(node.meta.get("val"), _NUMBERS) or node.target is torch.ops.aten.detach.default
    )


def _restore_callers_grad_mode(graph: fx.Graph) -> None:
    """The end of a `no_grad` block goes back to the caller's mode, and not to the example's."""
    switches = graph.find_nodes(op="call_function", target=ambient.set_grad_enabled)
    if switches:
        with graph.inserting_before(switches[0]):
            callers = graph.call_function(torch.is_grad_enabled)
        for switch in switches:
            if switch.args[0] is torch.is_grad_enabled():
                switch.args = (callers,)
