"""Nodes of autograd's graph: finding them, and stepping in when they run."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar

import torch
from torch import _C, Tensor

Function = TypeVar("Function")
Edge = tuple[Any, int]  # a node, and which of its tensors is meant

_COMPILED = "CompiledFunctionBackward"
_COPIES = ("torch::autograd::CopyBackwards", "torch::autograd::CopySlices")


def untraced(function: Function) -> Function:
    """Compiled autograd has Dynamo trace whatever it finds on nodes."""
    return torch._disable_dynamo(function)  # type: ignore[no-any-return, call-overload]


def edge_of(tensor: Tensor) -> Edge:
    if tensor.grad_fn is not None:
        return tensor.grad_fn, tensor.output_nr
    with torch.enable_grad():
        return tensor.view_as(tensor).grad_fn.next_functions[0]  # type: ignore[union-attr]


def compiled_edge_behind(result: Tensor) -> Edge:
    """`result` must be no input and no view of one: those lead to the nodes of earlier calls."""
    node, number = result.grad_fn, result.output_nr
    while node is not None and node.name() != _COMPILED:
        node, number = node.next_functions[0] if node.next_functions else (None, 0)
    return node, number


def compiled_edge_written_to(written: Tensor) -> Edge:
    """AOTAutograd copies the new value of an input that needs a gradient into it afterwards."""
    base = base_with_history(written)
    copy: Any = (written if base is None else base).grad_fn
    if copy is not None and copy.name() in _COPIES:
        node, number = copy.next_functions[-1]
        if node is not None and node.name() == _COMPILED:
            return node, number
    return None, 0


def base_with_history(tensor: Tensor) -> Tensor | None:
    base = tensor._base
    return base if base is not None and base.requires_grad else None


def same_view_of(base: Tensor, view: Tensor) -> Tensor:
    made: Tensor = view._view_func_unsafe(base)  # type: ignore[attr-defined]
    allow_writes_as_to(view, made)
    return made


def allow_writes_as_to(model: Tensor, view: Tensor) -> None:
    """Autograd refuses writes to a view that a `Function` gave, lest its backward be skipped."""
    autograd: Any = _C._autograd
    autograd._set_creation_meta(view, autograd._get_creation_meta(model))


def noting_hooks(function: Any) -> Any:
    """Makes the nodes of an `autograd.Function` remember their hooks, which outlive the tensors."""
    base: Any = _C._FunctionBase

    def register_table(node: Any, tensor: Tensor) -> None:
        vars(node).setdefault("hook_tables", []).append(tensor._backward_hooks)
        base._register_hook_dict(node, tensor)

    def register(name: str) -> Callable[[Any, Any], Any]:
        def on_node(node: Any, hook: Any) -> Any:
            handle = getattr(base, name)(node, hook)
            vars(node).setdefault("hook_tables", []).append(handle.hooks_dict_ref())
            return handle

        return on_node

    function._backward_cls._register_hook_dict = register_table
    function._backward_cls.register_hook = register("register_hook")
    function._backward_cls.register_prehook = register("register_prehook")
    return function


def noted_hooks(node: Any) -> Sequence[dict[int, Any]]:
    return getattr(node, "hook_tables", ())


def intercept_backward(node: Any, run: Callable[[Any, Any, Callable[[], Any]], Any]) -> None:
    """`run` takes the Python node, its incoming gradients, and a call of its own backward."""
    held = weakref.ref(node)
    missing: list[int] = []  # the engine fills in zeros for these before it calls the node

    def note_missing(incoming: Sequence[Any]) -> None:
        missing[:] = [number for number, each in enumerate(incoming) if each is None]

    def enter(name: str, incoming: Sequence[Any], *args: Any) -> Any:
        node, given = held(), [None if n in missing else each for n, each in enumerate(incoming)]
        return run(node, given, lambda: _as_tuple(getattr(type(node), name)(node, *args)))

    node.register_prehook(note_missing)
    node.apply = lambda *incoming: enter("apply", incoming, *incoming)
    node.apply_boxed = lambda incoming: enter("apply_boxed", incoming, incoming)


def _as_tuple(gradients: Any) -> Sequence[Any]:
    return gradients if isinstance(gradients, tuple | list) else (gradients,)


def once(function: Callable[..., Any], memories: list[dict[Any, Any]]) -> Callable[..., Any]:
    """Until `memories` is emptied, all calls get the answer of the first."""
    key = object()

    def call(*args: Any) -> Any:
        if not memories:
            return function(*args)
        if key not in memories[0]:
            memories[0][key] = function(*args)
        return memories[0][key]

    return call


def run_python_nodes_once(
    tensors: Iterable[Any], ends: Iterable[Edge], memories: list[dict[Any, Any]]
) -> None:
    seen = {None, *(node for node, _ in ends)}
    pending = [getattr(tensor, "grad_fn", None) for tensor in tensors]
    while pending:
        if (node := pending.pop()) not in seen:
            seen.add(node)
            pending += [earlier for earlier, _ in node.next_functions]  # type: ignore[union-attr]
            if isinstance(node, _C._FunctionBase):
                intercept_backward(node, once(lambda node, incoming, own: own(), memories))


def flatten(tensors: list[Tensor]) -> Tensor:
    """One copy of them all."""
    flat: Tensor = _C._nn.flatten_dense_tensors(tensors)  # type: ignore[attr-defined]
    return flat.clone() if len(tensors) == 1 else flat
