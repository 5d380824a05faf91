"""Saves and restores the state of torch and of tensors around an export."""

from __future__ import annotations

import contextlib
import re
import types
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch import _C
from torch._subclasses.fake_tensor import FakeTensor, unset_fake_temporarily

from magneto._torch import ambient

outside_fake_mode: Any = unset_fake_temporarily
_SETTER = re.compile(r"(^|_)set[_A-Z]")
_KERNEL_CHOICE = re.compile(r"cudnn|mkldnn|onednn|fp32_precision")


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
        if _placement(tensor) != _placement(alias):
            tensor.data = alias
        if version is not None and tensor._version != version:
            _C._autograd._unsafe_set_version_counter((tensor,), (version,))

    return restore


def _placement(tensor: torch.Tensor) -> tuple[Any, ...]:
    storage = _C._storage_address(tensor)  # type: ignore[attr-defined]
    return storage, tensor.storage_offset(), tensor.shape, tensor.stride()


def contents_restorer(alias: torch.Tensor) -> Callable[[], None]:
    with _C._DisableTorchDispatch():
        storage = alias.untyped_storage()
        saved = storage.clone()

    def restore() -> None:
        if storage.nbytes() != saved.nbytes():
            storage.resize_(saved.nbytes())
        storage.copy_(saved)

    return restore


def is_setter(function: Any) -> bool:
    """Whether it is native, and changes one of torch's settings for the whole process."""
    if type(function) is not types.BuiltinFunctionType:
        return False
    is_torchs = str(function.__module__).partition(".")[0] == "torch"
    return is_torchs and bool(_SETTER.search(function.__name__))


def kernel_choice_restorer(
    setter: Any, args: Sequence[Any], kwargs: dict[str, Any]
) -> Callable[[], None] | None:
    """For the setters behind `cudnn.flags` and its like, which leave a graph as it is."""
    getter = getattr(_C, setter.__name__.replace("set", "get"), None)
    if getter is None or not args or not _KERNEL_CHOICE.search(setter.__name__):
        return None
    try:
        before = getter(*args[:-1], **kwargs)
    except (TypeError, RuntimeError):
        return None
    return (lambda: None) if before is None else partial(setter, *args[:-1], before, **kwargs)
