"""Gives each result of a compiled graph an autograd node of its own, its gate.

A gate passes the gradient on to the graph's one node. It also has an edge to the gate of each
result that its own is computed from, so autograd reaches those as it would in eager. The edges
carry nothing unless somebody watches such a result.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from magneto._backends.lineage import Lineage
from magneto._torch import autograd_nodes, backward_pass
from magneto._torch.gradient_hooks import OwnHook

Crossing = Callable[[int, Any], Sequence[Any] | None]


class Gate:
    """It holds its node and its result weakly, since they hold it."""

    def __init__(self, result: Tensor, sources: list[int]) -> None:
        self.sources = sources
        self.result, self.node = weakref.ref(result), weakref.ref(result.grad_fn)  # type: ignore[arg-type]

    def is_reached(self) -> bool:
        return (node := self.node()) is not None and backward_pass.will_reach(node)

    def is_watched(self, asked_for: Sequence[Any] | None) -> bool:
        if (node := self.node()) is None:
            return False
        hooks = [hook for table in autograd_nodes.noted_hooks(node) for hook in table.values()]
        own = [hook for hook in hooks if isinstance(hook, OwnHook)]
        if len(own) < len(hooks) or asked_for is None or any(node is each for each in asked_for):
            return True
        result = self.result()
        retains = result is not None and result.retains_grad and result.grad_fn is node
        return retains and not any(hook.retains for hook in own)


def add_gates(results: list[Any], lineage: Lineage, cross: Crossing) -> dict[int, Gate]:
    """Replaces `results`. Given a position and a gradient, `cross` may answer for the gate."""
    gates: dict[int, Gate] = {}
    new_bases: dict[int, Tensor] = {}
    originals = list(results)  # an id is only unique while its object lives
    with torch.enable_grad():
        for at, sources in lineage.sources.items():
            if getattr(result := originals[at], "grad_fn", None) is None:
                continue
            base = autograd_nodes.base_with_history(result)
            if base is not None and id(base) in new_bases:
                result = autograd_nodes.same_view_of(new_bases[id(base)], result)
            sources = [source for source in sources if source in gates]
            details = cross, at, base is not None
            results[at] = _pass_gate(details, result, *[results[source] for source in sources])
            if base is None:
                new_bases[id(result)] = results[at]
            else:
                autograd_nodes.allow_writes_as_to(result, results[at])
            gates[at] = Gate(results[at], sources)
    for at, first in lineage.repeats.items():
        results[at] = results[first]
    return gates


@autograd_nodes.noting_hooks
class CompiledResult(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, details: Any, result: Tensor, *sources: Tensor) -> Tensor:
        ctx.cross, ctx.position, is_view = details
        ctx.sources, ctx.layout = len(sources), (result.shape, result.dtype, result.device)
        ctx.set_materialize_grads(False)
        return result if is_view else result.detach()

    @staticmethod
    def backward(ctx: Any, gradient: Any) -> Any:
        return _cross(ctx.cross, ctx.position, ctx.sources, ctx.layout, gradient)


@autograd_nodes.untraced
def _cross(cross: Crossing, at: int, sources: int, layout: Any, gradient: Any) -> Any:
    passed, *within = cross(at, gradient) or (gradient, *[None] * sources)
    if passed is None and backward_pass.is_compiled():  # it has traced the node for a tensor
        passed = torch.zeros(layout[0], dtype=layout[1], device=layout[2])
    return None, passed, *within


_pass_gate: Callable[..., Tensor] = CompiledResult.apply
