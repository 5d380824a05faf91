"""The parts of torch's C code that call back into Python, or that older code makes tensors with."""

from __future__ import annotations

from typing import Any

import torch

from magneto._torch import ambient

_ENABLED = ambient.OverridesState.ENABLED
_SUBCLASSES_DISABLED = ambient.OverridesState.SUBCLASSES_DISABLED


def call_overrides(function: Any, by_mode: bool, operands: Any, args: Any, kwargs: Any) -> Any:
    classes = tuple([type(operand) for operand in operands])
    call = (function, classes, args, kwargs) if kwargs else (function, classes, args)
    if by_mode:
        mode = ambient.pop_mode()
        try:
            result = mode.__torch_function__(*call)
        finally:
            ambient.push_mode(mode)
        if result is not NotImplemented:
            return result
    for operand in operands:
        result = operand.__torch_function__(*call)
        if result is not NotImplemented:
            return result
    raise TypeError(
        f"Multiple dispatch failed for '{function.__name__}'; "
        "all __torch_function__ handlers returned NotImplemented"
    )


class OverridesBlock:
    """Stands in for torch's blocks that switch `__torch_function__`, whose state lies in C."""

    __slots__ = ("_before", "_state")

    def __init__(self, state: Any) -> None:
        self._state = state

    def __enter__(self) -> None:
        self._before = ambient.overrides_state()
        if self._state is not _SUBCLASSES_DISABLED or self._before is _ENABLED:
            ambient.set_overrides_state(self._state)

    def __exit__(self, *exception: Any) -> None:
        ambient.set_overrides_state(self._before)


def legacy_tensor(dtype: torch.dtype, device: Any, args: tuple[Any, ...]) -> torch.Tensor:
    """`torch.FloatTensor(...)` and its like."""
    if len(args) != 1 or isinstance(args[0], int):
        return torch.empty(args or (0,), dtype=dtype, device=device)
    if isinstance(args[0], torch.Size):
        return torch.empty(args[0], dtype=dtype, device=device)
    if isinstance(args[0], torch.Tensor):
        return args[0][...]
    return torch.tensor(args[0], dtype=dtype, device=device)


def stack_of(data: Any, dtype: torch.dtype, device: Any) -> torch.Tensor:
    """`torch.tensor` of nested lists that hold tensors, or numbers that vary."""
    if isinstance(data, torch.Tensor):
        return data.detach().reshape(()).to(device=device, dtype=dtype, copy=True)
    if isinstance(data, (list, tuple)):
        return torch.stack([stack_of(item, dtype, device) for item in data])
    return torch.full((), data, dtype=dtype, device=device)


class _IdleContext:
    """The `ctx` of a custom function whose backward will never run."""

    def __init__(self, needs_input_grad: tuple[bool, ...]) -> None:
        self.needs_input_grad = needs_input_grad

    def save_for_backward(self, *tensors: Any) -> None:
        pass

    save_for_forward = mark_dirty = mark_non_differentiable = set_materialize_grads = (
        save_for_backward
    )


def apply_forward_only(cls: Any, takes_context: bool, args: tuple[Any, ...]) -> Any:
    wanted = tuple([isinstance(arg, torch.Tensor) and arg.requires_grad for arg in args])
    context = _IdleContext(wanted)
    with torch.no_grad():
        result = cls.forward(context, *args) if takes_context else cls.forward(*args)
        if not takes_context:
            cls.setup_context(context, args, result)
    if isinstance(result, tuple):
        return tuple([_without_history(item) for item in result])
    return _without_history(result)


def _without_history(result: Any) -> Any:
    return result.detach() if isinstance(result, torch.Tensor) and result.requires_grad else result
