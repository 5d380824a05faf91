"""Extra kernels for the sizes that `mark_dynamic(specialize_on=...)` chose, from the same graph."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch

from magneto._backends import Backend, GraphInput
from magneto._errors import report_fault
from magneto._runtime import limits
from magneto._torch import ambient
from magneto._trace.graph import Graph

Compiled = Callable[..., Any]
Sizes = tuple[tuple[int, int], ...]  # positions of int inputs, with their values


def with_chosen_sizes(
    general: Compiled,
    graph: Graph,
    backend: Backend,
    examples: Sequence[GraphInput],
    chosen: tuple[tuple[int, tuple[Any, ...]], ...],
) -> Compiled:
    """Each is compiled when its size first turns up."""
    described = [replace(each, example=None) for each in examples]
    kernels: dict[Sizes, Compiled] = {(): general}

    def run(*inputs: Any) -> Any:
        sizes = tuple((at, inputs[at]) for at, options in chosen if _is_chosen(inputs[at], options))
        if sizes not in kernels:
            if len(kernels) > limits.CHOSEN_SIZES:
                return general(*inputs)
            try:
                kernels[sizes] = _compile(general, graph, backend, described, inputs, dict(sizes))
            except Exception as error:
                kernels[sizes] = general
                report_fault(
                    f"The backend {backend.name} failed", error, "The general kernels run."
                )
        return kernels[sizes](*inputs)

    return run


def _is_chosen(size: int, options: tuple[Any, ...]) -> bool:
    return any(option(size) if callable(option) else option == size for option in options)


def _compile(
    general: Compiled,
    graph: Graph,
    backend: Backend,
    described: list[GraphInput],
    inputs: Sequence[Any],
    sizes: dict[int, int],
) -> Compiled:
    kept = [position for position in range(len(inputs)) if position not in sizes]
    examples, layouts = [], []
    for position in kept:
        value, dims = inputs[position], described[position].dynamic_dims
        free = {dim: kept.index(holder) for dim, holder in dims.items() if holder not in sizes}
        if dims and not free:  # nothing else guards the strides of what was a dynamic tensor
            layouts.append((position, value.stride()))
        example = value.detach() if isinstance(value, torch.Tensor) else value
        examples.append(replace(described[position], example=example, dynamic_dims=free))
    with ambient.for_compiling(ambient.Ambient(*ambient.current())):
        constants = {graph.inputs[position]: size for position, size in sizes.items()}
        compiled = backend.compile(graph.to_fx(constants), examples)

    def run(*values: Any) -> Any:
        if any(values[position].stride() != strides for position, strides in layouts):
            return general(*values)
        return compiled(*[values[position] for position in kept])

    return run
