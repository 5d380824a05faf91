"""`verify=True`: checks each run of a graph, and gives eager's results if it is wrong."""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence
from typing import Any

import torch

from magneto._backends import Backend
from magneto._backends.attempt import Compiled
from magneto._debug.comparing import Comparison, Difference, Undecidable, draws_as_eager
from magneto._debug.outcomes import GRADIENT, RESULT, Part, outcome_of, sandbox
from magneto._debug.snapshots import Snapshot
from magneto._errors import report_fault, warn_once
from magneto._torch import ambient, backward
from magneto._torch.dispatch import is_wrapper_subclass
from magneto._trace.graph import Graph, Node, Scope, map_nodes
from magneto._trace.naming import describe
from magneto._trace.segment import GraphTraits

_LIBRARIES = tuple(
    folder + os.sep
    for folder in (os.path.dirname(torch.__file__), os.path.dirname(os.path.dirname(__file__)))
)
_CALLING_BACK = ("magneto._torch.hook_operators", "magneto._torch.custom_backward")

# It is told the difference, in words too, and gets the inputs as they were before the run.
OnDifference = Callable[[Difference, str, Snapshot], None]


def looks_past_inputs(graph: Graph) -> bool:
    targets = (str(node.target) for node in graph.all_nodes())
    return any("as_strided" in target or "storage" in target for target in targets)


class Verifier:
    """The program's own run is the one that is judged, whichever tier or variant serves it."""

    def __init__(
        self,
        graph: Graph,
        traits: GraphTraits,
        state: ambient.Ambient,
        backend: Backend,
        on_difference: OnDifference,
    ) -> None:
        self._graph, self._traits, self._on_difference = graph, traits, on_difference
        self._same_draws = draws_as_eager(backend)
        self._plain: Compiled = graph.to_fx().forward
        self._whole = looks_past_inputs(graph)
        self._obstacle = _obstacle(graph, traits, state)

    def around(self, compiled: Compiled) -> Compiled:
        return lambda *inputs: self._run(compiled, inputs)

    def _run(self, compiled: Compiled, inputs: Sequence[Any]) -> Sequence[Any]:
        if obstacle := self._obstacle or _obstacle_now(inputs):
            self._pass_over(obstacle)
            return compiled(*inputs)
        error: BaseException | None = None
        try:
            with sandbox():
                snapshot = Snapshot(inputs, self._traits.written, self._whole)
                is_random = self._traits.is_random
                comparison = Comparison(self._plain, snapshot, is_random, self._same_draws)
        except Exception as raised:
            error = raised
        if error is not None:
            outputs = compiled(*inputs)  # most often, it raises the program's own error too
            if type(error) is Undecidable:
                self._pass_over(f"uncompiled, it raises {error.__cause__!r:.300}")
            elif isinstance(error, Exception):
                _report(error)
            return outputs

        difference = None
        if comparison.needs_rehearsal:
            with sandbox():
                difference = comparison.rehearse(compiled)
        if difference is None:
            outputs = compiled(*inputs)
            if (difference := _judge(comparison, outputs, inputs)) is None:
                return outputs
            del outputs
        with sandbox():
            snapshot.restore()
            comparison.rewind()
        outputs = self._plain(*inputs)
        if _judge(comparison, outputs, inputs):
            self._obstacle = "two uncompiled runs of it differ"
            self._pass_over(self._obstacle)
        else:
            self._on_difference(difference, self._in_words(difference), snapshot)
        return outputs

    def _pass_over(self, obstacle: str) -> None:
        place = _place(self._graph.nodes[-1:])
        message = f"verify=True does not check the graph that ends at {place}: {obstacle}."
        warn_once(("unchecked", obstacle), message)

    def _in_words(self, difference: Difference) -> str:
        name, nodes = self._name_and_nodes(difference.part)
        return f"{name} {difference.text}. It comes from {_place(nodes)}"

    def _name_and_nodes(self, part: Part) -> tuple[str, list[Node]]:
        graph = self._graph
        if part.kind == RESULT:
            return str(part), [*graph.outputs[part.position :][:1], *graph.nodes[::-1]]
        source = graph.inputs[part.position]
        users = [node for node in graph.nodes if source in _operands(node)]
        name = describe(source.target)
        if part.kind == GRADIENT:
            return f"the gradient of {name}", users
        return f"after the graph, {name}", users[::-1]


def _judge(
    comparison: Comparison, outputs: Sequence[Any], inputs: Sequence[Any]
) -> Difference | None:
    try:
        with sandbox():
            return comparison.difference(outcome_of(outputs, inputs), comparison.drew_alike())
    except Exception as fault:
        _report(fault)
        return None


def _report(fault: Exception) -> None:
    report_fault("Magneto failed to verify a graph", fault, "This run of it is not checked.")


def _obstacle(graph: Graph, traits: GraphTraits, state: ambient.Ambient) -> str | None:
    """Why the graph may not be run on copies."""
    targets = [node.target for node in graph.all_nodes()]
    if traits.communicates:
        return "it communicates with other ranks, and so must run exactly once"
    if state.forward_ad_level >= 0:
        return "its inputs may have tangents, which copies would lack"
    goes_back = any(
        each is backward.gradients or each is backward.leaf_gradients for each in targets
    )
    if goes_back and any(getattr(each, "__module__", None) in _CALLING_BACK for each in targets):
        return "its backward pass calls your Python, which must run once"
    return None


def _obstacle_now(inputs: Sequence[Any]) -> str | None:
    if any(map(is_wrapper_subclass, inputs)):
        return "an input is a tensor subclass, whose Python must run once"
    if torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing():
        return "it runs while a CUDA graph is captured"
    return None


def _operands(node: Node) -> list[Node]:
    found: list[Node] = []
    map_nodes((node.args, node.kwargs), found.append)
    return found


def _place(nodes: list[Node]) -> str:
    """The user's innermost line, for the first of the nodes that has a line."""
    innermost = scope = next((node.scope for node in nodes if node.scope), None)
    while scope and scope.filename.startswith(_LIBRARIES):
        scope = scope.caller
    found: Scope | None = scope or innermost
    return f"{found.filename}:{found.line}" if found else "an unknown line"
