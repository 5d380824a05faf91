"""Runs the pieces of a graph in turn, and compiles each for the tensors that really reach it.

A graph does not say how its intermediates are laid out, what writes to them, or which of them lead
to a gradient. So the first run is on eager kernels, and is watched.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import torch

from magneto._backends import GraphInput
from magneto._backends.attempt import Compiled
from magneto._backends.variants import MAX_VARIANTS
from magneto._runtime.buckets.cutting import Piece, new_input
from magneto._torch import history, tensors
from magneto._torch.autograd_state import versions_of
from magneto._torch.distributed.data_parallel import Buckets
from magneto._trace.graph import BY_INPUT_SIZES, FIXED, Graph, Node

Compile = Callable[[Graph, list[GraphInput]], Compiled]


class Pieces:
    def __init__(
        self,
        graph: Graph,
        inputs: Sequence[GraphInput],
        pieces: list[Piece],
        compile: Compile,
        buckets: Buckets,
    ) -> None:
        self._graph, self._is_static = graph, buckets.is_static
        described = dict(zip(graph.inputs, inputs, strict=True))
        self._stages = [_Stage(piece, described, graph.inputs, compile) for piece in pieces]
        self._sizes = [at for at, node in enumerate(graph.inputs) if type(node.result) is int]
        self._idle: list[Node] | None = None  # inputs that require grad, and can get none
        needed = set(graph.outputs)
        for stage in reversed(self._stages):
            stage.spent = [node for node in stage.piece.taken if node not in needed]
            needed.update(stage.spent)

    def run(self, *inputs: Any) -> Sequence[Any]:
        values = dict(zip(self._graph.inputs, inputs, strict=True))
        if self._idle is None:
            return self._run_watched(values, inputs)
        for (
            node
        ) in self._idle:  # eager code runs none of their hooks, and a static graph counts them
            values[node] = values[node].detach()
        for stage in self._stages:
            stage.advance(values, stage.run)
        return [values[node] for node in self._graph.outputs]

    def _run_watched(self, values: dict[Node, Any], inputs: Sequence[Any]) -> Sequence[Any]:
        sizes = {inputs[at] for at in self._sizes}
        histories = {getattr(each, "grad_fn", None) for each in inputs}
        for stage in self._stages:
            stage.advance(values, stage.run_watched)
        results = [values[node] for node in self._graph.outputs]
        idle = self._find_idle(inputs, results, histories) if self._is_static else []
        for stage in self._stages:
            stage.compile_as_watched(idle, sizes)
        self._idle = idle
        return results

    def _find_idle(
        self, inputs: Sequence[Any], results: list[Any], histories: set[Any]
    ) -> list[Node]:
        ends = [getattr(each, "grad_fn", None) for each in (*results, *inputs)]
        leaves = map(history.leaf_of, history.nodes_behind(ends, histories))
        reached = set(map(id, (*results, *leaves)))
        pairs = zip(self._graph.inputs, inputs, strict=True)
        weights = ((node, each) for node, each in pairs if type(each) is torch.nn.Parameter)
        return [node for node, each in weights if each.requires_grad and id(each) not in reached]


class _Stage:
    """One piece, with a compiled form for each layout of the tensors from earlier pieces."""

    def __init__(
        self,
        piece: Piece,
        described: Mapping[Node, GraphInput],
        inputs: list[Node],
        compile: Compile,
    ) -> None:
        self.piece = piece
        self.spent: list[Node] = []  # no later piece needs these
        self._compile = compile
        self._known: dict[int, GraphInput] = {}
        self._crossing: dict[int, frozenset[int]] = {}  # by position, with the sizes that vary
        for at, node in enumerate(piece.taken):
            if (known := described.get(node)) is None:
                self._crossing[at] = frozenset()
                continue
            dims = {d: piece.taken.index(inputs[held]) for d, held in known.dynamic_dims.items()}
            self._known[at] = replace(known, dynamic_dims=dims)
        self._written: tuple[int, ...] = ()
        self._changes_layouts = False
        self._watched: list[GraphInput] = []
        self._variants: dict[Hashable, Compiled] = {}

    @cached_property
    def _plain(self) -> Compiled:
        return self.piece.graph.to_fx().forward

    def advance(self, values: dict[Node, Any], run: Callable[[list[Any]], Sequence[Any]]) -> None:
        results = run([values[node] for node in self.piece.taken])
        values.update(zip(self.piece.given, results, strict=True))
        for node in self.spent:
            del values[node]

    def run_watched(self, args: list[Any]) -> Sequence[Any]:
        self._watched = self._describe(args)
        given, before = _tensors(args), _tensors([each.example for each in self._watched])
        versions = versions_of(given)
        results = self._plain(*args)
        # A write to `.data`, or to running statistics, raises no version.
        hides_writes = any(node.target is tensors.data_of for node in self.piece.graph.nodes)
        described = [each for each in self._watched if isinstance(each.example, torch.Tensor)]
        self._written = tuple(
            at
            for at, (each, version) in enumerate(zip(described, versions_of(given), strict=True))
            if each.written or version != versions[at] or (hides_writes and not each.is_parameter)
        )
        self._changes_layouts = list(map(_place_of, given)) != list(map(_place_of, before))
        return results

    def compile_as_watched(self, idle: list[Node], sizes: set[int]) -> None:
        """A size that equals one of the graph's varying `sizes` is likely to vary with it."""
        inputs, self._watched = self._watched, []
        for at, node in enumerate(self.piece.taken):
            if node in idle:
                self._known[at] = replace(self._known[at], requires_grad=False)
                inputs[at] = replace(inputs[at], requires_grad=False)
            elif at in self._crossing and node.variance != FIXED:
                shape = inputs[at].example.shape
                self._crossing[at] = frozenset(d for d, size in enumerate(shape) if size in sizes)
        self._variant_for(inputs)

    def run(self, args: list[Any]) -> Sequence[Any]:
        key = self._key(args, [args[at].requires_grad for at in self._crossing])
        compiled = self._variants.get(key) or self._variant_for(self._describe(args))
        return compiled(*args)

    def _key(self, args: list[Any], requires_grad: list[bool]) -> Hashable:
        layouts = [
            (tuple(None if d in dims else size for d, size in enumerate(args[at].shape)),)
            if dims
            else (args[at].shape, args[at].stride())
            for at, dims in self._crossing.items()
        ]
        sharing = tensors.sharing_pattern(self._written, *_tensors(args)) if self._written else ()
        return *layouts, *requires_grad, *sharing

    def _describe(self, args: list[Any]) -> list[GraphInput]:
        return [
            replace(
                self._known.get(at) or GraphInput(None, arg.requires_grad, arg.is_leaf),
                example=arg.detach() if isinstance(arg, torch.Tensor) else arg,
            )
            for at, arg in enumerate(args)
        ]

    def _variant_for(self, inputs: list[GraphInput]) -> Compiled:
        if self._changes_layouts or len(self._variants) >= MAX_VARIANTS:
            return self._plain
        examples = [each.example for each in inputs]
        for at in self._crossing:
            pairs = enumerate(zip(examples[at].shape, self.piece.taken[at].result[0], strict=True))
            self._crossing[at] |= {dim for dim, (size, recorded) in pairs if size != recorded}
        key = self._key(examples, [inputs[at].requires_grad for at in self._crossing])
        if key not in self._variants:
            self._variants[key] = self._compile_for(inputs)
        return self._variants[key]

    def _compile_for(self, inputs: list[GraphInput]) -> Compiled:
        """Each size that varies in a tensor from an earlier piece becomes one more input."""
        given = _tensors([each.example for each in inputs])
        storages = {tensors.storage_id(given[at]) for at in self._written}
        inputs = [
            replace(each, written=tensors.storage_id(each.example) in storages)
            if isinstance(each.example, torch.Tensor)
            else each
            for each in inputs
        ]
        graph, holders = self.piece.graph, []
        sizes = [(at, dim) for at, dims in self._crossing.items() for dim in sorted(dims)]
        for at, dim in sizes:
            dims = {**inputs[at].dynamic_dims, dim: len(inputs)}
            inputs[at] = replace(inputs[at], dynamic_dims=dims)
            inputs.append(GraphInput(size := inputs[at].example.size(dim)))
            holders.append(new_input(size, BY_INPUT_SIZES))
        compiled = self._compile(Graph(graph.inputs + holders, graph.nodes, graph.outputs), inputs)
        if not sizes:
            return compiled
        return lambda *args: compiled(*args, *[args[at].size(dim) for at, dim in sizes])


def _tensors(values: list[Any]) -> list[torch.Tensor]:
    return [each for each in values if isinstance(each, torch.Tensor)]


def _place_of(tensor: torch.Tensor) -> tuple[Any, ...]:
    return tensors.storage_id(tensor), tensor.storage_offset(), tensor.shape, tensor.stride()
