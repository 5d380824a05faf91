"""Calls that work on autograd's graph. Each ends the segment.

A compiled graph is one node of that graph. If a call needs the nodes inside, it stays uncompiled.
"""

from __future__ import annotations

from typing import Any

import torch

from magneto._record import sequences, stops
from magneto._record.recorder import Recorder
from magneto._record.registry import handles
from magneto._record.stops import Stop, name_of
from magneto._record.values import FALSE, NONE, Made, Produced, Value
from magneto._trace.graph import Node, map_nodes

# Each with the positions of the tensors whose gradients it asks for, and of `create_graph`.
_CALLS: dict[Any, tuple[int, int | None]] = {
    torch.autograd.grad: (1, 4),
    torch.autograd.backward: (5, 3),
    torch.Tensor.backward: (4, 3),
}


def _register(function: Any, wanted_at: int, create_graph_at: int | None) -> None:
    def handler(r: Recorder, /, *args: Value, **kwargs: Value) -> Value:
        wanted = args[wanted_at] if wanted_at < len(args) else kwargs.get("inputs", NONE)
        twice = kwargs.get("create_graph", FALSE)
        if create_graph_at is not None and create_graph_at < len(args):
            twice = args[create_graph_at]
        # A compiled graph gives second derivatives by running again.
        is_repeatable = not (r.graph.is_random or r.graph.writes)
        if has_inner_uses(r, wanted) or not (is_repeatable or r.is_object(twice, False)):
            r.graph.keeps_history = True
        raise Stop(stops.AUTOGRAD, name_of(function))

    handles(function)(handler)


def has_inner_uses(r: Recorder, wanted: Value) -> bool:
    is_new_sequence = type(wanted) is Made and type(wanted.real) in (tuple, list)
    every = sequences.values(r, wanted) if is_new_sequence else [wanted]
    inner = {v.node for v in every if type(v) is Produced and v.real.grad_fn is not None}
    used: set[Node] = set()
    for node in r.graph.nodes if inner else ():
        map_nodes((node.args, node.kwargs), used.add)
    return not inner.isdisjoint(used)


for _function, _places in _CALLS.items():
    _register(_function, *_places)
