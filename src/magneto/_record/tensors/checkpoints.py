"""`torch.utils.checkpoint` where no backward can follow, so that nothing is computed again."""

from __future__ import annotations

import torch
from torch.utils.checkpoint import checkpoint

from magneto._record import pure, sequences, stops
from magneto._record.handlers.deferred import defer
from magneto._record.polyfills import history as polyfills
from magneto._record.recorder import Recorder
from magneto._record.registry import handles
from magneto._record.stops import Stop
from magneto._record.tensors import inputs
from magneto._record.values import NONE, Constant, Result, Value, boolean

_OTHER_OPTIONS = frozenset({"context_fn", "determinism_check", "debug", "early_stop"})


@handles(checkpoint)
def _checkpoint(r: Recorder, function: Value, /, *args: Value, **kwargs: Value) -> Result:
    choice = pure.literal(r, kwargs.pop("use_reentrant", NONE))
    kwargs.pop("preserve_rng_state", None)
    reentrant = choice is None or bool(choice)
    given = [inputs.inspect(r, arg) for arg in args if issubclass(r.type_of(arg), torch.Tensor)]
    wanted = any(tensor.real.requires_grad for tensor in given)
    if torch.is_grad_enabled() and (wanted or not reentrant):
        raise Stop(stops.AUTOGRAD, "checkpoint")
    if (kwargs and reentrant) or _OTHER_OPTIONS & kwargs.keys():
        raise Stop(stops.UNSUPPORTED, "this form of checkpoint")
    if r.modes.entry.forward_ad_level >= 0:
        raise Stop(stops.AUTOGRAD, "checkpoint")
    if choice is None or (reentrant and not wanted):
        # A checkpoint of nothing gives the warnings that this one would.
        idle: list[Value] = [Constant(choice), boolean(wanted)]
        defer(r, polyfills.idle_checkpoint, idle, idle, {}, 1)
    if not reentrant:
        return r.call(function, list(args), kwargs)
    return r.run(polyfills.call_without_history, function, sequences.new_tuple(args))
