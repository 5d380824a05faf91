"""Saves and restores the state of torch and of tensors around an export."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import _C
from torch._subclasses.fake_tensor import FakeTensor, unset_fake_temporarily

from magneto._torch import ambient

outside_fake_mode: Any = unset_fake_temporarily


def is_fake(value: Any) -> bool:
    return isinstance(value, FakeTensor)


def stand_in_for(fake: torch.Tensor) -> torch.Tensor:
    """Its memory is never touched, so on the CPU it takes none."""
    made = torch.empty_strided(fake.shape, fake.stride(), dtype=fake.dtype, device=fake.device)
    if isinstance(fake, torch.nn.Parameter):
        return torch.nn.Parameter(made, fake.requires_grad)
    return made.requires_grad_(fake.requires_grad)


@contextlib.contextmanager
def keeping_modes() -> Iterator[None]:
    state, details = ambient.Ambient(*ambient.current()), ambient.autocast_details()
    attention, overrides = ambient.attention_choice(), ambient.overrides_state()
    modes = [ambient.mode_at(index) for index in range(ambient.mode_count())]
    try:
        with torch.inference_mode(state.inference):
            ambient.restore(state)
            yield
    finally:
        ambient.restore(state)
        ambient.set_autocast_details(details)
        ambient.set_attention_choice(attention)
        ambient.set_overrides_state(overrides)
        for _ in range(ambient.mode_count()):
            ambient.pop_mode()
        for mode in modes:
            ambient.push_mode(mode)


def tensor_restorer(tensor: torch.Tensor, alias: torch.Tensor) -> Callable[[], None]:
    """For all but its contents. `alias` was detached from it just now."""
    requires_grad, is_leaf = tensor.requires_grad, tensor.is_leaf
    version = None if tensor.is_inference() else tensor._version

    def restore() -> None:
        if is_leaf and not tensor.is_leaf and not tensor._is_view():
            tensor.detach_()
        if tensor.is_leaf and tensor.requires_grad != requires_grad:
            tensor.requires_grad = requires_grad
        if _C._storage_address(tensor) != _C._storage_address(alias):  # type: ignore[attr-defined]
            tensor.data = alias
        if version is not None and tensor._version != version:
            _C._autograd._unsafe_set_version_counter((tensor,), (version,))

    return restore


def contents_restorer(alias: torch.Tensor) -> Callable[[], None]:
    with _C._DisableTorchDispatch():
        storage = alias.untyped_storage()
        saved = storage.clone()
    return lambda: storage.copy_(saved) and None
