"""The function of a checkpoint, from where its tracing begins until its nodes are a subgraph.

It is traced in line. Then the subgraph runs as a replay would run it, and its results take the
place of the traced ones: their history is the one that saves memory.
"""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch

from magneto._record import holdings, stops
from magneto._record.stops import Stop
from magneto._record.tensors import inputs, outlining
from magneto._record.values import Input, Late, Made, Produced, Value
from magneto._torch import ambient, backward, checkpoints, tensors, transforms
from magneto._trace.graph import SUBGRAPH, Node, map_nodes

if TYPE_CHECKING:
    from magneto._record.recorder import Recorder

_HANDING_OVER = ("magneto._torch.custom_backward", "entrust")  # all that a custom function does
# Backends look for these in the graph itself, and not in its subgraphs.
_WATCHED = ("as_strided", ambient.enter_inference_mode.__name__)
_DIFFERENTIATING = (backward.gradients, backward.leaf_gradients, transforms.differentiate)


class Checkpointed(Made):
    """It stands for the block, which never leaves the segment."""

    def __init__(self, r: Recorder, call: Sequence[Value], args: Sequence[Value]) -> None:
        if any(map(holdings.is_iterator, holdings.reachable(call))):
            raise Stop(stops.REPEATED, "may advance an iterator")
        super().__init__(None, None)
        self.preserves_draws = True
        self.selection: checkpoints.Selection | None = None
        self.first_steps: list[Any] | None = None  # of a reentrant one, with gradients off
        self._arguments = args
        stored = (part for effect in r.effects for part in effect.args)
        self._before = holdings.reachable([*call, *stored])
        self._states = [holdings.state_of(value) for value in self._before]
        self._effects, self._draws = len(r.effects), len(r.draws)
        self._writes, self._outside_work = len(r.graph.write_log), _outside_work(r)
        self._stretch = outlining.Stretch(r)

    def start_again(self, r: Recorder) -> None:
        self._check_repeatable(r)
        self.first_steps = _steps_of(r.graph.nodes[self._stretch.start :])
        self._check_writes(r, r.graph.nodes[self._stretch.start :])
        _check_nodes(r.graph.nodes[self._stretch.start :])
        self._stretch.drop()
        self._writes = len(r.graph.write_log)
        self.real.rewind_draws()
        self._stretch = outlining.Stretch(r)

    def finish(self, r: Recorder, returned: Value) -> None:
        self._check_repeatable(r)
        nodes = r.graph.nodes[self._stretch.start :]
        if self.first_steps not in (None, _steps_of(nodes)):
            raise Stop(stops.UNSUPPORTED, "a function that does other work with gradients off")
        results = self._made_by(nodes, [returned])
        handed = [part for effect in r.effects[self._effects :] for part in effect.args]
        self._check_writes(r, nodes)
        if not handed and not any(result.real.requires_grad for result in results):
            return self._stretch.keep()
        _check_nodes(nodes)
        held = holdings.reachable([returned])
        swapped = {each for each in results if not _is_only_read(each, held)}
        if not all(holdings.can_follow(each, swapped) for each in held if type(each) is not Late):
            raise Stop(stops.UNSUPPORTED, "returning tensors in this kind of object")
        if any(map(holdings.is_iterator, held)) or any(
            tensors.is_idle_view(v.real) for v in results
        ):
            raise Stop(stops.UNSUPPORTED, "returning an iterator, or a view made under no_grad,")
        self._call(r, list(dict.fromkeys(results + self._made_by(nodes, handed))), swapped)
        holdings.follow(returned, set(self._before))
        return None

    def _made_by(self, nodes: list[Node], roots: list[Value]) -> list[Produced]:
        inner, earlier = set(nodes), set(self._before)
        held = (each for each in holdings.reachable(roots) if each not in earlier)
        return [each for each in held if type(each) is Produced and each.node in inner]

    def _check_repeatable(self, r: Recorder) -> None:
        actions = (effect.action for effect in r.effects[self._effects :])
        names = {(getattr(a, "__module__", None), getattr(a, "__name__", None)) for a in actions}
        if names - {_HANDING_OVER} or list(map(holdings.state_of, self._before)) != self._states:
            raise Stop(stops.REPEATED, "changes an object from outside it, or prints")
        if any(step.required for step in r.draws[self._draws :]):
            raise Stop(stops.REPEATED, "draws from a generator other than torch's default")
        if _outside_work(r) != self._outside_work:
            raise Stop(stops.REPEATED, "leaves a mode switched, or reads a clock")

    def _operands(self, r: Recorder) -> dict[Node, Any]:
        """The real value of each node from before, and of each input."""
        earlier = (each for each in self._before if isinstance(each.real, torch.Tensor))
        found: dict[Any, Any] = {each.content.node: each.real for each in r.graph.outside_tensors}
        found |= {each.node: each.real for each in (*r.graph.outside_tensors, *earlier)}
        drawn = (each for each in r.graph.sources.values() if type(each) is inputs.DrawnTensor)
        return {each.node: each.real for each in drawn} | found

    def _check_writes(self, r: Recorder, nodes: list[Node]) -> None:
        if not (written := set(r.graph.write_log[self._writes :])):
            return
        used = set(nodes)
        map_nodes([(node.args, node.kwargs) for node in nodes], used.add)
        for node, real in self._operands(r).items():
            if node in used and tensors.storage_id(real) in written:
                raise Stop(stops.REPEATED, "writes to a tensor from outside it")

    def _call(self, r: Recorder, outputs: list[Produced], swapped: set[Produced]) -> None:
        graph = r.graph
        outline = self._stretch.cut([each.node for each in outputs])
        del graph.write_log[self._writes :]
        outline.written, outline.writes = [], False  # it writes only to what it has made
        if outline.is_random and not self.preserves_draws:
            raise Stop(stops.REPEATED, "draws with preserve_rng_state=False")
        known = self._operands(r) | {node: number.real for node, number in graph.numbers.items()}
        if not known.keys() >= set(outline.free):
            raise Stop(stops.UNSUPPORTED, "this use of a tensor from outside")
        given = {
            (each.owner or each if type(each) is Input else each).node for each in self._arguments
        }
        arguments = [node for node in outline.free if node in given and node not in graph.numbers]
        free = [node for node in outline.free if node not in arguments]
        subgraph = outline.subgraph(r, arguments + free)
        saved = list(self.selection.saved) if self.selection else []
        args = subgraph, arguments, free, outline.is_random, saved
        known[subgraph] = subgraph.target.to_fx()
        skip_draws = ambient.save_generators()
        self.real.rewind_draws()
        try:
            results = checkpoints.checkpoint(*map_nodes(args, known.__getitem__))
        except Exception as error:
            raise Stop(
                stops.UNSUPPORTED, f"a function that raises {error!r} once it is a graph"
            ) from None
        finally:
            skip_draws()
        models = [[each.node] for each in outputs]
        parts = outlining.add_call(r, checkpoints.checkpoint, args, {}, [outline], models)
        for output, part, real in zip(outputs, parts, results, strict=True):
            output.node, output.known = part, False
            if output in swapped:
                is_plain = type(output.real) is type(real)
                output.real = real if is_plain else real.as_subclass(type(output.real))


def _outside_work(r: Recorder) -> tuple[Any, ...]:
    graph = r.graph
    modes = torch.is_grad_enabled(), ambient.autocast()
    return modes, graph.is_closed, len(graph.hoisted)


def _is_only_read(tensor: Produced, held: list[Value]) -> bool:
    return any(type(each) is Late and tensor in each.args for each in held)


def _check_nodes(nodes: list[Node]) -> None:
    for node in nodes:
        name = node.target if type(node.target) is str else getattr(node.target, "__name__", "")
        holds_graph = any(type(arg) is Node and arg.kind == SUBGRAPH for arg in node.args)
        if name.startswith(_WATCHED) or (holds_graph and node.target is not checkpoints.checkpoint):
            raise Stop(stops.UNSUPPORTED, name)
        if node.target in _DIFFERENTIATING:
            raise Stop(stops.UNSUPPORTED, "a backward pass")


def _steps_of(nodes: list[Node]) -> list[Any]:
    """What they compute, apart from how they keep history."""
    steps: list[Any] = []
    for node in nodes:
        if node.kind == SUBGRAPH:
            steps += _steps_of(node.target.nodes)
        elif type(node.result) is tuple and node.target not in (operator.getitem, "detach"):
            steps.append((node.target, repr(map_nodes((node.args, node.kwargs), lambda _: None))))
    return steps
