"""einops is traced like any other Python, but for its caches and its search for a backend."""

from __future__ import annotations

import types
from typing import Any

import torch
from einops import _backends, einops, packing

from magneto._record import pure, sequences, stops
from magneto._record.recorder import Recorder
from magneto._record.registry import handles
from magneto._record.stops import Stop
from magneto._record.values import Constant, Result, Value, reals
from magneto._trace.einops_backend import TORCH_BACKEND

_APPLY_TO_SHAPE = einops._reconstruct_from_shape_uncached


@handles(_backends.get_backend)
def _backend(r: Recorder, tensor: Value, /) -> Result:
    if issubclass(r.type_of(tensor), torch.Tensor):
        return r.adopt(TORCH_BACKEND)
    return r.enter(Constant(_backends.get_backend), [tensor], {})


def _parser(function: Any) -> Any:
    """Its result follows from the pattern, and nothing changes it afterwards."""

    def constant(r: Recorder, value: Value) -> Any:
        if r.lookup(r.type_of(value), "__call__") and not pure.is_plain(value.real):
            return callable  # of a reduction, it asks only whether it can be called
        return pure.literal(r, value)

    def handler(r: Recorder, /, *args: Value, **kwargs: Value) -> Value:
        positional = [constant(r, arg) for arg in args]
        named = {name: constant(r, value) for name, value in kwargs.items()}
        try:
            return Constant(function(*positional, **named))
        except Exception:
            raise Stop(stops.RAISES, "the einops pattern") from None

    return handler


for _function in (
    einops._prepare_transformation_recipe,
    einops._compactify_pattern_for_einsum,
    packing.analyze_pattern,
):
    handles(_function)(_parser(_function))


def _with_fields(function: Any, fields: dict[str, Any], shape: Any, lengths: Any) -> Any:
    return function(types.SimpleNamespace(**fields), shape, lengths)


@handles(einops._reconstruct_from_shape, _APPLY_TO_SHAPE)
def _apply_to_shape(r: Recorder, recipe: Value, shape: Value, /, axes_dims: Value) -> Result:
    """The cache would need every size as it is, so sizes that vary go round it."""
    if type(recipe) is not Constant:
        return r.enter(Constant(_APPLY_TO_SHAPE), [recipe, shape, axes_dims], {})
    operands = sequences.new_tuple((shape, axes_dims))
    if pure.is_constant(r, operands):
        pure.literal(r, operands)
        try:
            found = _APPLY_TO_SHAPE(*reals((recipe, shape, axes_dims)))
        except Exception:
            raise Stop(stops.RAISES, "the einops pattern") from None
        return pure.fresh(r, found, _APPLY_TO_SHAPE)
    fields = pure.fresh(r, vars(recipe.real), _APPLY_TO_SHAPE)
    return r.run(_with_fields, Constant(_APPLY_TO_SHAPE), fields, shape, axes_dims)
