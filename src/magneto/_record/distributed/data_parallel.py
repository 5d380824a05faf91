"""`DistributedDataParallel`: its module is traced, and the work around it runs natively."""

from __future__ import annotations

from typing import Any

from magneto._record import stops
from magneto._record.polyfills import distributed as polyfills
from magneto._record.recorder import Recorder
from magneto._record.registry import handles, replaces
from magneto._record.stops import Stop
from magneto._record.values import Value
from magneto._torch.distributed import data_parallel

replaces(data_parallel.FORWARD)(polyfills.data_parallel_forward)
replaces(data_parallel.RUN_MODULE)(polyfills.call_wrapped_module)


@handles(data_parallel.begin_forward, data_parallel.end_forward, data_parallel.abandon_forward)
@handles(*data_parallel.NATIVE_METHODS)
def _around_module(r: Recorder, /, *args: Any, **kwargs: Any) -> Value:
    raise Stop(stops.REDUCER, "")
