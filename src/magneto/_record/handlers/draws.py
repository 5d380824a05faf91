"""Draws from `random`. They are made between the guards and the graph, in their order."""

from __future__ import annotations

import random
from typing import Any

from magneto._record import limits, pure, sequences, stops
from magneto._record.recorder import Recorder
from magneto._record.registry import handles
from magneto._record.stops import Stop, name_of
from magneto._record.values import NONE, Constant, Drawn, Input, Late, Result, Value
from magneto._trace import effects, steps
from magneto._trace.steps import Step

_NUMBERS = """random getrandbits uniform randint randrange gauss normalvariate triangular
    betavariate expovariate gammavariate lognormvariate vonmisesvariate paretovariate
    weibullvariate binomialvariate"""


def _outside(r: Recorder, generator: Value, function: Any) -> Input:
    if r.type_of(generator) is not random.Random:
        raise Stop(stops.UNKNOWN_CALL, name_of(function))
    owner = r.own(generator)
    if type(owner) is not Input:
        raise Stop(stops.UNSUPPORTED, "a new Random")
    return owner


def _draw(
    r: Recorder, function: Any, generator: Input, args: list[Any], keywords: dict[str, Any]
) -> Drawn:
    """An argument is a constant, or a value that exists before the graph runs."""
    state, step = generator.real.getstate(), generator.step
    given = [arg.real if isinstance(arg, Value) else arg for arg in args]
    try:
        real = function(generator.real, *given, **keywords)
    except Exception:
        generator.real.setstate(state)
        raise Stop(stops.RAISES, name_of(function)) from None
    if type(real) is list and len(real) > limits.DRAWN_ITEMS:
        generator.real.setstate(state)
        raise Stop(stops.UNKNOWN_CALL, "a random choice of so many items")
    r.save_for_undo(step, random.Random.getstate, random.Random.setstate)
    operands = [arg.step if isinstance(arg, Value) else arg for arg in args]
    call = (function, step, *operands, *keywords.values())
    r.draws.append(draw := Step(steps.CALL, call, True, tuple(keywords)))
    return Drawn(real, draw)


def _setting(r: Recorder, function: Any, value: Value) -> Any:
    """A scalar, or a sequence of them such as weights, as a constant."""
    real = pure.literal(r, value)
    if type(real) in (list, tuple) and all(map(pure.is_scalar, real)):
        return tuple(real)
    if not pure.is_scalar(real):
        raise Stop(stops.UNKNOWN_CALL, name_of(function))
    return real


def _population(r: Recorder, population: Value) -> Any:
    """What is drawn cannot be guarded, so all the candidates must be of one scalar type."""
    kind = r.type_of(population)
    if kind in (range, str):
        return r.pin(population)
    if kind in (list, tuple) and len(population.real) <= limits.DRAWN_ITEMS:
        items = sequences.values(r, population)
        types = {type(item.real) for item in items}
        if types in ({int}, {float}, {str}, {bool}) and Late not in map(type, items):
            for item in items:
                r.type_of(item)
            operands = tuple(item.step or r.entry_operand(item) for item in items)
            r.draws.append(step := Step(steps.TUPLE, operands))
            return Drawn(tuple(population.real), step)
    raise Stop(stops.UNKNOWN_CALL, "a random choice among these objects")


def _items(r: Recorder, drawn: Drawn) -> Value:
    picks = [Step(steps.ITEM, (drawn.step, index)) for index in range(len(drawn.real))]
    r.draws += picks
    return sequences.new_list(map(Drawn, drawn.real, picks))


def _register(function: Any, chooses: bool) -> None:
    @handles(function)
    def handler(r: Recorder, generator: Value, /, *args: Value, **kwargs: Value) -> Value:
        owner = _outside(r, generator, function)
        if chooses and not args:
            raise Stop(stops.UNKNOWN_CALL, name_of(function))
        first = [_population(r, args[0])] if chooses else []
        rest = [_setting(r, function, arg) for arg in args[len(first) :]]
        keywords = {name: _setting(r, function, value) for name, value in kwargs.items()}
        drawn = _draw(r, function, owner, first + rest, keywords)
        return _items(r, drawn) if type(drawn.real) is list else drawn


for _name in _NUMBERS.split():
    if hasattr(random.Random, _name):
        _register(getattr(random.Random, _name), chooses=False)
for _function in (random.Random.choice, random.Random.choices, random.Random.sample):
    _register(_function, chooses=True)


@handles(random.Random.shuffle)
def _shuffle(r: Recorder, generator: Value, items: Value, /) -> Result:
    owner = _outside(r, generator, random.Random.shuffle)
    if r.type_of(items) is not list:
        raise Stop(stops.UNKNOWN_CALL, "shuffling anything but a list")
    drawn = _items(r, _draw(r, effects.shuffled, owner, [_population(r, items)], {}))
    r.call(Constant(list.__setitem__), [items, Constant(slice(None)), drawn], {})
    return NONE


@handles(random.Random.seed)
def _seed(r: Recorder, /, *args: Value, **kwargs: Value) -> Value:
    raise Stop(stops.UNKNOWN_CALL, "random.seed")
