"""Puts hooks on gradients into the graph: a node registers each, and an effect hands it over."""

from __future__ import annotations

from functools import partial

from magneto._record.polyfills import hooks as polyfills
from magneto._record.recorder import Recorder
from magneto._record.registry import handles
from magneto._record.tensors import custom_functions, operations
from magneto._record.values import NONE, Result, Value
from magneto._torch import gradient_hooks, hook_operators
from magneto._trace.graph import FIXED, FUNCTION, Node


def register_hook(r: Recorder, tensor: Value, hook: Value) -> Result:
    return r.run(polyfills.register_hook, tensor, hook)


def wrap_for_module_hooks(r: Recorder, register: Value, values: Value) -> Result:
    return r.run(polyfills.wrap_for_module_hooks, register, values)


def retain_grad(r: Recorder, tensor: Value) -> Value:
    if not tensor.real.retains_grad:
        tensor.real.retain_grad()
        token = custom_functions._new_token(r)
        r.effect(gradient_hooks.entrust_retention, token, tensor)
        r.graph.has_hooks = True
        # It follows the tensor through later writes, as a hook does not.
        r.graph.last_changes[partial(_add_retention, token, tensor)] = None
    return NONE


def _add_retention(token: Value, tensor: Value, r: Recorder) -> None:
    assert tensor.node is not None
    operands = token.node, tensor.node
    r.graph.nodes.append(
        Node(FUNCTION, hook_operators.retain_gradient, operands, scope=tensor.node.scope)
    )


@handles(gradient_hooks.entrust)
def _entrust(r: Recorder, token: Value, hook: Value, /) -> Value:
    gradient_hooks.entrust(token.real, hook.real)
    r.effect(gradient_hooks.entrust, token, hook)
    r.graph.has_hooks = True
    return NONE


@handles(hook_operators.hook_tensor)
def _hook_tensor(r: Recorder, token: Value, tensor: Value, /) -> Value:
    hook_operators.hook_tensor(token.real, tensor.real)
    r.graph.add(r, FUNCTION, hook_operators.hook_tensor, (token.node, tensor.node), {}, FIXED)
    return NONE


@handles(hook_operators.hook_together)
def _hook_together(r: Recorder, /, *args: Value) -> Value:
    hook = hook_operators.hook_together
    return operations.apply_function(r, hook, list(args))
