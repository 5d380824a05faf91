"""Loads the entries of the registry for torch, and holds that of custom functions."""

from __future__ import annotations

import torch

from magneto._record import sequences, stops
from magneto._record.polyfills import tensors as polyfills
from magneto._record.recorder import Recorder
from magneto._record.registry import handles
from magneto._record.stops import Stop
from magneto._record.tensors import (
    assumptions,
    constructors,
    extensions,
    indexing,
    inputs,
    leaves,
    metadata,
    methods,
    modules,
    packing,
    switches,
)
from magneto._record.values import (
    Result,
    Value,
    boolean,
)
from magneto._torch import tensors

# Imported for the handlers that they register.
__all__ = [
    "assumptions",
    "constructors",
    "extensions",
    "indexing",
    "leaves",
    "metadata",
    "methods",
    "modules",
    "packing",
    "switches",
]


@handles(tensors.APPLY_FUNCTION)
def _apply_function(r: Recorder, cls: Value, /, *args: Value) -> Result:
    operands = [inputs.inspect(r, a) for a in args if issubclass(r.type_of(a), torch.Tensor)]
    differentiable = torch.is_grad_enabled() and any(t.real.requires_grad for t in operands)
    if differentiable or r.modes.entry.forward_ad_level >= 0:
        raise Stop(stops.AUTOGRAD, f"{r.pin(cls).__name__}.apply")
    setup = r.lookup(r.pin(cls), "setup_context")
    takes_context = setup is None or r.is_object(setup, tensors.DEFAULT_SETUP_CONTEXT)
    return r.run(
        polyfills.apply_forward_only, cls, boolean(takes_context), sequences.new_tuple(args)
    )
