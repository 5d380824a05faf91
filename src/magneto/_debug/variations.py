"""Modes in which an uncompiled graph shows what else it could rightly have given."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from magneto._debug.snapshots import WIDER, has_memory
from magneto._torch import higher_order, interception
from magneto._torch.interception import Interceptor, tensors_in
from magneto._torch.storages import storage_id

Draw = tuple[Any, list[Tensor]]  # an operator, and what it gave

# How far a shaken value moves at most, in units of its type's epsilon.
_SHAKE = {torch.float16: 1, torch.bfloat16: 1, torch.float32: 16, torch.float64: 16}
_SHAKE |= {torch.complex64: 16, torch.complex128: 16}
_BIT_CAST = torch.ops.aten.view.dtype


class NoWiderForm(Exception):
    """The graph would mean something else in float64."""


def generator_states() -> list[Tensor]:
    on_gpus = torch.cuda.default_generators if torch.cuda.is_initialized() else ()
    return [each.get_state() for each in (torch.default_generator, *on_gpus)]


def _changed(op: Any, args: Any, kwargs: dict[str, Any], result: Any) -> list[Tensor]:
    """The tensors that an operator has computed, as opposed to views of older ones."""
    given = set(map(storage_id, tensors_in([args, [*kwargs.values()]])))
    fresh = [each for each in tensors_in([result]) if storage_id(each) not in given]
    return [each for each in fresh + interception.written_by(op, args, kwargs) if has_memory(each)]


def _run(op: Any, args: Any, kwargs: dict[str, Any], blank: float = 0) -> Any:
    """What is uninitialised holds `blank`."""
    result = op(*args, **kwargs)
    if interception.leaves_uninitialised(op) and has_memory(result) and 0 not in result.stride():
        result.fill_(blank if result.is_floating_point() or result.is_complex() else blank != 0)
    return result


class Watched(Interceptor):
    """Changes nothing. Keeps the random draws, and follows what depends on them."""

    def __init__(self) -> None:
        super().__init__()
        self.draws: list[Draw] = []
        self._drawn: dict[int | None, Tensor] = {}  # holding a tensor keeps its storage's id taken
        self._has_escaped = False  # into a Python number, which cannot be followed

    def depends_on_draws(self, values: Tensor) -> bool:
        return self._has_escaped or storage_id(values) in self._drawn

    def intercept(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        before = None if interception.is_aten(op) else generator_states()
        result = _run(op, args, kwargs)
        changed = _changed(op, args, kwargs, result)
        if before is None:
            drew = interception.draws(op, args, kwargs)
        else:
            drew = not all(map(torch.equal, before, generator_states()))
        if drew:
            self.draws.append((op, [each.clone() for each in changed]))
        if drew or any(map(self.depends_on_draws, tensors_in([args, [*kwargs.values()]]))):
            self._drawn |= {storage_id(each): each for each in changed}
            self._has_escaped |= isinstance(result, int | float | complex)
        return result


class Widened(Interceptor):
    """Computes in float64 whatever types the graph names, with the draws of a Watched run."""

    def __init__(self, draws: list[Draw]) -> None:
        super().__init__()
        self._draws = iter(draws)
        self.makes_blanks = False

    @staticmethod
    def can_repeat(draws: list[Draw]) -> bool:
        return all(interception.is_aten(op) for op, _ in draws)

    def intercept(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        takes_any_type = op is higher_order.cond or op is higher_order.while_loop
        if op is _BIT_CAST or not (takes_any_type or interception.is_aten(op)):
            raise NoWiderForm
        self.makes_blanks |= interception.leaves_uninitialised(op)
        args, kwargs = interception.tree_map(_widened, (args, kwargs))
        result = _run(op, args, kwargs)
        if any(each.dtype in WIDER for each in tensors_in([result])):
            result = interception.tree_map(_widened, result)
        if interception.draws(op, args, kwargs):
            drawer, drawn = next(self._draws, (None, []))
            if drawer is not op:
                raise NoWiderForm
            for tensor, values in zip(_changed(op, args, kwargs, result), drawn, strict=True):
                tensor.copy_(values)
        return result


def _widened(value: Any) -> Any:
    if isinstance(value, torch.dtype):
        return WIDER.get(value, value)
    is_narrow = isinstance(value, Tensor) and value.dtype in WIDER
    return value.to(WIDER[value.dtype]) if is_narrow else value


class Shaken(Interceptor):
    """Rounds each result a little differently, and fills what is uninitialised with NaN.

    What then changes is what rounding can change: sums that cancel, ties, and all that follows.
    """

    def __init__(self, seed: int) -> None:
        super().__init__()
        self._seed = seed
        self._generators: dict[torch.device, torch.Generator] = {}

    def intercept(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        args = tuple(self._shortened(op, each) for each in args)
        result = _run(op, args, kwargs, blank=math.nan)
        for tensor in _changed(op, args, kwargs, result):
            self.shake(tensor)
        return result

    def _shortened(self, op: Any, operand: Any) -> Any:
        """Where TF32 is allowed, one kernel uses it and the next does not. Some round, some cut."""
        if not has_memory(operand) or not (bits := interception.bits_it_may_ignore(op, operand)):
            return operand
        half = (self._seed % 2) << (bits - 1)
        shortened = (operand.resolve_neg().view(torch.int32) + half) & (-1 << bits)
        return shortened.view(torch.float32).where(operand.isfinite(), operand)

    def shake(self, tensor: Tensor) -> None:
        if tensor.dtype not in _SHAKE or 0 in tensor.stride():
            return
        device = tensor.device
        if device not in self._generators:
            self._generators[device] = torch.Generator(device).manual_seed(self._seed)
        parts = tensor.conj() if tensor.is_conj() else tensor
        parts = torch.view_as_real(parts) if parts.is_complex() else parts
        reach = _SHAKE[tensor.dtype] * torch.finfo(tensor.dtype).eps
        dtype = torch.promote_types(parts.dtype, torch.float32)
        factors = torch.empty(parts.shape, dtype=dtype, device=device)
        factors.uniform_(1 - reach, 1 + reach, generator=self._generators[device])
        # Masks, counts and indices are exact in any backend.
        parts.copy_(torch.where(parts == parts.round(), parts, parts * factors))
