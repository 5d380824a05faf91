"""Turns marked calls that do the same work into calls of one subgraph, which is compiled once."""

from __future__ import annotations

import operator
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from torch.fx import Graph, GraphModule, Node

from magneto._backends.attempt import Compiled
from magneto._backends.isolation import isolated
from magneto._backends.region_uses import Use, find_uses
from magneto._backends.variants import SavedGraph
from magneto._errors import report_fault
from magneto._torch import ambient, aot, subgraphs


def compile_with_regions(
    compiler: Callable[[GraphModule], Compiled], gm: GraphModule, fakes: Sequence[Any]
) -> Compiled:
    """Call it in the tracing context that the fakes belong to."""
    try:
        with isolated(()):
            if (outlined := outline(gm, fakes)) is not None:
                aot.mark_inputs(outlined, fakes, ())
                with subgraphs.compiling_subgraphs():
                    return compiler(outlined)
    except Exception as error:
        compiled = compiler(gm)  # If this fails too, the marks were not at fault.
        report_fault(
            "A nested_compile_region could not be compiled on its own",
            error,
            "Each of its calls is compiled in place.",
        )
        return compiled
    return compiler(gm)


def outline(gm: GraphModule, fakes: Sequence[Any]) -> GraphModule | None:
    """A new graph, or None if no work repeats. `gm` is left as it is."""
    gm = SavedGraph(gm).rebuild()
    groups: dict[Hashable, list[Use]] = {}
    for use in find_uses(gm, fakes):
        groups.setdefault(use.key, []).append(use)
    repeated = [uses for uses in groups.values() if len(uses) > 1]
    if not repeated:
        return None
    names = [f"region_{number}" for number in range(len(repeated))]
    for name, uses in zip(names, repeated, strict=True):
        gm.add_submodule(name, _subgraph(uses[0]))
    replaced: dict[Node, Node] = {}
    for name, uses in zip(names, repeated, strict=True):
        for use in uses:
            replaced |= _add_call(gm.graph, name, use)
    for result, replacement in replaced.items():
        result.replace_all_uses_with(replacement)
    for node in [node for uses in repeated for use in uses for node in reversed(use.nodes)]:
        gm.graph.erase_node(node)
    gm.recompile()
    return gm


def _subgraph(use: Use) -> GraphModule:
    graph = Graph()
    made: dict[Node, Any] = dict(use.constants)
    made |= {node: graph.placeholder(f"operand{at}") for at, node in enumerate(use.operands)}
    with _autocast(graph, use.autocast, enabled=True):
        for node in use.nodes:
            made[node] = graph.node_copy(node, made.__getitem__)
    graph.output(tuple(made[node] for node in use.results))
    return GraphModule({}, graph)


def _add_call(graph: Graph, name: str, use: Use) -> dict[Node, Node]:
    """Returns what stands for each of the use's results."""
    results = {}
    with graph.inserting_before(use.nodes[-1].next):
        with _autocast(graph, use.autocast, enabled=False):
            arguments: Any = graph.get_attr(name), name, *use.operands
            call = graph.call_function(subgraphs.invoke_subgraph, arguments)
        for index, node in enumerate(use.results):
            results[node] = graph.call_function(operator.getitem, (call, index))
            if node in use.without_history:  # Older releases give every result one.
                results[node] = graph.call_method("detach", (results[node],))
    return results


@contextmanager
def _autocast(graph: Graph, state: ambient.Autocast, *, enabled: bool) -> Iterator[None]:
    """Autocast moves inside the subgraph, or the operator would apply it to the backward too.

    Its cache of weights is off, since that would carry tensors from one trace into another.
    """
    blocks = [
        graph.call_function(ambient.enter_autocast, (device, dtype, enabled, False))
        for device, dtype in state
    ]
    yield
    for block in reversed(blocks):
        graph.call_function(ambient.exit_autocast, (block,))
