"""Sorting lists of tensors by device and dtype, as optimizers and clipping do."""

from __future__ import annotations

from typing import Any

from magneto._record import pure, sequences, stops
from magneto._record.polyfills import optimizers as polyfills
from magneto._record.recorder import Recorder
from magneto._record.registry import handles
from magneto._record.stops import Stop
from magneto._record.tensors import inputs, operations
from magneto._record.values import FALSE, Constant, Result, Value, boolean, reals
from magneto._torch import optimizers


@handles(optimizers.group_by_device_and_dtype)
def _group(r: Recorder, lists: Value, with_indices: Value = FALSE, /) -> Result:
    """The guards on the tensors decide the groups, and the real function gives their order."""
    if r.type_of(lists) not in (list, tuple):
        raise Stop(stops.RAISES, "grouping tensors")
    given: list[Any] = []
    for each in sequences.values(r, lists):
        if r.type_of(each) not in (list, tuple):
            raise Stop(stops.RAISES, "grouping tensors")
        given.append(reals(items := sequences.values(r, each)))
        for item in items:
            if r.type_of(item) in (*operations.PLAIN_TENSORS, *inputs.WRAPPERS):
                inputs.inspect(r, item)
            elif item.real is not None:
                raise Stop(stops.UNSUPPORTED, f"grouping a {type(item.real).__name__}")
    try:
        found = optimizers.group_by_device_and_dtype(given, True)
    except (RuntimeError, TypeError):
        raise Stop(stops.RAISES, "grouping tensors") from None
    places = tuple((key, tuple(indices)) for key, (_, indices) in found.items())
    return r.run(polyfills.grouped, lists, Constant(places), boolean(pure.literal(r, with_indices)))
