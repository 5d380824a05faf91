"""Runs a captured graph in the way that torch's tracing needs to see it."""

from __future__ import annotations

from typing import Any

import torch
from torch import fx

from magneto._export.branches.autocasting import Blocks
from magneto._torch import ambient, export_conds, export_symbols, higher_order, transforms

_STEPS = transforms.OPENING | transforms.CLOSING | transforms.WRAPPING | transforms.UNWRAPPING
_TRACEABLE = {id(own): torchs for own, torchs in _STEPS.items()}


class Runner(fx.Interpreter):
    """A stretch with gradients off becomes one whose operands are detached.

    torch would make it a subgraph, and cannot load all of those again.
    """

    def __init__(self, module: torch.nn.Module, graph: fx.Graph | None = None) -> None:
        super().__init__(module, graph=graph)
        self.extra_traceback = False
        self.autocast = Blocks()
        self._has_grad = True
        self._detached: dict[fx.Node, Any] = {}  # the nodes that need no gradient in this stretch

    def run_node(self, node: fx.Node) -> Any:
        if node.op == "call_function" and (switch := _SWITCHES.get(id(node.target))):
            before, args = self._has_grad, self.fetch_args_kwargs_from_env(node)[0]
            self._has_grad, self._detached = switch(*args), {}
            return before
        if self._has_grad or node.op not in ("call_function", "call_method"):
            return super().run_node(node)
        originals = {
            each: self.env[each] for each in node.all_input_nodes if _is_float(self.env[each])
        }
        if node.target in ("size", "stride"):
            originals = {}
        for each, tensor in originals.items():
            if each not in self._detached:
                with self._set_current_node(node):
                    self._detached[each] = tensor.detach()
            self.env[each] = self._detached[each]
        result = self._detached[node] = super().run_node(node)
        self.env.update(originals)
        # What is written in place keeps its history.
        return next((t for each, t in originals.items() if self._detached[each] is result), result)

    def call_function(self, target: Any, args: Any, kwargs: Any) -> Any:
        if target is higher_order.cond:
            with self.autocast.left() as blocks:
                return export_conds.trace(*_with_distinct_operands(blocks, *args))
        if target is ambient.enter_autocast:  # tracing would note the call, and not make it
            return self.autocast.enter(args)
        if target is ambient.exit_autocast:
            return self.autocast.exit()
        return super().call_function(_TRACEABLE.get(id(target), target), args, kwargs)


# Each gives whether gradients are on afterwards. Entering gives what they were before.
_SWITCHES: dict[int, Any] = {
    id(ambient.set_grad_enabled): bool,
    id(ambient.enter_inference_mode): lambda mode: not mode,
    id(ambient.exit_inference_mode): bool,
}


def _is_float(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and (value.is_floating_point() or value.is_complex())


def _with_distinct_operands(
    blocks: Any, pred: Any, true: Any, false: Any, operands: Any
) -> tuple[Any, ...]:
    """torch names an arm's parameters after the operands, so two equal sizes would clash."""
    expression = export_symbols.expression
    keys = [
        (expression(each),) if isinstance(each, torch.SymInt) else id(each) for each in operands
    ]
    distinct = dict(zip(keys, operands, strict=True))
    places = list(map(list(distinct).index, keys))

    def spread(arm: fx.GraphModule) -> Any:
        def run(*given: Any) -> Any:
            with (runner := Runner(arm)).autocast.entered(blocks):
                return runner.run(*map(given.__getitem__, places))

        return run

    return pred, spread(true), spread(false), tuple(distinct.values())
