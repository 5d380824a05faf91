"""Gradients of gradients. A compiled backward has no derivative, so when the user asks for
`create_graph=True` the graph runs again uncompiled and its gradients take the others' place.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor

from magneto._backends.attempt import current_attempt
from magneto._backends.inputs import GraphInput
from magneto._backends.isolation import RandomState, autocast_state
from magneto._backends.layers import add_layer
from magneto._backends.unused_gradients import Reach
from magneto._backends.variants import SavedGraph
from magneto._torch.autograd_state import backward_keeps_graph, compiled_backward_node, versions_of
from magneto._torch.storages import storage_id


def with_eager_gradients(
    compiled: Callable[..., Sequence[Any]], graph: SavedGraph, inputs: Sequence[GraphInput]
) -> Callable[..., Sequence[Any]]:
    """Makes up for what a compiled backward lacks: a derivative, and gradients that are None."""
    positions = [index for index, item in enumerate(inputs) if isinstance(item.example, Tensor)]
    communicates = (attempt := current_attempt.get()) is not None and attempt.communicates
    rerun = _Rerun(graph, positions, writes=communicates or any(item.written for item in inputs))
    return add_layer(_with_hooks, compiled, rerun, Reach(graph.graph, positions))


def _with_hooks(
    compiled: Callable[..., Sequence[Any]], rerun: _Rerun, reach: Reach
) -> Callable[..., Sequence[Any]]:
    positions = rerun.positions
    own_results: list[int] | None = None

    def run(*args: Any) -> Sequence[Any]:
        nonlocal own_results
        versions = versions_of([args[index] for index in positions])
        outputs = compiled(*args)
        if own_results is None:
            storages = set(map(storage_id, args))
            own_results = [
                index
                for index, output in enumerate(outputs)
                if storage_id(output) not in storages and getattr(output, "requires_grad", False)
            ]
        node = compiled_backward_node([outputs[index] for index in own_results])
        if node is not None:
            slots = {outputs[i].output_nr: i for i in own_results if outputs[i].grad_fn is node}
            node.register_hook(_Hook(rerun, args, versions, slots))
            if reach.is_partial:
                node.register_hook(partial(reach.drop_unreached, slots))
        return outputs

    return run


class _Rerun:
    def __init__(self, graph: SavedGraph, positions: list[int], *, writes: bool) -> None:
        self.positions = positions
        self._writes = writes
        self._graph = graph
        self._grad_enabled = torch.is_grad_enabled()
        self._autocast = [(device, dtype) for device, enabled, dtype in autocast_state() if enabled]

    def results(self, args: Sequence[Any]) -> Sequence[Any] | None:
        """The graph's results, or None if it has effects and so cannot be repeated."""
        if self._writes:
            return None
        state = RandomState(args)
        with ExitStack() as stack:
            stack.enter_context(torch.set_grad_enabled(self._grad_enabled))
            for device, dtype in self._autocast:
                stack.enter_context(torch.autocast(device, dtype))
            outputs = self._graph.forward(*args)
        if state.torch_has_drawn():
            state.restore()
            return None
        return outputs


class _Hook:
    def __init__(
        self, rerun: _Rerun, args: Sequence[Any], versions: list[int], slots: dict[int, int]
    ) -> None:
        self._rerun = rerun
        self._args = args
        self._versions = versions
        # For each of the node's incoming gradients, the position of the result that it is for.
        self._slots = slots

    def __call__(self, gradients: Sequence[Any], incoming: Sequence[Any]) -> Any:
        args = self._args
        if not backward_keeps_graph():
            self._args = ()
        if not args or not torch.is_grad_enabled():
            return None
        replaced = self._differentiable_gradients(args, gradients, incoming)
        if replaced is not None:
            return replaced
        return tuple(map(_undifferentiable, gradients))

    def _differentiable_gradients(
        self, args: Sequence[Any], gradients: Sequence[Any], incoming: Sequence[Any]
    ) -> tuple[Any, ...] | None:
        positions = self._rerun.positions
        seeds = {slot: seed for slot, seed in enumerate(incoming) if seed is not None}
        if (
            versions_of([args[index] for index in positions]) != self._versions
            or len(gradients) < len(positions)
            or not seeds.keys() <= self._slots.keys()
        ):
            return None
        # One input may be computed from another. Fresh views keep each derivative partial.
        fresh = [arg.view_as(arg) if getattr(arg, "requires_grad", False) else arg for arg in args]
        outputs = self._rerun.results(fresh)
        if outputs is None:
            return None
        wanted = [slot for slot, gradient in enumerate(gradients) if gradient is not None]
        found = torch.autograd.grad(
            [outputs[self._slots[slot]] for slot in seeds],
            [fresh[positions[slot]] for slot in wanted],
            list(seeds.values()),
            create_graph=True,
            materialize_grads=True,
        )
        replacements = dict(zip(wanted, found, strict=True))
        return tuple(replacements.get(slot) for slot in range(len(gradients)))


def _undifferentiable(gradient: Tensor | None) -> Any:
    if gradient is None:
        return None
    anchor = torch.empty(0, device="cpu", requires_grad=True)
    return _Undifferentiable.apply(gradient, anchor)  # type: ignore[no-untyped-call]


class _Undifferentiable(torch.autograd.Function):
    """Without it, a gradient whose saved tensors have no history would pass for a constant."""

    @staticmethod
    def forward(ctx: Any, gradient: Tensor, anchor: Tensor) -> Tensor:
        return gradient.clone()

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> Any:
        raise RuntimeError(
            "This compiled graph does not support double backward, because it cannot be run "
            "again: it draws random numbers or talks to other ranks, its inputs have changed, or "
            'its results are views of one tensor. Compile it with backend="eager".'
        )
