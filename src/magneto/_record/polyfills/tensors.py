"""The parts of torch's C code that call back into Python, or that older code makes tensors with."""

from __future__ import annotations

import contextlib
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


def choose_attention(backends: Any, set_priority: bool = False) -> Any:
    before = ambient.attention_choice()
    ambient.set_attention_choice(ambient.attention_choice_within(backends, set_priority))
    try:
        yield {}
    finally:
        ambient.set_attention_choice(before)


class IdleLabel(contextlib.ContextDecorator):
    """A `record_function` that no profiler is watching."""

    def __init__(self, name: str, args: str | None = None) -> None:
        self.name, self.args = name, args

    def __enter__(self) -> IdleLabel:
        return self

    def __exit__(self, *exception: Any) -> None:
        pass


def index_by_number(method: Any, tensor: Any, dim: int, number: Any, *rest: Any) -> Any:
    position = number if type(number) is int else number.item()
    return method(torch.select(tensor, dim, position), *rest)


def make_requiring_grad(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return function(*args, **kwargs, requires_grad=False).requires_grad_()


def shallow_copy(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.data.requires_grad_() if tensor.requires_grad else tensor.data


def legacy_tensor(dtype: torch.dtype, device: Any, args: tuple[Any, ...]) -> torch.Tensor:
    """`torch.FloatTensor(...)` and its like."""
    if len(args) != 1 or isinstance(args[0], int):
        return torch.empty(args or (0,), dtype=dtype, device=device)
    if isinstance(args[0], torch.Size):
        return torch.empty(args[0], dtype=dtype, device=device)
    if isinstance(args[0], torch.Tensor):
        return args[0][...]
    return torch.tensor(args[0], dtype=dtype, device=device)


def grow_from_nothing(tensor: torch.Tensor, sizes: tuple[Any, ...]) -> torch.Tensor:
    """`resize_` of an empty tensor, in the one form that every release can functionalise."""
    return tensor.resize_as_(tensor.new_empty(*sizes))


def stack_of(data: Any, dtype: torch.dtype, device: Any) -> torch.Tensor:
    """`torch.tensor` of nested lists that hold tensors, or numbers that vary."""
    if isinstance(data, torch.Tensor):
        return data.detach().reshape(()).to(device=device, dtype=dtype, copy=True)
    if isinstance(data, (list, tuple, range)):
        return torch.stack([stack_of(item, dtype, device) for item in data])
    return torch.full((), data, dtype=dtype, device=device)


Runs = tuple[tuple[int, int], ...]


def pack(padded: torch.Tensor, runs: Runs, batch_first: bool) -> Any:
    by_step = padded.transpose(0, 1) if batch_first else padded
    parts, batch_sizes, start = [], [], 0
    for steps, size in runs:
        parts.append(by_step[start : start + steps, :size].flatten(0, 1))
        batch_sizes += [size] * steps
        start += steps
    return torch.cat(parts), torch.tensor(batch_sizes, device="cpu")


def _stretches(data: torch.Tensor, runs: Runs) -> list[torch.Tensor]:
    parts = torch.split(data, [steps * size for steps, size in runs])
    return [torch.unflatten(part, 0, run) for part, run in zip(parts, runs, strict=True)]


def pad(
    data: torch.Tensor, runs: Runs, batch_first: bool, filler: float, lengths: Any, total: int
) -> Any:
    padded, start = data.new_full((total, len(lengths), *data.shape[1:]), filler), 0
    for part in _stretches(data, runs):
        padded[start : start + len(part), : part.size(1)] = part
        start += len(part)
    return padded.transpose(0, 1) if batch_first else padded, torch.tensor(lengths, device="cpu")


def recur(function: Any, data: Any, runs: Runs, hidden: Any, weights: Any, *settings: Any) -> Any:
    """A recurrent network over packed data, one layer and direction at a time."""
    has_biases, layers, dropout, training, bidirectional = settings
    states = [hidden] if isinstance(hidden, torch.Tensor) else hidden
    directions = 2 if bidirectional else 1
    count, finals = len(weights) // (layers * directions), []
    for layer in range(layers):
        parts, outputs = _stretches(torch.dropout(data, dropout, training and layer > 0), runs), []
        for direction in range(directions):
            index = layer * directions + direction
            own = weights[index * count : (index + 1) * count], has_biases, 1, 0.0, training
            first = [state[index : index + 1] for state in states]
            output, last = _sweep(function, parts, first, own, backward=direction == 1)
            outputs.append(output)
            finals.append(last)
        data = torch.cat(outputs, 1)
    return data, *[torch.cat(each) for each in zip(*finals, strict=True)]


def recur_by_layers(function: Any, data: Any, hidden: Any, weights: Any, *settings: Any) -> Any:
    """A recurrent network in training, with the dropout between its layers spelt out."""
    has_biases, layers, dropout, _, bidirectional, batch_first = settings
    is_lstm, directions = not isinstance(hidden, torch.Tensor), 2 if bidirectional else 1
    count, finals = len(weights) // layers, []
    data = data.transpose(0, 1) if batch_first else data  # masks are drawn with time outermost
    for layer in range(layers):
        rows = slice(layer * directions, (layer + 1) * directions)
        first = [state[rows] for state in hidden] if is_lstm else hidden[rows]
        own = weights[layer * count : (layer + 1) * count], has_biases, 1, 0.0, True, bidirectional
        data, *last = function(
            torch.dropout(data, dropout, True) if layer else data, first, *own, False
        )
        finals.append(last)
    data = data.transpose(0, 1) if batch_first else data
    return data, *[torch.cat(each) for each in zip(*finals, strict=True)]


def _sweep(function: Any, parts: Any, states: Any, settings: Any, backward: bool) -> Any:
    outputs = []
    for part in reversed(parts) if backward else parts:
        size = part.size(1)
        live = [state[:, :size] for state in states]
        steps = part.flip(0) if backward else part
        output, *live = function(steps, live if len(live) > 1 else live[0], *settings, False, False)
        states = [torch.cat([new, old[:, size:]], 1) for new, old in zip(live, states, strict=True)]
        outputs.append((output.flip(0) if backward else output).flatten(0, 1))
    return torch.cat(outputs[::-1] if backward else outputs), states
