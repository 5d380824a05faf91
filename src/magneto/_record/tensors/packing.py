"""Packed sequences. Torch's operators for them read lengths from memory, which no compiler follows.

Lengths that are constant become slices. With any others the graph holds the operators, and a
backend that refuses them gets a break there.
"""

from __future__ import annotations

import itertools
from typing import Any

import torch

from magneto._record import pure, stops
from magneto._record.polyfills import tensors as polyfills
from magneto._record.recorder import Recorder
from magneto._record.stops import Stop
from magneto._record.tensors import eager_draws, inputs, operations, sizes
from magneto._record.tensors.operands import is_known
from magneto._record.tensors.operations import SPECIAL_FUNCTIONS
from magneto._record.values import Arguments, Constant, Keywords, Produced, Result, Value, reals
from magneto._torch import tensors


def _check(r: Recorder, args: Arguments, kwargs: Keywords) -> None:
    """The first two arguments are the data and its lengths or batch sizes."""
    usual = len(args) > 2 and all(r.type_of(arg) in operations.PLAIN_TENSORS for arg in args[:2])
    if kwargs or not usual or not is_known(r, inputs.inspect(r, args[1])):
        raise Stop(stops.VALUE_DEPENDENT, "a packed sequence")
    sizes.settle_layout(r, args[0])


def _with_varying_lengths(
    r: Recorder, function: Any, args: Arguments, kwargs: Keywords
) -> Value | None:
    usual = len(args) > 2 and all(r.type_of(arg) in operations.PLAIN_TENSORS for arg in args[:2])
    if kwargs or not usual or r.hints.concrete or not inputs.inspect(r, args[0]).real.is_cpu:
        return None
    lengths = inputs.inspect(r, args[1])
    # Batch sizes from outside follow a break, and so most likely a backend's refusal.
    if is_known(r, lengths) or (
        type(lengths) is not Produced and function is not tensors.pack_padded
    ):
        return None
    call, operands = tensors.call_with_lengths, [Constant(function.__name__), *args]
    result = operations.apply_function(r, call, operands)
    r.graph.last_fallible = len(r.graph.nodes) - 1
    return result


def _rehearse(r: Recorder, function: Any, args: Arguments, kwargs: Keywords) -> Any:
    _check(r, args, kwargs)
    for arg in args[2:]:
        pure.literal(r, arg)
    try:
        return function(*reals(args))
    except (TypeError, RuntimeError):
        raise Stop(stops.RAISES, function.__name__) from None


def _runs(batch_sizes: torch.Tensor) -> Constant:
    """Each stretch of steps with one batch size, as (steps, size)."""
    groups = itertools.groupby(batch_sizes.tolist())
    return Constant(tuple((len(list(steps)), size) for size, steps in groups))


def _pack(r: Recorder, function: Any, args: Arguments, kwargs: Keywords) -> Result:
    if found := _with_varying_lengths(r, function, args, kwargs):
        return found
    _, batch_sizes = _rehearse(r, function, args, kwargs)
    return r.run(polyfills.pack, args[0], _runs(batch_sizes), args[2])


def _pad(r: Recorder, function: Any, args: Arguments, kwargs: Keywords) -> Result:
    if found := _with_varying_lengths(r, function, args, kwargs):
        return found
    padded, lengths = _rehearse(r, function, args, kwargs)
    facts = Constant(tuple(lengths.tolist())), Constant(padded.size(int(args[2].real)))
    return r.run(polyfills.pad, args[0], _runs(args[1].real), *args[2:4], *facts)


def _recur(r: Recorder, function: Any, args: Arguments, kwargs: Keywords) -> Result | None:
    has_tensor = len(args) > 1 and isinstance(args[1].real, torch.Tensor)
    if not has_tensor or inputs.inspect(r, args[1]).real.dtype is not torch.int64:
        return eager_draws.drop_between_layers(r, function, args, kwargs)  # it is not packed
    if found := _with_varying_lengths(r, function, args, kwargs):
        return found
    _check(r, args, kwargs)
    if not args[0].real.is_cpu:  # cuDNN takes all the layers at once, and has its own dropout
        raise Stop(stops.VALUE_DEPENDENT, "a packed sequence")
    return r.run(polyfills.recur, Constant(function), args[0], _runs(args[1].real), *args[2:])


SPECIAL_FUNCTIONS[tensors.pack_padded.__name__] = _pack
SPECIAL_FUNCTIONS[tensors.pad_packed.__name__] = _pad
SPECIAL_FUNCTIONS.update(dict.fromkeys(eager_draws.RECURRENT, _recur))
