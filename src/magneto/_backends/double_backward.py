"""Makes up for a compiled graph being one autograd node, whose backward has no derivative.

The compiled backward serves wherever it gives what eager would. Otherwise, as for
`create_graph=True` or a hook on a result that others are computed from, the graph runs again
uncompiled and its gradients take the others' place.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from magneto._backends.attempt import Compiled, current_attempt
from magneto._backends.eager_passes import BASE, RESULT, WRITTEN, EagerPass, Slot
from magneto._backends.gates import Gate, add_gates
from magneto._backends.inputs import GraphInput
from magneto._backends.layers import add_layer
from magneto._backends.lineage import Lineage, lineage_of
from magneto._backends.reruns import Rerun, Snapshot
from magneto._backends.variants import SavedGraph
from magneto._torch import autograd_nodes, backward_pass, gradient_hooks
from magneto._torch.storages import storage_id


def with_eager_gradients(
    compiled: Compiled, graph: SavedGraph, inputs: Sequence[GraphInput], draws_as_eager: bool = True
) -> Compiled:
    obstacle = "" if draws_as_eager else "the option fallback_random is off"
    if (attempt := current_attempt.get()) and attempt.communicates:
        obstacle = "it talks to other ranks"
    rerun = Rerun(graph, inputs, obstacle)
    return add_layer(_with_backwards, compiled, rerun, lineage_of(graph, inputs))


def _with_backwards(compiled: Compiled, rerun: Rerun, lineage: Lineage) -> Compiled:
    if lineage.loses_hooks:
        return rerun.graph.forward
    has_gates = len(lineage.sources) > 1 or bool(lineage.hooks_on)
    slots: dict[int, Slot] | None = None

    def run(*args: Any) -> Sequence[Any]:
        nonlocal slots
        if slots == {}:
            return compiled(*args)
        snapshot = Snapshot(rerun, args)
        results = compiled(*args)
        if slots is None:
            slots = _find_slots(args, results, rerun.written)
        if slots and (node := _exit_at(*next(iter(slots.values())), args, results)[0]):
            backward = _Backward(node, snapshot, lineage, slots)
            if has_gates:
                backward.add_gates(results := list(results), args)
        return results

    return run


def _find_slots(args: Sequence[Any], results: Sequence[Any], written: list[int]) -> dict[int, Slot]:
    """What each output of the compiled node stands for."""
    outside = set(map(storage_id, args))
    candidates = [(WRITTEN, at) for at in written if not args[at].is_leaf]
    for at, result in enumerate(results):
        if getattr(result, "grad_fn", None) is not None and storage_id(result) not in outside:
            is_view = autograd_nodes.base_with_history(result) is not None
            candidates.append((BASE if is_view else RESULT, at))
    slots: dict[int, Slot] = {}
    for slot in sorted(candidates, key=lambda slot: (RESULT, BASE, WRITTEN).index(slot[0])):
        node, number = _exit_at(*slot, args, results)
        if node is not None:
            slots.setdefault(number, slot)
    return slots


def _exit_at(kind: str, at: int, args: Sequence[Any], results: Sequence[Any]) -> tuple[Any, int]:
    if kind == WRITTEN:
        return autograd_nodes.compiled_edge_written_to(args[at])
    return autograd_nodes.compiled_edge_behind(results[at])


class _Backward:
    """Chooses, for each backward pass through one call, how its gradients are computed."""

    def __init__(
        self, node: Any, snapshot: Snapshot, lineage: Lineage, slots: dict[int, Slot]
    ) -> None:
        self._node = weakref.ref(node)
        self._snapshot, self._lineage, self._slots = snapshot, lineage, slots
        self._gates: dict[int, Gate] = {}
        self._passes: dict[int, EagerPass | None] = {}  # by the identity of the pass
        self._idle: set[int] = set()  # results whose gates have passed on no gradient
        autograd_nodes.intercept_backward(node, self._run)
        node.register_hook(self._amend_compiled_autograd)

    @autograd_nodes.untraced
    def _amend_compiled_autograd(self, gradients: Sequence[Any], incoming: Sequence[Any]) -> Any:
        """It never calls the node, but copies the node's backward into a graph of its own."""
        if not backward_pass.is_compiled():
            return None
        node: Any = self._node()
        idle = [
            number
            for number, (kind, at) in self._slots.items()
            if kind == RESULT and at in self._idle
        ]
        given = [None if number in idle else each for number, each in enumerate(incoming)]
        # A hook has a gradient for each tensor, and the node one for each argument.
        places = self._snapshot.tensor_positions
        own = _by_position(dict(zip(places, gradients, strict=True)), len(node.needs_input_grad))
        found = self._run(node, given, lambda: own)
        return tuple([found[at] for at in places])

    def add_gates(self, results: list[Any], args: Sequence[Any]) -> None:
        self._gates = add_gates(results, self._lineage, self._cross)
        for at, tokens in self._lineage.hooks_on.items():
            hook = partial(self._run_hooks_at_gate, at, [args[token] for token in tokens])
            results[at].register_hook(gradient_hooks.OwnHook(hook))

    @autograd_nodes.untraced
    def _run_hooks_at_gate(self, at: int, tokens: list[Tensor], gradient: Any) -> Any:
        """They were registered before any that watch the result from outside, so they run first."""
        if (eager := self._watched_pass()) and at in eager.watched:
            for token in tokens:
                gradient = gradient_hooks.run_on_tensor(token, gradient)
        return gradient

    def _watched_pass(self) -> EagerPass | None:
        task = backward_pass.identity()
        if task not in self._passes:
            self._passes[task] = None
            backward_pass.at_its_end(partial(self._end_pass, task))
            if watched := self._watched_results():
                if obstacle := self._snapshot.obstacle():
                    raise _refusal("the gradient of a result that it also uses", obstacle)
                self._passes[task] = EagerPass(self._snapshot, self._lineage, watched)
        return self._passes[task]

    def _end_pass(self, task: int) -> None:
        if eager := self._passes.pop(task, None):
            eager.close()

    def _watched_results(self) -> set[int]:
        asked_for = backward_pass.nodes_asked_for()
        return {
            at
            for at, gate in self._gates.items()
            if gate.is_watched(asked_for)
            and gate.is_reached()
            and (at in self._lineage.hooks_on or self._awaited_users(at, ()))
        }

    def _awaited_users(self, at: int, crossed: Any) -> bool:
        return any(
            at in gate.sources and user not in crossed and gate.is_reached()
            for user, gate in self._gates.items()
        )

    def _cross(self, at: int, gradient: Any) -> Sequence[Any] | None:
        eager = self._watched_pass()
        (self._idle.add if eager or gradient is None else self._idle.discard)(at)
        if not eager:
            return None
        eager.totals[at] = gradient
        within = [
            eager.gradient_within(source)
            if source in eager.watched and not self._awaited_users(source, eager.totals)
            else None
            for source in self._gates[at].sources
        ]
        # A view of an input has its own way there, which it needs if the node is not to run.
        node = self._node()
        return None if node and backward_pass.will_reach(node) else gradient, *within

    def _run(self, node: Any, incoming: Sequence[Any], compiled: Callable[[], Any]) -> Any:
        try:
            return self._gradients(node, incoming, compiled)
        finally:
            if not backward_pass.keeps_graph():
                self._snapshot.release()

    def _gradients(self, node: Any, incoming: Sequence[Any], compiled: Callable[[], Any]) -> Any:
        given = [(self._slots.get(n), seed) for n, seed in enumerate(incoming) if seed is not None]
        seeds = [(slot, seed) for slot, seed in given if slot]
        is_mapped, creates = len(seeds) == len(given), torch.is_grad_enabled()
        count, reached = len(node.needs_input_grad), self._reach(seeds) if is_mapped else -1
        if eager := self._passes.get(backward_pass.identity()):
            if not is_mapped:
                raise _refusal("the gradient of a result that it also uses", _UNMAPPED)
            return _by_position(eager.gradients_of_inputs(seeds, _wanted(node)), count)
        if not given:
            return (None,) * count
        if creates or self._would_run_idle_hooks(node, reached):
            if not (obstacle := self._snapshot.obstacle() if is_mapped else _UNMAPPED):
                eager = EagerPass(self._snapshot, self._lineage, ())
                found = eager.gradients_of_inputs(seeds, _wanted(node))
                eager.close()
                return _by_position(found, count)
            if creates:
                with torch.no_grad():
                    found = _only_reached(compiled(), reached)
                return tuple([_undifferentiable(gradient, obstacle) for gradient in found])
        return _only_reached(compiled(), reached)

    def _reach(self, seeds: list[tuple[Slot, Tensor]]) -> int:
        reached = 0
        for (kind, at), _ in seeds:
            masks = self._lineage.written_reach if kind == WRITTEN else self._lineage.reach
            reached |= masks.get(at, -1)
        return reached

    def _would_run_idle_hooks(self, node: Any, reached: int) -> bool:
        """The compiled backward computes all gradients, from zeros for results that have none."""
        if not (hooks := self._lineage.live_hooks):
            return False
        return bool(hooks & ~reached) or len(_wanted(node)) < sum(node.needs_input_grad)


_UNMAPPED = "the backend has rearranged its results"


def _wanted(node: Any) -> list[int]:
    needed = [at for at, needs in enumerate(node.needs_input_grad) if needs]
    earlier = [each for each, _ in node.next_functions if each is not None]
    return [at for at, each in zip(needed, earlier, strict=True) if backward_pass.will_reach(each)]


def _by_position(gradients: dict[int, Any], count: int) -> tuple[Any, ...]:
    return tuple(map(gradients.get, range(count)))


def _only_reached(gradients: Any, reached: int) -> Any:
    """An optimiser steps a weight whose gradient is zero, and skips one that has none."""
    if reached == -1:
        return gradients
    return tuple([each if reached >> at & 1 else None for at, each in enumerate(gradients)])


def _refusal(what: str, obstacle: str) -> RuntimeError:
    return RuntimeError(
        f"For {what}, a compiled graph has to run again. This one cannot, because {obstacle}. "
        'Compile it with backend="eager".'
    )


def _undifferentiable(gradient: Tensor | None, obstacle: str) -> Any:
    if gradient is None:
        return None
    anchor = torch.empty(0, device="cpu", requires_grad=True)
    return _Undifferentiable.apply(gradient, anchor, obstacle)  # type: ignore[no-untyped-call]


class _Undifferentiable(torch.autograd.Function):
    """Without it, a gradient whose saved tensors have no history would pass for a constant."""

    @staticmethod
    def forward(ctx: Any, gradient: Tensor, anchor: Tensor, obstacle: str) -> Tensor:
        ctx.obstacle = obstacle
        return gradient.clone()

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> Any:
        raise _refusal("double backward", ctx.obstacle)
