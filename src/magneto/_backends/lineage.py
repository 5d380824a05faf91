"""Where the gradient of each result goes in eager, read off autograd's own graph over fakes."""

from __future__ import annotations

import logging
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from magneto._backends.inputs import GraphInput, require_grad
from magneto._backends.isolation import isolated
from magneto._backends.norm_statistics import positions_of_statistics
from magneto._backends.variants import SavedGraph
from magneto._torch import backward, gradient_hooks
from magneto._torch.autograd_nodes import Edge, edge_of
from magneto._torch.storages import storage_id, view_base

log = logging.getLogger("magneto.backends")


@dataclass
class Lineage:
    """Results and inputs go by their positions. A hook goes by that of its token."""

    # The results with history that the graph has made, each after those that it is computed from,
    # and with the nearest of those.
    sources: dict[int, list[int]] = field(default_factory=dict)
    repeats: dict[int, int] = field(default_factory=dict)  # results that are an earlier one
    # For each result and each written input, a bit for every input or hook that it reaches.
    reach: dict[int, int] = field(default_factory=dict)
    written_reach: dict[int, int] = field(default_factory=dict)
    hooks: list[int] = field(default_factory=list)
    live_hooks: int = 0  # the bits of those that some gradient can reach
    hooks_on: dict[int, list[int]] = field(default_factory=dict)  # by the result
    loses_hooks: bool = False  # some gradient would get past one of them, outside the backward


def lineage_of(graph: SavedGraph, inputs: Sequence[GraphInput]) -> Lineage:
    """It is empty if there is nothing to tell: one result's gradient goes where it goes."""
    has_hooks = gradient_hooks.are_in(graph.graph)
    results: Any = graph.graph.output_node().args[0]
    count = sum(getattr(result, "target", "detach") != "detach" for result in results)
    if count + _may_write_history(graph, inputs) < 2 and not has_hooks:
        return Lineage()
    from magneto._torch.aot import faked

    examples = [each.example for each in inputs]
    try:
        with isolated(examples), faked(examples) as args, gradient_hooks.noting() as hooked:
            for arg, described in zip(args, inputs, strict=True):
                if described.requires_grad:
                    require_grad(arg, described.is_leaf)
            ends = {edge_of(args[at]): at for at, each in enumerate(inputs) if each.requires_grad}
            return _read(args, ends, graph.forward(*args), hooked)
    except Exception:
        log.info(
            "A graph does not run on fakes, so all its results count as linked.", exc_info=True
        )
        places = {node: place for place, node in enumerate(graph.graph.nodes)}
        made = [at for at, each in enumerate(results) if getattr(each, "args", ())]
        order = sorted(made, key=lambda at: places[results[at]])
        sources = {result: order[:place] for place, result in enumerate(order)}
        return Lineage(sources, loses_hooks=has_hooks)


def _may_write_history(graph: SavedGraph, inputs: Sequence[GraphInput]) -> bool:
    """Neither the statistics of batch norm nor the state of an optimiser get any."""
    is_step = bool(graph.graph.find_nodes(op="call_function", target=backward.leaf_gradients))
    statistics = positions_of_statistics(graph, inputs)
    return any(
        not each.is_leaf
        or not (each.requires_grad or is_step or at in statistics or _is_integral(each.example))
        for at, each in enumerate(inputs)
        if each.written
    )


def _is_integral(tensor: Tensor) -> bool:
    return not (tensor.is_floating_point() or tensor.is_complex())


def _read(
    args: Sequence[Any],
    ends: dict[Edge, int],
    results: Sequence[Any],
    hooked: list[gradient_hooks.Noted],
) -> Lineage:
    lineage, places = Lineage(), {id(arg): at for at, arg in enumerate(args)}
    bits = {edge: 1 << at for edge, at in ends.items()}
    edges = {at: edge_of(each) for at, each in enumerate(results) if _has_history(each)}
    now = {at: edge_of(arg) for at, arg in enumerate(args) if _has_history(arg)}
    written = {at: edge for at, edge in now.items() if edge not in ends}
    made: dict[Edge, int] = {}
    for at, edge in edges.items():
        if id(results[at]) not in places and made.setdefault(edge, at) != at:
            lineage.repeats[at] = made[edge]

    shared = [storage_id(results[at]) for at in edges] + list(map(storage_id, args))
    remade = {storage_id(results[at]) for at in edges if shared.count(storage_id(results[at])) > 1}
    for token, tensor, edge, is_on_tensor in hooked:
        lineage.hooks.append(at := places[id(token)])
        bits[edge] = bits.get(edge, 0) | 1 << at
        if is_on_tensor and edge in made:
            lineage.hooks_on.setdefault(made[edge], []).append(at)
        # AOTAutograd makes results that share memory from their base, after the graph.
        is_remade = view_base(tensor) is not tensor and storage_id(tensor) in remade
        lineage.loses_hooks |= is_remade or edge in ends or (is_on_tensor and id(tensor) in places)

    reach: dict[Any, int] = {}
    nearest: dict[Any, set[int]] = {}
    for node in _earliest_first([*edges.values(), *written.values()]):
        reach[node], nearest[node] = 0, set()
        for edge in node.next_functions:
            if edge[0] is not None:
                reach[node] |= reach[edge[0]] | bits.get(edge, 0)
                nearest[node] |= {made[edge]} if edge in made else nearest[edge[0]]
    order = {node: place for place, node in enumerate(reach)}
    for edge in sorted(made, key=lambda edge: order[edge[0]]):
        lineage.sources[made[edge]] = sorted(nearest[edge[0]])
    lineage.reach = {at: reach[edge[0]] | bits.get(edge, 0) for at, edge in edges.items()}
    lineage.written_reach = {at: reach[edge[0]] | bits.get(edge, 0) for at, edge in written.items()}
    for mask in (*lineage.reach.values(), *lineage.written_reach.values()):
        lineage.live_hooks |= mask & sum(1 << at for at in set(lineage.hooks))
    return lineage


def _has_history(value: Any) -> bool:
    return isinstance(value, Tensor) and value.grad_fn is not None


def _earliest_first(roots: list[Edge]) -> list[torch.autograd.graph.Node]:
    done: dict[Any, None] = {}
    pending = [node for node, _ in roots]
    while pending:
        earlier = [n for n, _ in pending[-1].next_functions if n is not None and n not in done]
        if earlier:
            pending += earlier
        else:
            done[pending.pop()] = None
    return list(done)
