"""Hooks on gradients. The graph registers those on tensors of its own, and any other is a break."""

from __future__ import annotations

from typing import Any

import torch

from magneto._record import sequences, stops
from magneto._record.recorder import Recorder
from magneto._record.registry import handles
from magneto._record.stops import Stop, name_of
from magneto._record.tensors import inputs, operations
from magneto._record.tensors.gradients import has_inner_uses
from magneto._record.values import Constant, Produced, Result, Value
from magneto._torch import gradient_hooks, transforms


@handles(torch.Tensor.register_hook)
def _register_hook(r: Recorder, tensor: Value, /, hook: Value) -> Result:
    _check_own(r, tensor, torch.Tensor.register_hook)
    from magneto._record.tensors import hook_nodes

    return hook_nodes.register_hook(r, tensor, hook)


@handles(torch.Tensor.retain_grad)
def _retain_grad(r: Recorder, tensor: Value, /) -> Value:
    _check_own(r, tensor, torch.Tensor.retain_grad)
    from magneto._record.tensors import hook_nodes  # slow, as it defines an operator

    return hook_nodes.retain_grad(r, tensor)


@handles(torch.Tensor.register_post_accumulate_grad_hook)
def _register_on_leaf(r: Recorder, /, *args: Value, **kwargs: Value) -> Value:
    raise Stop(stops.AUTOGRAD, name_of(torch.Tensor.register_post_accumulate_grad_hook))


@handles(gradient_hooks.WRAP_FOR_MODULE_HOOKS)
def _wrap_for_module_hooks(r: Recorder, hooks: Value, register: Value, values: Value, /) -> Result:
    if issubclass(r.type_of(values), tuple) and torch.is_grad_enabled() and _takes_hooks(r):
        items = sequences.values(r, values)
        given = [inputs.inspect(r, v) for v in items if issubclass(r.type_of(v), torch.Tensor)]
        if all(map(_is_plain, given)) and any(each.real.requires_grad for each in given):
            from magneto._record.tensors import hook_nodes

            return hook_nodes.wrap_for_module_hooks(r, register, values)
    return r.enter(Constant(gradient_hooks.WRAP_FOR_MODULE_HOOKS), [hooks, register, values], {})


def _check_own(r: Recorder, tensor: Value, function: Any) -> None:
    is_own = type(tensor) is Produced and tensor.real.grad_fn is not None
    # For other sizes, the operation may give back its operand, and the hook be on that.
    if not (is_own and not tensor.may_be_operand and _is_plain(tensor) and _takes_hooks(r)):
        r.graph.keeps_history |= has_inner_uses(r, tensor)
        raise Stop(stops.AUTOGRAD, name_of(function))


def _takes_hooks(r: Recorder) -> bool:
    graph = r.graph
    in_subgraph = graph.rebound is not None
    is_watched = r.modes.mode_is_active() or r.modes.entry.forward_ad_level >= 0
    return not (in_subgraph or is_watched or graph.is_closed or graph.differentiates)


def _is_plain(tensor: Value) -> bool:
    return type(tensor.real) in operations.PLAIN_TENSORS and not transforms.is_wrapped(tensor.real)
