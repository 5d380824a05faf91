"""`Tensor.register_hook`, `Tensor.retain_grad`, and the backward hooks of modules."""

from __future__ import annotations

from typing import Any

import torch
from torch.utils.hooks import RemovableHandle

from magneto._torch import custom_backward, gradient_hooks, hook_operators


class Handle(RemovableHandle):
    """It holds the hook itself. An id from torch's count would be another on each call."""

    def __init__(self, hook: Any) -> None:
        self.hook = hook

    def __call__(self, gradients: Any, incoming: Any) -> Any:
        found = None if self.hook is None else self.hook(gradients[0])
        return None if found is None else (found,)

    def remove(self) -> None:
        self.hook = None


def register_hook(tensor: torch.Tensor, hook: Any) -> Handle:
    handle, token = Handle(hook), custom_backward.new_token()
    gradient_hooks.entrust(token, handle)
    hook_operators.hook_tensor(token, tensor)
    return handle


class Node:
    """Takes the hook that a module would register on its node of autograd's."""

    def register_hook(self, hook: Any) -> None:
        self.hook = hook


def wrap_for_module_hooks(register: Any, values: tuple[Any, ...]) -> tuple[Any, list[int]]:
    places = [at for at, value in enumerate(values) if isinstance(value, torch.Tensor)]
    node, token = Node(), custom_backward.new_token()
    register(node)
    gradient_hooks.entrust(token, node.hook)
    wrapped = list(values)
    views = hook_operators.hook_together(token, *[values[at] for at in places])
    for at, view in zip(places, views, strict=True):
        wrapped[at] = view
    return tuple(wrapped) if type(values) is tuple else type(values)(*wrapped), places
