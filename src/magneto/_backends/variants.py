"""Compiles a graph, and compiles it again for calls that break what the backend assumed."""

from __future__ import annotations

import copy
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

from torch.fx import GraphModule

from magneto._backends.attempt import (
    Attempt,
    Compiled,
    Compiler,
    NeedsConcreteValues,
    Variant,
    call_backend,
    is_symbolic,
    predicate,
)
from magneto._backends.inputs import GraphInput, placeholders, with_examples
from magneto._backends.isolation import compile_lock
from magneto._errors import report_fault

MAX_VARIANTS = 8


class SavedGraph:
    """A graph as it was before a backend could change it."""

    def __init__(self, gm: GraphModule) -> None:
        self.graph = copy.deepcopy(gm.graph)
        self._attributes = {
            node.target: _attribute(gm, node.target)
            for node in gm.graph.nodes
            if node.op in ("get_attr", "call_module")
        }

    def rebuild(self) -> GraphModule:
        attributes = {
            name: held.rebuild() if isinstance(held, SavedGraph) else held
            for name, held in self._attributes.items()
        }
        return GraphModule(attributes, copy.deepcopy(self.graph))

    @cached_property
    def forward(self) -> Compiled:
        return self.rebuild().forward


def _attribute(owner: Any, path: str) -> Any:
    for name in path.split("."):
        owner = getattr(owner, name)
    return SavedGraph(owner) if isinstance(owner, GraphModule) else owner


def may_vary(inputs: Sequence[GraphInput]) -> bool:
    """Whether what is compiled for one call may not suit the next."""
    return is_symbolic(inputs) or any(described.is_float for described in inputs)


def compile_graph(
    compiler: Compiler, gm: GraphModule, inputs: Sequence[GraphInput], *, may_run_examples: bool
) -> Compiled:
    if may_vary(inputs):
        return _Variants(compiler, gm, inputs, may_run_examples).entry(gm, inputs)
    return call_backend(compiler, gm, inputs, Attempt(), may_run_examples=may_run_examples).compiled


class _Variants:
    def __init__(
        self, compiler: Compiler, gm: GraphModule, inputs: Sequence[GraphInput], may_run: bool
    ) -> None:
        self._compiler = compiler
        self._may_run_examples = may_run
        self._graph = SavedGraph(gm)
        self._inputs = [replace(described, example=None) for described in inputs]
        self._variants: list[tuple[Any, Compiled]] = []
        self._attempts_left = MAX_VARIANTS - 1

    def entry(self, gm: GraphModule, inputs: Sequence[GraphInput]) -> Compiled:
        first = self._compile(gm, inputs)
        if (first_accepts := predicate(first.conditions)) is None:
            return first.compiled
        variants = self._variants
        variants.append((first_accepts, first.compiled))

        def run(*args: Any) -> Sequence[Any]:
            for accepts, compiled in variants:
                if accepts(args):
                    return compiled(*args)
            return self._add_variant(args)(*args)

        return run

    def _add_variant(self, args: Sequence[Any]) -> Compiled:
        if not self._attempts_left:
            return self._graph.forward
        with compile_lock():
            for accepts, compiled in self._variants:  # Another thread may have just added it.
                if accepts(args):
                    return compiled
            if not self._attempts_left:
                return self._graph.forward
            self._attempts_left -= 1
            inputs = with_examples(self._inputs, args)
            try:
                variant = self._compile(self._graph.rebuild(), inputs)
            except Exception as error:
                self._attempts_left = 0
                report_fault(
                    "The backend failed to compile a graph for new sizes or numbers",
                    error,
                    "Such calls run the graph uncompiled.",
                )
                return self._graph.forward
            accepts = predicate(variant.conditions) or (lambda args: True)
            self._variants.append((accepts, variant.compiled))
            return variant.compiled

    def _compile(self, gm: GraphModule, inputs: Sequence[GraphInput]) -> Variant:
        rebuild, may_run = self._graph.rebuild, self._may_run_examples
        return compile_variant(self._compiler, gm, rebuild, inputs, may_run)


def compile_variant(
    compiler: Compiler,
    gm: GraphModule,
    rebuild: Callable[[], GraphModule],
    inputs: Sequence[GraphInput],
    may_run: bool,
) -> Variant:
    """A backend that cannot take floats as inputs gets a rebuilt graph, with their values."""
    attempt = Attempt()
    floats = {index for index, described in enumerate(inputs) if described.is_float}
    try:
        return call_backend(compiler, gm, inputs, attempt, may_run_examples=may_run)
    except NeedsConcreteValues:
        if not floats or attempt.floats_were_rewritten:
            raise
    from magneto._backends.floats import replace_by_constant

    gm = rebuild()
    nodes = placeholders(gm)
    for index in floats:
        for item in list(nodes[index].users):
            replace_by_constant(item, inputs[index].example.item())
    gm.recompile()
    return call_backend(compiler, gm, inputs, Attempt(floats), may_run_examples=may_run)
