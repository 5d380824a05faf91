"""Runs a graph whole, or in the pieces that suit the wrapper which it is called under."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from typing import Any

from magneto._backends import GraphInput, NeedsConcreteValues
from magneto._backends.attempt import Compiled
from magneto._backends.inputs import with_examples
from magneto._backends.isolation import compile_lock
from magneto._errors import report_fault
from magneto._runtime.buckets import cutting
from magneto._runtime.buckets.pieces import Compile, Pieces
from magneto._runtime.graph_keys import content_key
from magneto._torch import tensors
from magneto._torch.distributed.data_parallel import Buckets, active_buckets
from magneto._trace.graph import Graph


class ByBuckets:
    """Compiles each form of the graph when it is first needed."""

    def __init__(
        self, graph: Graph, inputs: Sequence[GraphInput], name: str, compile: Compile
    ) -> None:
        self._graph, self._backend_name, self._compile = graph, name, compile
        self._inputs = [replace(each, example=None) for each in inputs]
        self._forms: dict[Buckets | None, Compiled] = {}
        self._compiled: dict[Hashable, Compiled] = {}  # like pieces are compiled once
        self.run: Compiled = self._run
        self.meanwhile: Compiled | None = None
        self.on_change: Callable[[bool], None] = lambda is_untried: None
        self.on_refusal: Callable[[], None] | None = None

    def start(self, inputs: Sequence[GraphInput]) -> None:
        self._form_for(active_buckets(), inputs)

    def put_off(self) -> None:
        """In place of `start`. The first call makes what it needs."""

    def stop(self) -> None:
        self._forms.clear()
        self._compiled.clear()

    def _run(self, *args: Any) -> Sequence[Any]:
        buckets = active_buckets()
        form = self._forms.get(buckets)
        return (form or self._form_for(buckets, with_examples(self._inputs, args)))(*args)

    def _form_for(self, buckets: Buckets | None, inputs: Sequence[GraphInput]) -> Compiled:
        with tensors.no_overrides():
            pieces = cutting.cut(self._graph, inputs, buckets.caps) if buckets else []
        if buckets and (len(pieces) > 1 or buckets.is_static):
            form = Pieces(self._graph, self._inputs, pieces, self._compile_once, buckets).run
        else:
            form = self._compile_once(self._graph, list(inputs))
        self._forms[buckets] = form
        return form

    def _compile_once(self, graph: Graph, inputs: list[GraphInput]) -> Compiled:
        with compile_lock():
            if (key := content_key(graph, inputs)) not in self._compiled:
                self._compiled[key] = self._compile_or_report(graph, inputs)
                self.on_change(True)
            return self._compiled[key]

    def _compile_or_report(self, graph: Graph, inputs: list[GraphInput]) -> Compiled:
        try:
            return self._compile(graph, inputs)
        except Exception as error:
            if self.on_refusal and isinstance(error, NeedsConcreteValues):
                self.on_refusal()
            else:
                what = f"The backend {self._backend_name} failed"
                report_fault(what, error, "The graph runs uncompiled.")
        return graph.to_fx().forward
