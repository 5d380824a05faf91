"""Hands a graph to its backend: through the tiers if that is the built-in Inductor."""

from __future__ import annotations

import logging
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from magneto._backends import Backend, GraphInput
from magneto._torch import ambient, tensors
from magneto._trace.graph import Graph, Node
from magneto._trace.segment import GraphTraits

if TYPE_CHECKING:
    from magneto._tiers import Tiers  # which only the built-in Inductor backend loads

Compiled = Callable[..., Any]
log = logging.getLogger("magneto.tiers")


def hand_over(
    graph: Graph,
    traits: GraphTraits,
    state: ambient.Ambient,
    backend: Backend,
    examples: Sequence[GraphInput],
    constants: Mapping[Node, int] | None = None,
) -> Tiers | Compiled:
    """Tiers are not callable, and yet to be started.

    `constants` are put in the place of some inputs.
    """
    constants, replaying = dict(constants or {}), None
    is_watched = state.saved_tensor_hooks or state.forward_ad_level >= 0
    if backend.inductor_settings is not None and not is_watched:
        from magneto._tiers import NotPortable, Tiers
        from magneto._tiers.listing import Listing

        with tensors.no_overrides():
            if not constants:
                replaying = _replaying(graph, traits, state, backend, examples)
            try:
                return Tiers(Listing.of(graph, constants), examples, state, backend, replaying)
            except NotPortable as reason:
                log.info("A graph is compiled in this process: %s.", reason)
    with ambient.for_compiling(state):
        compiled = backend.compile(graph.to_fx(constants), examples)
    return replaying(compiled) if replaying and not backend.replays else compiled


def _replaying(
    graph: Graph,
    traits: GraphTraits,
    state: ambient.Ambient,
    backend: Backend,
    examples: Sequence[GraphInput],
) -> Callable[[Compiled], Compiled] | None:
    if not backend.allows_cuda_graphs:
        return None
    if not any(getattr(each.example, "is_cuda", False) for each in examples):
        return None
    from magneto._cuda_graphs import replaying
    from magneto._tiers import may_go_by_time

    return replaying(graph, traits, state, examples, may_time=may_go_by_time(backend, state))
