"""Hands a graph to its backend: through the tiers if that is the built-in Inductor."""

from __future__ import annotations

import logging
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Protocol

from magneto._backends import Backend, GraphInput, NeedsConcreteValues
from magneto._backends.attempt import Compiled
from magneto._runtime.faults import Blame
from magneto._torch import ambient, distributed, tensors
from magneto._trace.graph import Graph, Node
from magneto._trace.segment import GraphTraits

log = logging.getLogger("magneto.tiers")


class Staged(Protocol):
    """A graph that has been handed over. Its code may come later, as it does from the tiers."""

    run: Compiled
    meanwhile: Compiled | None
    on_change: Callable[[bool], None]
    on_refusal: Callable[[], None] | None

    def start(self, inputs: Sequence[GraphInput]) -> None: ...
    def put_off(self) -> None: ...
    def stop(self) -> None: ...


class Ready:
    """A Staged whose code is there already."""

    def __init__(self, run: Compiled, tier: int = 2) -> None:
        self.run, self.tier = run, tier
        self.meanwhile: Compiled | None = None
        self.on_change: Callable[[bool], None] = lambda is_untried: None
        self.on_refusal: Callable[[], None] | None = None

    def start(self, inputs: Sequence[GraphInput]) -> None: ...
    def put_off(self) -> None: ...
    def stop(self) -> None: ...


def hand_over(
    graph: Graph,
    traits: GraphTraits,
    state: ambient.Ambient,
    backend: Backend,
    examples: Sequence[GraphInput],
    constants: Mapping[Node, int] | None = None,
) -> Staged:
    """The result is yet to be started. `constants` are put in the place of some inputs."""
    if traits.communicates:  # workers have no process group, and a CUDA graph is rehearsed
        gm = graph.to_fx(dict(constants or {}))
        if _is_watched(state):  # a checkpoint would stop its second run at another collective
            return Ready(gm.forward, tier=1)
        with ambient.for_compiling(state):
            return Ready(backend.compile(gm, examples, communicates=True))
    if distributed.is_initialized() and _fuses_gradients_of_weights(state, backend, examples):
        from magneto._runtime.buckets import cutting
        from magneto._runtime.buckets.choosing import ByBuckets

        if cutting.can_be_cut(graph):
            whole = cutting.with_constants(graph, constants) if constants else graph
            compile_now = partial(_compile_now, traits, state, backend)
            return ByBuckets(whole, examples, backend.name, compile_now)
    return _hand_over_whole(graph, traits, state, backend, examples, dict(constants or {}))


def _fuses_gradients_of_weights(
    state: ambient.Ambient, backend: Backend, examples: Sequence[GraphInput]
) -> bool:
    trains = state.grad and any(each.is_parameter and each.requires_grad for each in examples)
    return trains and backend.fuses_backward and not _is_watched(state)


def _is_watched(state: ambient.Ambient) -> bool:
    return state.saved_tensor_hooks or state.forward_ad_level >= 0


def _compile_now(
    traits: GraphTraits,
    state: ambient.Ambient,
    backend: Backend,
    graph: Graph,
    examples: Sequence[GraphInput],
) -> Compiled:
    """For a graph with these traits, or a piece of it. Under a process group, the tiers block."""
    written = tuple(index for index, each in enumerate(examples) if each.written)
    traits = traits._replace(written=written, saved=(), specialize_on=())
    made = _hand_over_whole(graph, traits, state, backend, examples, {})
    made.on_refusal = _refuse
    made.start(examples)
    made.on_refusal = None
    return lambda *args: made.run(*args)


def _refuse() -> None:
    raise NeedsConcreteValues


def _hand_over_whole(
    graph: Graph,
    traits: GraphTraits,
    state: ambient.Ambient,
    backend: Backend,
    examples: Sequence[GraphInput],
    constants: dict[Node, int],
) -> Staged:
    replaying = None
    if backend.inductor_settings is not None and not _is_watched(state):
        from magneto._tiers import NotPortable, Tiers
        from magneto._tiers.listing import Listing

        with tensors.no_overrides():
            if not constants:
                replaying = _replaying(graph, traits, state, backend, examples)
            try:
                listing = Listing.of(graph, constants)
                blame = Blame(partial(graph.to_fx, constants), state, backend)
                return Tiers(listing, examples, state, backend, replaying, blame.failed)
            except NotPortable as reason:
                log.info("A graph is compiled in this process: %s.", reason)
    with ambient.for_compiling(state):
        compiled = backend.compile(graph.to_fx(constants), examples)
    return Ready(replaying(compiled) if replaying and not backend.replays else compiled)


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
