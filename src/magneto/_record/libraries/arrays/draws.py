"""Draws from NumPy's generators. They are made between the guards and the graph, in their order."""

from __future__ import annotations

from typing import Any

import numpy as np

from magneto._record import attributes, stops
from magneto._record.libraries.arrays import host
from magneto._record.libraries.arrays.host import Traits
from magneto._record.libraries.arrays.values import Phase
from magneto._record.recorder import Recorder
from magneto._record.registry import handles, methods
from magneto._record.stops import Stop
from magneto._record.values import NONE, Input, Value
from magneto._trace import arrays as replay

_CLASSES = (np.random.RandomState, np.random.Generator)
_DRAWS = """rand randn randint integers random:3 random_sample uniform normal standard_normal:3 beta
    gamma binomial poisson exponential laplace gumbel lognormal dirichlet multinomial choice
    permutation shuffle"""


def _register(function: Any, traits: Traits, positional: int | None) -> None:
    @handles(function)
    def handler(r: Recorder, generator: Value, /, *args: Value, **kwargs: Value) -> Value:
        owner = r.own(generator)
        writes_out = "out" in kwargs or (positional is not None and len(args) >= positional)
        unsuited = traits.writes and not (args and type(args[0].real) is np.ndarray)
        if type(owner) is not Input or type(owner.real) not in _CLASSES or writes_out or unsuited:
            raise Stop(stops.UNKNOWN_CALL, f"this form of numpy.random.{traits.name}")
        call = host.Call(r, function, traits, list(args), kwargs, receiver=owner)
        call.phase = Phase.DRAWS
        state = replay.state_of(owner.real)
        try:
            real = call.run()
        except Stop:
            replay.set_state(owner.real, state)
            raise
        r.save_for_undo(owner.step, replay.state_of, replay.set_state)
        return call.finish(real)


for _name, _, _positional in (each.partition(":") for each in _DRAWS.split()):
    for _method in methods(_name, *_CLASSES):
        _traits = Traits(_name, writes=_name == "shuffle", elementwise=True)
        _register(_method, _traits, int(_positional) if _positional else None)


@handles(*methods("__get__", type(vars(np.random.RandomState)["rand"])))
def _bind(r: Recorder, function: Value, obj: Value, cls: Value = NONE, /) -> Value:
    """Cython's functions bind as Python's do."""
    if r.type_of(obj) not in _CLASSES:
        raise Stop(stops.UNKNOWN_CALL, "a method of a Cython class")
    return attributes.bound(function, obj)
