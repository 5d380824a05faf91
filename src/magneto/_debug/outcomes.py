"""All that can be seen of one run of a graph: its results, its inputs after it, and gradients."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from magneto._backends.attempt import Compiled
from magneto._debug.snapshots import Copies, bytes_under, has_memory
from magneto._torch import ambient, tensors
from magneto._torch.storages import storage_groups, storage_id

RESULT, INPUT, GRADIENT = "result", "input", "gradient of input"
_SHARED_INPUT, _SHARED_RESULT = "aliased input", "aliased earlier result"
SHARED = {_SHARED_INPUT: INPUT, _SHARED_RESULT: RESULT}  # facts that are positions, and of what
_NUMBERS = {bool: torch.bool, int: torch.int64, float: torch.float64, complex: torch.complex128}
_NO_MODE = contextlib.nullcontext()


class Part(NamedTuple):
    kind: str
    position: int

    def __str__(self) -> str:
        return f"{self.kind} {self.position}"


class Seen(NamedTuple):
    values: Tensor | None  # dense, and without history
    facts: dict[str, Any]  # no rounding changes these
    layout: dict[str, Any]  # it may follow from values


Outcome = dict[Part, Seen]


class BackwardFailed(Exception):
    """Its cause is what the backward pass raised."""


def outcome_of(results: Sequence[Any], inputs: Sequence[Any]) -> Outcome:
    owners = {storage_id(each): at for at, each in enumerate(inputs) if _is_stored(each)}
    outcome = {}
    for position, result in enumerate(results):
        seen = outcome[Part(RESULT, position)] = _seen(result)
        if _is_stored(result):
            seen.layout[_SHARED_INPUT] = owners.get(storage_id(result))
    for position, earlier in _overlaps(results):
        outcome[Part(RESULT, position)].layout[_SHARED_RESULT] = earlier
    for position, value in enumerate(inputs):
        if isinstance(value, Tensor):
            outcome[Part(INPUT, position)] = _seen(value)
    return outcome


def _overlaps(results: Sequence[Any]) -> Iterator[tuple[int, int | None]]:
    """A backend may put results side by side in one buffer, so a shared storage says too little."""
    for group in storage_groups([each if _is_stored(each) else None for each in results]):
        spans = {position: bytes_under(results[position]) for position in group}
        for index, (position, (start, end)) in enumerate(spans.items()):
            met = (at for at in group[:index] if spans[at][0] < end and start < spans[at][1])
            yield position, next(met, None)


def _is_stored(value: Any) -> bool:
    return has_memory(value) and value.numel() > 0


def _seen(value: Any) -> Seen:
    if not isinstance(value, Tensor):
        dtype = _NUMBERS.get(type(value))
        if type(value) is int and value.bit_length() > 63:
            value, dtype = float(value), torch.float64
        values = torch.tensor(value, dtype=dtype, device="cpu") if dtype else None
        return Seen(values, {"type": type(value).__name__}, {})
    facts = {"type": "Tensor", "dtype": value.dtype, "device": value.device}
    facts |= {"layout": value.layout, "requires_grad": value.requires_grad}
    values = _dense(value.detach())
    layout: dict[str, Any] = {"shape": tuple(values.shape)}
    if _is_stored(value):  # nothing steps along a dimension of one element
        steps = zip(value.stride(), value.shape, strict=True)
        layout["strides"] = tuple(stride if size > 1 else 0 for stride, size in steps)
    return Seen(None if value.is_meta else values, facts, layout)


def _dense(tensor: Tensor) -> Tensor:
    if tensor.is_nested:
        return torch.cat([each.flatten() for each in tensor.unbind()])
    if tensor.is_quantized:
        return tensor.dequantize()
    return tensor if tensor.layout is torch.strided else tensor.to_dense()


def gradients_of(results: Sequence[Any], copies: Copies, mode: Any = _NO_MODE) -> Outcome:
    """Of a weighted sum of all that has history. The weights are the same in any precision."""
    candidates = [*results, *(each for at, each in enumerate(copies.inputs) if at in copies.leaves)]
    roots = {
        position: each
        for position, each in enumerate(candidates)
        if isinstance(each, Tensor) and each.grad_fn is not None
    }
    if not roots or not copies.leaves:
        return {}
    outside_autocast = ambient.Ambient(*ambient.current())._replace(inference=False, autocast=())
    with sandbox(outside_autocast):
        try:
            weights = [_weights(position, root) for position, root in roots.items()]
            with mode:
                found = torch.autograd.grad(
                    [*roots.values()], [*copies.leaves.values()], weights, allow_unused=True
                )
        except Exception as error:
            raise BackwardFailed from error
    outcome = {}
    for (position, leaf), gradient in zip(copies.leaves.items(), found, strict=True):
        values = torch.zeros_like(_dense(leaf)) if gradient is None else _dense(gradient)
        outcome[Part(GRADIENT, position)] = _seen(values)._replace(layout={})
    return outcome


def _weights(seed: int, like: Tensor) -> Tensor:
    """Not all alike, or the gradient of a softmax or a norm would be zero."""
    generator = torch.Generator("cpu").manual_seed(seed)
    eighths = torch.randint(-8, 8, like.shape, generator=generator, device="cpu")
    return (2 * eighths + 1).to(like.device, like.dtype) / 16


@contextlib.contextmanager
def sandbox(state: ambient.Ambient | None = None) -> Iterator[None]:
    """For runs that the program must not notice, and that may raise with a mode still open."""
    now = ambient.Ambient(*ambient.current())
    with contextlib.ExitStack() as stack:
        stack.enter_context(ambient.for_compiling(state or now))
        stack.enter_context(tensors.no_overrides())
        stack.callback(ambient.leave_transforms, now)
        torch.set_autocast_cache_enabled(False)  # it would keep casts of the copies
        if now.saved_tensor_hooks:
            hooks = torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda saved: saved)
            stack.enter_context(hooks)
        yield


def run_on(
    function: Compiled, copies: Copies, mode: Any = _NO_MODE
) -> tuple[Sequence[Any], Outcome]:
    with sandbox(), mode:
        results = function(*copies.inputs)
    return results, outcome_of(results, copies.inputs)
