"""Compiles a segment's graph, and undoes a run of it that raises."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from typing import Any

import torch

from magneto._backends import Backend, GraphInput, NeedsConcreteValues
from magneto._errors import report_fault
from magneto._torch import ambient, tensors
from magneto._trace.segment import Segment
from magneto._trace.source import GraphFailed

_UNCOMPILED = "The graph runs uncompiled."


def graph_key(segment: Segment, examples: Sequence[GraphInput]) -> Hashable:
    """Equal for graphs that can share their compiled code."""
    assert segment.graph is not None
    described: list[Any] = []
    for each in examples:
        spec = None
        if isinstance(each.example, torch.Tensor):
            spec = replace(
                tensors.TensorSpec.of(each.example, frozenset(each.dynamic_dims)), cls=None
            )  # type: ignore[arg-type]
        flags = each.requires_grad, each.is_leaf, each.static, each.written, each.is_float
        described.append((spec, flags, tuple(each.dynamic_dims.items())))
    given = [each for each in examples if isinstance(each.example, torch.Tensor)]
    written = tuple(index for index, each in enumerate(given) if each.written)
    sharing = tensors.sharing_pattern(written, *(each.example for each in given)) if written else ()
    return segment.graph.structure(), *described, *sharing, segment.ambient, segment.traits


class GraphRunner:
    def __init__(self, segment: Segment, backend: Backend) -> None:
        assert segment.graph is not None
        self._graph = segment.graph
        self._ambient = segment.ambient
        self._traits = segment.traits
        self._backend_name = backend.name
        self._opens_autocast = any(n.target is ambient.enter_autocast for n in segment.graph.nodes)
        self._compiled: Callable[..., Any]
        self._is_compiled = False
        self._has_run = False
        self._needs_care = True

    def compile(self, backend: Backend, examples: Sequence[GraphInput], may_refuse: bool) -> None:
        """With `may_refuse`, raises NeedsConcreteValues rather than go uncompiled for that cause."""
        try:
            with ambient.for_compiling(self._ambient):
                self._compiled = backend.compile(self._graph.to_fx(), examples)
            self._is_compiled = True
        except Exception as error:
            if may_refuse and isinstance(error, NeedsConcreteValues):
                raise
            report_fault(f"The backend {backend.name} failed", error, _UNCOMPILED)
            self._compiled = self._graph.to_fx().forward

    def __call__(self, *inputs: Any) -> Any:
        rewind = self._save(inputs) if self._needs_care else None
        try:
            return self._compiled(*inputs)
        except Exception as raised:
            error = raised
        return self._recover(error, inputs, rewind)

    def _save(self, inputs: Sequence[Any]) -> Callable[[], None]:
        """On the first run, which may show the backend to be broken, everything is saved."""
        traits, first = self._traits, not self._has_run
        redraws = traits.may_fail and traits.is_random
        copies = [
            (inputs[i], inputs[i].detach().clone())
            for i in (traits.written if first else traits.saved)
        ]
        generators = ambient.save_generators() if first or redraws else None
        details = ambient.autocast_details() if self._opens_autocast else None
        self._has_run = True
        self._needs_care = bool(traits.saved or redraws or self._opens_autocast)

        def rewind() -> None:
            for tensor, copy in copies:
                with torch.inference_mode(tensor.is_inference()):
                    tensor.data.copy_(copy)
            if generators:
                generators()
            if details:
                ambient.set_autocast_details(details)

        rewind.is_whole = len(copies) == len(traits.written)  # type: ignore[attr-defined]
        return rewind

    def _recover(self, error: Exception, inputs: Sequence[Any], rewind: Any) -> Any:
        traits = self._traits
        whole = rewind.is_whole if rewind else not traits.written
        # An error for a value comes before the writes that were not saved. Any other may not.
        if not whole and (not traits.may_fail or isinstance(error, torch.OutOfMemoryError)):
            ambient.restore(self._ambient)
            raise error
        self._undo(error, rewind)
        if not self._is_compiled:
            raise GraphFailed
        plain = self._graph.to_fx().forward
        try:
            outputs = plain(*inputs)
        except Exception as again:
            self._undo(again, rewind)
            raise GraphFailed from None
        self._compiled, self._is_compiled = plain, False
        report_fault(f"Code from the backend {self._backend_name} failed", error, _UNCOMPILED)
        return outputs

    def _undo(self, error: Exception, rewind: Any) -> None:
        error.__traceback__ = None  # its frames hold the intermediates, and any open inference mode
        if rewind:
            rewind()
        ambient.restore(self._ambient)
