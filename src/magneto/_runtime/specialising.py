"""Extra kernels for the sizes that `mark_dynamic(specialize_on=...)` chose, from the same graph."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from magneto._backends import Backend, GraphInput
from magneto._backends.attempt import Compiled
from magneto._runtime import limits
from magneto._runtime.compiling import hand_over
from magneto._runtime.faults import Blame
from magneto._torch import ambient
from magneto._trace.graph import Graph
from magneto._trace.segment import GraphTraits

Sizes = tuple[tuple[int, int], ...]  # positions of int inputs, with their values


class ChosenSizes:
    """Each is compiled when it first turns up."""

    def __init__(
        self,
        graph: Graph,
        traits: GraphTraits,
        state: ambient.Ambient,
        backend: Backend,
        examples: Sequence[GraphInput],
    ) -> None:
        self._graph, self._traits, self._state, self._backend = graph, traits, state, backend
        self._described = [replace(each, example=None) for each in examples]
        self._general: Compiled
        self._kernels: dict[Sizes, Compiled | None] = {(): None}

    def around(self, general: Compiled) -> Compiled:
        self._general = general
        return self._run

    def _run(self, *inputs: Any) -> Any:
        chosen, kernels = self._traits.specialize_on, self._kernels
        sizes = tuple((at, inputs[at]) for at, options in chosen if _is_chosen(inputs[at], options))
        if sizes not in kernels and len(kernels) <= limits.CHOSEN_SIZES:
            kernels[sizes] = self._compile(inputs, dict(sizes))
        return (kernels.get(sizes) or self._general)(*inputs)

    def _compile(self, inputs: Sequence[Any], sizes: dict[int, int]) -> Compiled | None:
        kept = [position for position in range(len(inputs)) if position not in sizes]
        examples, layouts = [], []
        for position in kept:
            value, dims = inputs[position], self._described[position].dynamic_dims
            free = {dim: kept.index(holder) for dim, holder in dims.items() if holder not in sizes}
            if dims and not free:  # nothing else guards the strides of what was a dynamic tensor
                layouts.append((position, value.stride()))
            example = value.detach() if isinstance(value, torch.Tensor) else value
            examples.append(replace(self._described[position], example=example, dynamic_dims=free))
        constants = {self._graph.inputs[position]: size for position, size in sizes.items()}
        graph, state, backend = self._graph, self._state, self._backend
        try:
            made = hand_over(graph, self._traits, state, backend, examples, constants)
            made.meanwhile = partial(self._run_general, sizes)
            made.start(examples)
        except Exception as error:
            self._kernels[tuple(sizes.items())] = None  # also if the report raises
            what, blame = (
                f"The backend {backend.name} failed",
                Blame(partial(graph.to_fx, constants), state, backend),
            )
            blame.failed(what, error, "The general kernels run.", lambda: examples)
            return None

        def run(*values: Any) -> Any:
            if any(values[position].stride() != strides for position, strides in layouts):
                return self._general(*values)
            return made.run(*[values[position] for position in kept])

        return run

    def _run_general(self, sizes: dict[int, int], *others: Any) -> Any:
        inputs = list(others)
        for position, size in sorted(sizes.items()):
            inputs.insert(position, size)
        return self._general(*inputs)


def _is_chosen(size: int, options: tuple[Any, ...]) -> bool:
    return any(option(size) if callable(option) else option == size for option in options)
