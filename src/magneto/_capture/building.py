"""Records a call, and puts the graph, its checks and its signature together."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import fx

from magneto._capture import conventions, graphs
from magneto._capture.guards import Checks, Guard
from magneto._capture.survey import Survey
from magneto._errors import ExportError
from magneto._export import dims, program, recording
from magneto._export.calls import Call
from magneto._export.dims import Axis, Demand, Root, Rule
from magneto._export.forms import Form, Kind, Leaf
from magneto._export.translation import Captured
from magneto._torch import capture_tracing as tracing
from magneto._torch import marks


class CaptureResult(NamedTuple):
    graph_module: fx.GraphModule
    guards: list[Guard]


def capture(
    function: Any,
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    *,
    aten_graph: bool,
    pre_dispatch: bool,
    decomposition_table: Any,
    dynamic_shapes: Any,
    is_static: bool,
    same_signature: bool,
) -> CaptureResult:
    program.refuse_torchscript(function)
    args, kwargs = _without_symbols(args, kwargs)
    call = Call(function, args, kwargs)
    example = call.leaves(args, kwargs)
    if dynamic_shapes is None:
        rules = _default_rules(example, is_static)
    else:
        rules = dims.declared(dynamic_shapes, call, example)
    captured, leaves = _record(function, call, example, rules)
    with tracing.Fakes().running() as fakes:
        survey = Survey(captured, rules, leaves, fakes)
        if aten_graph:
            relied_on = [node for node in captured.graph.nodes if node.op != "output"]
            traced = graphs.trace(survey, decomposition_table, pre_dispatch)
        else:
            survey.prove(survey.inputs)
    if aten_graph:
        module = graphs.aten_level(captured, survey, leaves, traced)
    else:
        module, relied_on = graphs.torch_level(captured, survey, leaves)
    checks = Checks(captured, rules, leaves, survey, relied_on, aten_graph)
    checks.may_copy_inputs = not tracing.writes_or_reads_memory(module)
    try:
        checks.check(example)
    except ValueError as error:
        raise ExportError(
            f"Cannot capture: one graph cannot serve the example along with other sizes. {error}\n"
            "Leave that size static, or change the code."
        ) from None
    if same_signature:
        module.graph.set_codegen(conventions.SameSignature(checks, function, call, captured.result))
    else:
        module.graph.set_codegen(conventions.Flat(checks, leaves, _flatten(module.graph)))
    module.recompile()
    return CaptureResult(module, checks.guards())


def _without_symbols(args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    given = tuple(map(tracing.known, args)), {k: tracing.known(v) for k, v in kwargs.items()}
    form = Form.of(given)
    values = [leaf.value for leaf in form.leaves(given)]
    plain = list(map(tracing.without_symbols, values))
    is_same = all(a is b for a, b in zip(values, plain, strict=True))
    return given if is_same else form.rebuilt(iter(plain))


def _default_rules(leaves: Sequence[Leaf], is_static: bool) -> dims.Rules:
    rules: dims.Rules = {}
    for index, leaf in enumerate(leaves):
        tensor = leaf.value
        if not isinstance(tensor, torch.Tensor) or not tracing.is_plain(tensor):
            continue
        is_weight = isinstance(tensor, torch.nn.Parameter) or Kind.MODULE in dict(leaf.route)
        default = marks.Mark(marks.STATIC if is_static or is_weight else marks.MAYBE_DYNAMIC)
        marked = marks.marks_of(tensor)
        for dim, size in enumerate(tensor.shape):
            mark, axis = marked.get(dim, default), Axis(index, dim)
            if mark.kind == marks.DYNAMIC:
                rules[axis] = Rule(Root(axis.name(leaves), Demand.VARIES, mark.min or 0, mark.max))
            elif mark.kind == marks.MAYBE_DYNAMIC and size >= dims.SMALLEST_TRACED:
                rules[axis] = Rule(Root(axis.name(leaves), Demand.NONE))
    return rules


def _record(
    function: Any, call: Call, example: Sequence[Leaf], rules: dims.Rules
) -> tuple[Captured, list[Leaf]]:
    """A tensor that is passed twice counts as two, unless the code asks whether they are one."""
    given, merged = [leaf.value for leaf in example], dict[int, int]()

    def copies() -> list[Any]:
        values = dims.traceable(rules, given)
        return [values[merged.get(index, index)] for index in range(len(values))]

    captured = recording.capture(function, call, copies(), rules)
    if any(given[a] is given[b] for a, b in captured.compared):
        firsts = {id(value): index for index, value in reversed(list(enumerate(given)))}
        merged = {at: firsts[id(e)] for at, e in enumerate(given) if isinstance(e, torch.Tensor)}
        captured = recording.capture(function, call, copies(), rules)
        captured.compared |= {(first, at) for at, first in merged.items() if at != first}
    values = copies()
    return captured, [leaf._replace(value=v) for leaf, v in zip(example, values, strict=True)]


def _flatten(graph: fx.Graph) -> list[int]:
    """Drops the placeholders of constants. Gives the positions of the others."""
    taken = []
    for index, node in enumerate(graph.find_nodes(op="placeholder")):
        if isinstance(node.meta["val"], torch.Tensor | torch.SymInt):
            taken.append(index)
        else:
            graph.erase_node(node)
    output = graph.output_node()
    output.args = (tuple(output.args[0]),)  # type: ignore[arg-type]
    return taken
