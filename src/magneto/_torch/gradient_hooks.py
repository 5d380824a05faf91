"""Hooks on gradients inside a graph.

A hook is never traced: it runs as Python when autograd reaches it, so nothing that it reads needs a
guard. It rides on the storage of a token, which is a graph input.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import _C, Tensor
from torch.utils.hooks import BackwardHook

from magneto._torch.autograd_nodes import Edge, edge_of, once

Gradients = Sequence[Tensor | None]
# As on an autograd node: it takes what the node gives and what it got, and may replace the first.
Hook = Callable[[Gradients, Gradients], Gradients | None]

_OPERATORS = "magneto._torch.hook_operators"  # slow to import, as it defines an operator
WRAP_FOR_MODULE_HOOKS = BackwardHook._apply_on_tensors


class OwnHook:
    """A hook of Magneto's on a result. It needs no more of the gradient than comes from outside."""

    __torch_unserializable__ = True

    def __init__(self, run: Callable[[Any], Any], retains: bool = False) -> None:
        self._run, self.retains = run, retains

    def __call__(self, gradient: Any) -> Any:
        return self._run(gradient)


def entrust(token: Tensor, hook: Hook | None) -> None:
    with _C.DisableTorchFunction():
        token.untyped_storage().magneto_hook = hook  # type: ignore[attr-defined]


def _hook_of(token: Tensor) -> Hook | None:
    with _C.DisableTorchFunction():
        storage: Any = token.untyped_storage()
    if not hasattr(storage, "magneto_hook"):
        raise RuntimeError(
            "A hook on a gradient needs the graph's own inputs, and the backend ran it on copies. "
            "Pass the inputs on as they are, or use another backend."
        )
    return storage.magneto_hook  # type: ignore[no-any-return]


def run(token: Tensor, gradients: Gradients, incoming: Gradients) -> Gradients | None:
    hook = _hook_of(token)
    return None if hook is None else hook(gradients, incoming)


def run_on_tensor(token: Tensor, gradient: Tensor | None, runner: Any = run) -> Tensor | None:
    found: Gradients | None = runner(token, (gradient,), ())
    return gradient if found is None else found[0]


def are_in(graph: torch.fx.Graph) -> bool:
    return any(getattr(node.target, "__module__", None) == _OPERATORS for node in graph.nodes)


def stand_in(token: Tensor | None, memories: list[dict[Any, Any]]) -> Tensor:
    """A token with no hook, or one whose hook runs once for as long as there are `memories`."""
    made = torch.empty(1, dtype=torch.uint8, device="cpu")
    entrust(made, None if token is None else once(partial(run, token), memories))
    return made


def entrust_retention(token: Tensor, result: Tensor) -> None:
    """A compiled graph's result gets only what comes from outside. The hook knows the total."""
    entrust(token, None)
    if result.retains_grad:
        return
    held = weakref.ref(result)
    node = weakref.ref(result.grad_fn) if isinstance(result.grad_fn, _C._FunctionBase) else None

    def before(gradient: Any) -> None:
        if (tensor := held()) is not None and (node is None or tensor.grad_fn is node()):
            entrust(token, partial(_retain, held, tensor.grad, weakref.ref(token)))

    result.retain_grad()
    result.register_hook(OwnHook(before, retains=True))


def _retain(held: Any, earlier: Tensor | None, token: Any, gradients: Any, incoming: Any) -> None:
    entrust(token(), None)
    if (tensor := held()) is not None and (total := gradients[0]) is not None:
        tensor.grad = total.clone() if earlier is None else earlier + total


class Noted(NamedTuple):
    token: Tensor
    tensor: Tensor
    edge: Edge
    is_on_tensor: bool


_noted: ContextVar[list[Noted] | None] = ContextVar("noted_hooks", default=None)


@contextmanager
def noting() -> Iterator[list[Noted]]:
    noted: list[Noted] = []
    before = _noted.set(noted)
    try:
        yield noted
    finally:
        _noted.reset(before)


def note(token: Tensor, tensor: Tensor, is_on_tensor: bool) -> None:
    if (noted := _noted.get()) is not None:
        noted.append(Noted(token, tensor, edge_of(tensor), is_on_tensor))
