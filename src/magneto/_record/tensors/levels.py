"""The levels that `torch.func` opens in a segment, and what must stay inside them.

A tensor that is wrapped for a level means nothing outside its graph, so none may be an output.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import torch

from magneto._record import spans, stops
from magneto._record.stops import Abandon, Stop
from magneto._record.tensors.inputs import DrawnTensor
from magneto._record.values import NONE, Constant, Input, Produced, Value
from magneto._torch import transforms
from magneto._torch.autograd_state import versions_of
from magneto._trace import steps
from magneto._trace.graph import FUNCTION, Node

if TYPE_CHECKING:
    from magneto._record.facts import Effect
    from magneto._record.recorder import Recorder


class Levels:
    def __init__(self) -> None:
        self.open = 0
        self.spans: dict[Node, spans.Span] = {}  # by the node that opens their first level
        self.primals: list[tuple[Node, torch.Tensor, list[int]]] = []  # each with its version
        self._effects = self._sources = 0  # how many there were when the outermost level opened

    @staticmethod
    def of(r: Recorder) -> Levels:
        if Levels not in r.memo:
            r.memo[Levels] = Levels()
            r.graph.last_checks.append(_finish)
        return r.memo[Levels]  # type: ignore[no-any-return]

    def opened(self, r: Recorder, node: Node, span: spans.Span) -> None:
        if not self.open:
            self.spans[node] = span
            self._effects, self._sources = len(r.effects), len(r.graph.sources)
        self.open += 1

    def made_dual(self, node: Node, primal: torch.Tensor) -> None:
        alias = transforms.plain_alias(primal)
        self.primals.append((node, alias, versions_of([alias])))

    def closing(self, r: Recorder) -> None:
        if not self.open:
            raise Stop(stops.UNSUPPORTED, "closing a level from before a break")
        if self.open == 1:
            sources = list(r.graph.sources.values())[self._sources :]
            if any(isinstance(source, DrawnTensor) for source in sources):
                raise Stop(stops.UNSUPPORTED, "a tensor from a Generator or from NumPy")
            r.effects[self._effects :] = _without_passing_tensors(r.effects[self._effects :])
        self.open -= 1


def _without_passing_tensors(effects: list[Effect]) -> list[Effect]:
    """`functional_call` puts wrapped tensors into a module, and then the old ones back."""
    later: dict[Any, Value] = {}
    kept = []
    for effect in reversed(effects):
        slot = _slot_of(effect)
        if slot in later and len(effect.args) == 3 and isinstance(effect.args[2], Produced):
            effect = effect._replace(args=(*effect.args[:2], later[slot]))
        elif slot is not None:
            value = effect.args[2] if len(effect.args) == 3 else NONE
            later[slot] = value if type(value) in (Input, Constant, Produced) else NONE
        kept.append(effect)
    return kept[::-1]


def _slot_of(effect: Effect) -> Any:
    """The dict and the name that it stores to or deletes, if it does."""
    name = getattr(effect.action, "__name__", None)
    if effect.action is not steps.SET_ITEM and name not in ("__setitem__", "__delitem__"):
        return None
    table, key = effect.args[:2]
    is_named = isinstance(table.real, dict) and key.fixed and type(key.real) is str
    return (id(table.real), key.real) if is_named else None


def check_output(r: Recorder, tensor: Produced) -> None:
    if not transforms.is_wrapped(tensor.real):
        return
    nodes, known = r.graph.nodes, Levels.of(r).spans
    before = nodes[: nodes.index(tensor.node)] if tensor.node in nodes else []
    first = next((node for node in reversed(before) if node in known), next(reversed(known)))
    detail = "a tensor that is kept, printed or used after a break"
    raise known[first].refusal(r, stops.UNSUPPORTED, detail)


def _finish(r: Recorder) -> None:
    if Levels.of(r).open:  # the program has called torch's internals itself
        raise Abandon
    for node, primal, version in Levels.of(r).primals:
        node.kwargs = {"may_copy": versions_of([primal]) == version}
    for node in reversed(r.graph.nodes):
        if node.target != "detach" or node.result is not None:
            break
        # It keeps an operation that may raise in the graph, and that one's level is closed by now.
        node.kind, node.target = FUNCTION, transforms.plain_alias
