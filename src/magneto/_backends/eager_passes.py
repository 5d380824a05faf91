"""One backward pass over a graph that has been run again, in place of the compiled backward."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge

from magneto._backends.lineage import Lineage
from magneto._backends.reruns import Snapshot
from magneto._torch import gradient_hooks
from magneto._torch.autograd_nodes import Edge, edge_of, run_python_nodes_once
from magneto._torch.storages import view_base

# Where a gradient of the compiled node's comes in: at a result, at its base, or at a written input.
RESULT, BASE, WRITTEN = "result", "base", "written"
Slot = tuple[str, int]


class EagerPass:
    """The gradient of a `watched` result leaves by its gate's edges, and comes back by its gate."""

    def __init__(self, snapshot: Snapshot, lineage: Lineage, watched: Collection[int]) -> None:
        self.watched = watched
        self.totals: dict[int, Tensor | None] = {}  # of the results whose gates have been crossed
        self._memories: list[dict[Any, Any]] = [{}]  # parts of the graph are gone over repeatedly
        self._args = snapshot.inputs()
        self._ends = {
            at: edge_of(arg)
            for at, arg in enumerate(self._args)
            if getattr(arg, "requires_grad", False)
        }
        moved = {token for at in watched for token in lineage.hooks_on.get(at, ())}
        for at in lineage.hooks:
            self._args[at] = gradient_hooks.stand_in(
                None if at in moved else self._args[at], self._memories
            )
        self._results = snapshot.run(self._args)
        if watched:
            run_python_nodes_once(
                [*self._results, *self._args], self._ends.values(), self._memories
            )

    def close(self) -> None:
        self._memories.clear()

    def gradient_within(self, at: int) -> Tensor | None:
        """What a result gets from the results that are computed from it."""
        return self._differentiate([], [edge_of(self._results[at])], keep=True)[0]

    def gradients_of_inputs(
        self, incoming: Sequence[tuple[Slot, Tensor]], wanted: Sequence[int]
    ) -> dict[int, Tensor | None]:
        seeds = [(self._tensor_at(*slot), gradient) for slot, gradient in incoming]
        wanted = [at for at in wanted if at in self._ends]
        found = self._differentiate(seeds, [self._ends[at] for at in wanted], keep=False)
        return dict(zip(wanted, found, strict=True))

    def _tensor_at(self, kind: str, at: int) -> Tensor:
        tensor: Tensor = self._args[at] if kind == WRITTEN else self._results[at]
        return view_base(tensor) if kind == BASE else tensor

    def _differentiate(
        self, seeds: list[tuple[Tensor, Tensor]], edges: list[Edge], keep: bool
    ) -> Sequence[Tensor | None]:
        handles = []
        for at, total in self.totals.items():
            if total is not None:
                seeds.append((self._results[at], total))
                if at in self.watched:
                    handles.append(self._results[at].register_hook(partial(_instead, total)))
        seeds = [(tensor, seed) for tensor, seed in seeds if tensor.requires_grad]
        if not seeds or not edges:
            return [None] * len(edges)
        creates = torch.is_grad_enabled()
        try:
            return torch.autograd.grad(
                [tensor for tensor, _ in seeds],
                [GradientEdge(*edge) for edge in edges],
                [seed for _, seed in seeds],
                retain_graph=keep or creates,
                create_graph=creates,
                allow_unused=True,
            )
        finally:
            for handle in handles:
                handle.remove()


def _instead(total: Tensor, gradient: Tensor) -> Tensor:
    return total
