"""Hooks on gradients. The graph registers those on tensors of its own, and any other is a break."""

from __future__ import annotations

from functools import partial
from typing import Any

import torch

from magneto._record import sequences, stops
from magneto._record.polyfills import hooks as polyfills
from magneto._record.recorder import Recorder
from magneto._record.registry import handles
from magneto._record.stops import Stop, name_of
from magneto._record.tensors import inputs, operations
from magneto._record.tensors.gradients import has_inner_uses
from magneto._record.values import NONE, Constant, Produced, Result, Value
from magneto._torch import custom_backward, gradient_hooks, transforms
from magneto._trace.graph import FIXED, FUNCTION, Node


@handles(torch.Tensor.register_hook)
def _register_hook(r: Recorder, tensor: Value, /, hook: Value) -> Result:
    _check_own(r, tensor, torch.Tensor.register_hook)
    return r.run(polyfills.register_hook, tensor, hook)


@handles(torch.Tensor.retain_grad)
def _retain_grad(r: Recorder, tensor: Value, /) -> Value:
    _check_own(r, tensor, torch.Tensor.retain_grad)
    if not tensor.real.retains_grad:
        tensor.real.retain_grad()
        token = r.call(Constant(custom_backward.new_token), [], {})
        assert isinstance(token, Value)
        r.effect(gradient_hooks.entrust_retention, token, tensor)
        r.graph.has_hooks = True
        # It follows the tensor through later writes, as a hook does not.
        r.graph.last_changes[partial(_add_retention, token, tensor)] = None
    return NONE


def _add_retention(token: Value, tensor: Value, r: Recorder) -> None:
    assert tensor.node is not None
    operands = token.node, tensor.node
    r.graph.nodes.append(
        Node(FUNCTION, gradient_hooks.retain_gradient, operands, scope=tensor.node.scope)
    )


@handles(torch.Tensor.register_post_accumulate_grad_hook)
def _register_on_leaf(r: Recorder, /, *args: Value, **kwargs: Value) -> Value:
    raise Stop(stops.AUTOGRAD, name_of(torch.Tensor.register_post_accumulate_grad_hook))


@handles(gradient_hooks.WRAP_FOR_MODULE_HOOKS)
def _wrap_for_module_hooks(r: Recorder, hooks: Value, register: Value, values: Value, /) -> Result:
    if issubclass(r.type_of(values), tuple) and torch.is_grad_enabled() and _takes_hooks(r):
        items = sequences.values(r, values)
        given = [inputs.inspect(r, v) for v in items if issubclass(r.type_of(v), torch.Tensor)]
        if all(map(_is_plain, given)) and any(each.real.requires_grad for each in given):
            return r.run(polyfills.wrap_for_module_hooks, register, values)
    return r.enter(Constant(gradient_hooks.WRAP_FOR_MODULE_HOOKS), [hooks, register, values], {})


def _check_own(r: Recorder, tensor: Value, function: Any) -> None:
    is_own = type(tensor) is Produced and tensor.real.grad_fn is not None
    # For other sizes, the operation may give back its operand, and the hook be on that.
    if not (is_own and not tensor.may_be_operand and _is_plain(tensor) and _takes_hooks(r)):  # type: ignore[attr-defined]
        r.graph.keeps_history |= has_inner_uses(r, tensor)
        raise Stop(stops.AUTOGRAD, name_of(function))


def _takes_hooks(r: Recorder) -> bool:
    graph = r.graph
    in_subgraph = graph.rebound is not None
    is_watched = r.modes.mode_is_active() or r.modes.entry.forward_ad_level >= 0
    return not (in_subgraph or is_watched or graph.is_closed or graph.differentiates)


def _is_plain(tensor: Value) -> bool:
    return type(tensor.real) in operations.PLAIN_TENSORS and not transforms.is_wrapped(tensor.real)


@handles(gradient_hooks.entrust)
def _entrust(r: Recorder, token: Value, hook: Value, /) -> Value:
    gradient_hooks.entrust(token.real, hook.real)
    r.effect(gradient_hooks.entrust, token, hook)
    r.graph.has_hooks = True
    return NONE


@handles(gradient_hooks.hook_tensor)
def _hook_tensor(r: Recorder, token: Value, tensor: Value, /) -> Value:
    gradient_hooks.hook_tensor(token.real, tensor.real)
    r.graph.add(r, FUNCTION, gradient_hooks.hook_tensor, (token.node, tensor.node), {}, FIXED)
    return NONE


@handles(gradient_hooks.hook_together)
def _hook_together(r: Recorder, /, *args: Value) -> Value:
    hook = gradient_hooks.hook_together
    return operations.record(r, FUNCTION, hook, hook, hook.__name__, list(args), {})
