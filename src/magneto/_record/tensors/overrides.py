"""`__torch_function__`, of modes and of subclasses: traced like any other Python."""

from __future__ import annotations

import types
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

import torch

from magneto._record import sequences, tables
from magneto._record.polyfills import tensors as polyfills
from magneto._record.tensors import kinds
from magneto._record.values import LITERAL_TYPES, SINGLETON_TYPES, Constant, Result, Value
from magneto._torch import tensors
from magneto._torch.ambient import OverridesState

if TYPE_CHECKING:
    from magneto._record.recorder import Recorder

_INERT = {torch.Tensor, torch.nn.Parameter, slice, torch.Size, *LITERAL_TYPES, *SINGLETON_TYPES}


def overriders(r: Recorder, operands: Iterable[Value], nested: bool = True) -> list[Value]:
    """One operand for each class with an override, subclasses before their bases."""
    found: list[Value] = []
    for operand in operands:
        cls = type(operand.real)
        if cls in _INERT or r.modes.overrides != OverridesState.ENABLED:
            continue
        if cls is list or cls is tuple:
            inner = nested and any(type(item) not in _INERT for item in operand.real)
            candidates = overriders(r, sequences.values(r, operand)) if inner else []
        else:
            method = r.lookup(r.type_of(operand), "__torch_function__")
            inert = method is None or r.is_object(method, tensors.NO_FUNCTION_OVERRIDE)
            candidates = [] if inert else [operand]
        for candidate in candidates:
            kind, known = type(candidate.real), [type(each.real) for each in found]
            if kind not in known:
                bases = (i for i, base in enumerate(known) if r.is_subclass(kind, base))
                found.insert(next(bases, len(found)), candidate)
    return found


def intercept(
    r: Recorder, function: Any, args: list[Value], kwargs: dict[str, Value]
) -> Result | None:
    """A frame that gives overrides their turn, or None if there are none."""
    found = overriders(r, (*args, *kwargs.values()))
    by_mode = r.modes.mode_is_active()
    if not found and not by_mode:
        return None
    r.modes.has_overrides = True
    if type(function) is types.FunctionType:  # it calls the overrides itself
        return r.enter(Constant(function), args, kwargs)
    if getattr(function, "__name__", "") in kinds.BINARY_METHODS:
        function = tensors.as_overrides_see_it(function)
    return r.run(
        polyfills.call_overrides,
        Constant(function),
        Constant(by_mode),
        sequences.new_tuple(found),
        *tables.packed(args, kwargs),
    )
