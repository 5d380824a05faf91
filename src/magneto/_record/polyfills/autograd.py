"""`torch.autograd.Function.apply`."""

from __future__ import annotations

import warnings
from typing import Any

import torch

from magneto._record.polyfills.history import without_history
from magneto._torch import custom_backward


class Context:
    """The `ctx` of a custom function."""

    to_save: tuple[Any, ...] = ()
    dirty_tensors: tuple[Any, ...] = ()
    non_differentiable: tuple[Any, ...] = ()
    materialize_grads = True
    saved_tensors: tuple[Any, ...] = ()

    def __init__(self, function: Any, needs_input_grad: tuple[bool, ...]) -> None:
        self._forward_cls = function
        self.needs_input_grad = needs_input_grad

    def save_for_backward(self, *tensors: Any) -> None:
        self.to_save = tensors

    def save_for_forward(self, *tensors: Any) -> None:
        pass

    def mark_dirty(self, *tensors: Any) -> None:
        self.dirty_tensors = tensors

    def mark_non_differentiable(self, *tensors: Any) -> None:
        self.non_differentiable = tensors

    def set_materialize_grads(self, value: bool) -> None:
        self.materialize_grads = value

    @property
    def saved_variables(self) -> tuple[Any, ...]:
        message = "'saved_variables' is deprecated; use 'saved_tensors'"
        warnings.warn(message, DeprecationWarning, stacklevel=2)
        return self.saved_tensors


def apply(cls: Any, takes_context: bool, args: tuple[Any, ...]) -> Any:
    if not takes_context:
        missing = cls.forward.__code__.co_argcount - len(args)
        if missing > 0 and cls.forward.__defaults__:
            args += cls.forward.__defaults__[-missing:]
    wanted = tuple([isinstance(arg, torch.Tensor) and arg.requires_grad for arg in args])
    context = Context(cls, wanted)
    with torch.no_grad():
        result = cls.forward(context, *args) if takes_context else cls.forward(*args)
        if not takes_context:
            cls.setup_context(context, args, result)
    results = result if isinstance(result, tuple) else (result,)
    if True in wanted and torch.is_grad_enabled():
        results = connect(context, args, results)
    else:
        results = tuple([without_history(item, context.dirty_tensors) for item in results])
    return results if isinstance(result, tuple) else results[0]


def connect(
    context: Context,
    args: Any,
    results: Any,
    held_names: tuple[str, ...] = (),
    reached: int | None = None,
) -> Any:
    """The attributes in `held_names` go through the graph, so that they need not be its outputs."""
    saved, dirty, constant = context.to_save, context.dirty_tensors, context.non_differentiable
    context.to_save = context.dirty_tensors = context.non_differentiable = ()
    held = [getattr(context, name) for name in held_names]
    for name in held_names:
        delattr(context, name)
    token = custom_backward.new_token()
    parameters = [each if isinstance(each, torch.nn.Parameter) else None for each in saved]
    custom_backward.entrust(token, context._forward_cls, context, held_names, parameters)
    inputs, outputs = _only_tensors(args), _only_tensors(results)
    attached = custom_backward.attach_backward(
        token, inputs, outputs, saved, held, dirty, constant, context.materialize_grads, reached
    )
    return tuple([old if new is None else new for old, new in zip(results, attached, strict=True)])


def _only_tensors(values: Any) -> list[torch.Tensor | None]:
    return [value if isinstance(value, torch.Tensor) else None for value in values]


def run_backward(context: Context, held_names: Any, held: Any, saved: Any, grads: Any) -> Any:
    """The gradients that are needed. The function gets a `ctx` that it may change."""
    function, needed = context._forward_cls, context.needs_input_grad
    own = Context(function, needed)
    vars(own).update(vars(context))
    vars(own).update(zip(held_names, held, strict=True), saved_tensors=tuple(saved))
    has_vjp = function.vjp is not torch.autograd.Function.vjp
    with torch.no_grad():
        found = (function.vjp if has_vjp else function.backward)(own, *grads)
    found = found if isinstance(found, tuple) else (found,)
    if len(found) < len(needed) or any([extra is not None for extra in found[len(needed) :]]):
        raise RuntimeError  # the pass then runs natively, and says what is wrong
    return [each if is_needed else None for each, is_needed in zip(found, needed, strict=False)]
