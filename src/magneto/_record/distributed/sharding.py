"""Modules under `fully_shard`: `forward` is traced, and the hooks around it run natively.

Tracing the loops over the hooks would guard their ids, and so give each layer traces of its own.
"""

from __future__ import annotations

from torch.distributed.fsdp import FSDPModule

from magneto._record import stops
from magneto._record.polyfills import distributed as polyfills
from magneto._record.recorder import Recorder
from magneto._record.registry import HANDLERS, handles
from magneto._record.stops import Stop
from magneto._record.values import Constant, Result, Value
from magneto._torch import modules
from magneto._torch.distributed import sharding

_call_as_usual = handles(sharding.call_as_usual)(HANDLERS[id(modules.CALL)])


@handles(modules.CALL)
def _call_module(r: Recorder, module: Value, /, *args: Value, **kwargs: Value) -> Result:
    if issubclass(r.type_of(module), FSDPModule):
        return r.enter(Constant(polyfills.call_sharded), [module, *args], kwargs)
    return _call_as_usual(r, module, *args, **kwargs)


@handles(sharding.run_hooks_before, sharding.run_hooks_after)
def _run_hooks(r: Recorder, /, *args: Value) -> Value:
    raise Stop(stops.SHARDING_HOOKS, "")
