"""`min`, `max`, `sum` and sorting: computed for plain numbers, and traced for all else."""

from __future__ import annotations

import math
from typing import Any

from magneto._record import pure, sequences, stops
from magneto._record.handlers.formatting import holds_only_data
from magneto._record.handlers.iteration import listed
from magneto._record.polyfills import builtins as polyfills
from magneto._record.recorder import Recorder
from magneto._record.registry import handles
from magneto._record.stops import Stop, name_of
from magneto._record.values import Constant, Late, Result, Value, reals

_COMPARED_ITEMS = 100  # the cost of tracing a sort grows faster than its square


def _reduction(function: Any, polyfill: Any) -> Any:
    """Numbers are left to the real function, which has its own way to round."""

    def handler(r: Recorder, /, *args: Value, **kwargs: Value) -> Result:
        if not args:
            raise Stop(stops.RAISES, name_of(function))
        items = listed(r, args[0]) if len(args) == 1 or function not in (min, max) else list(args)
        numbers = items is not None and all(pure.is_scalar(item.real) for item in items)
        if items and numbers and not kwargs and (len(args) == 1 or function in (min, max)):
            if not any(map(r.is_varying, items)):
                return r.compute(function, sequences.new_tuple(items))
            if function in (min, max):
                return r.compute(function, *items) if len(items) > 1 else items[0]
        return r.enter(Constant(polyfill), list(args), kwargs)

    return handler


handles(min)(_reduction(min, polyfills.minimum))
handles(max)(_reduction(max, polyfills.maximum))
handles(sum)(_reduction(sum, polyfills.total))
handles(math.prod)(_reduction(math.prod, polyfills.product))


@handles(polyfills.sum_of_floats)
def _sum_of_floats(r: Recorder, numbers: Value, start: Value, /) -> Value:
    items = sequences.values(r, numbers)
    if any(type(item) is Late for item in (*items, start)):
        return Late(sum(reals(items), start.real), sum, sequences.new_tuple(items), start)
    return r.compute(sum, sequences.new_tuple(items), start)


@handles(polyfills.sort_order)
def _sort_order(r: Recorder, keys: Value, reverse: Value, /) -> Result:
    if pure.is_plain(keys.real):
        return r.compute(polyfills.sort_order, keys, reverse)
    if holds_only_data(keys.real):  # tensors, which would take a break for each comparison
        raise Stop(stops.TENSOR_VALUE, "the order of tensors")
    if len(keys.real) > _COMPARED_ITEMS:
        raise Stop(stops.LIMIT, f"{len(keys.real)} objects are sorted by their own methods")
    return r.run(polyfills.sort_order_by_comparing, keys, reverse)
