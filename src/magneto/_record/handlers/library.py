"""The callables that `functools` and `operator` make."""

from __future__ import annotations

import functools
import operator
from typing import Any

from magneto._record import attributes, fields, pure, sequences, settling, stops, tables
from magneto._record.facts import NotAtEntry
from magneto._record.functions import handles_closures_of
from magneto._record.polyfills import protocols
from magneto._record.recorder import Recorder
from magneto._record.registry import calls_instances_of, handles
from magneto._record.stops import Stop, name_of
from magneto._record.values import (
    NONE,
    Arguments,
    Constant,
    Keywords,
    Made,
    Result,
    Value,
    named_reals,
    reals,
)
from magneto._trace import checks, effects, steps


@handles(functools.partial)
def _partial(r: Recorder, function: Value, /, *args: Value, **kwargs: Value) -> Value:
    if r.lookup(r.type_of(function), "__call__") is None:
        r.fail(functools.partial, function)
    if any(type(arg.real).__name__ == "_PlaceholderType" for arg in args):
        raise Stop(stops.UNSUPPORTED, "functools.Placeholder")
    if type(function.real) is functools.partial:
        own = attributes.instance_table(r, function, functools.partial, create=False)
        if own is None or tables.is_empty(r, own):
            function, earlier, named = _partial_parts(r, function)
            args, kwargs = (*earlier, *args), {**named, **kwargs}
    parts = function, *tables.packed(args, kwargs)
    made = Made(effects.new_partial(*reals(parts)), effects.new_partial, *parts)
    return fields.given(made, func=parts[0], args=parts[1], keywords=parts[2])


def _partial_parts(r: Recorder, partial: Value) -> tuple[Value, Arguments, Keywords]:
    function, args, keywords = (
        fields.read(r, partial, functools.partial, name) or NONE
        for name in ("func", "args", "keywords")
    )
    entries = tables.entries_of(r, keywords)
    return function, sequences.values(r, args), {key.real: value for key, value in entries}


@handles(functools.partial.__call__)
def _call_partial(r: Recorder, partial: Value, /, *args: Value, **kwargs: Value) -> Result:
    function, earlier, named = _partial_parts(r, partial)
    if any(type(arg.real).__name__ == "_PlaceholderType" for arg in earlier):
        raise Stop(stops.UNSUPPORTED, "functools.Placeholder")
    return r.call(function, [*earlier, *args], {**named, **kwargs})


def _getter_maker(cls: Any) -> Any:
    def make(r: Recorder, /, *args: Value) -> Value:
        if not args or cls is operator.attrgetter:
            pure.literal(r, sequences.new_tuple(args))
        try:
            return Made(cls(*reals(args)), cls, *args)
        except TypeError as error:
            raise r.raises(error) from None

    return make


for _cls in (operator.itemgetter, operator.attrgetter):
    handles(_cls)(_getter_maker(_cls))


@calls_instances_of(operator.itemgetter, operator.attrgetter)
def _getter(r: Recorder, callee: Value, args: Arguments, kwargs: Keywords) -> Result:
    if kwargs or len(args) != 1:
        raise Stop(stops.RAISES, name_of(callee.real))
    by_item = type(callee.real) is operator.itemgetter
    polyfill = protocols.apply_itemgetter if by_item else protocols.apply_attrgetter
    return r.run(polyfill, args[0], sequences.new_tuple(fields.made_from(r, callee)))


@handles(operator.methodcaller)
def _methodcaller(r: Recorder, name: Value, /, *args: Value, **kwargs: Value) -> Value:
    if type(pure.literal(r, name)) is not str:
        raise Stop(stops.RAISES, "methodcaller")
    pairs = [sequences.new_tuple((Constant(key), value)) for key, value in kwargs.items()]
    parts = sequences.new_tuple((name, *args)), sequences.new_tuple(pairs)
    return Made(effects.new_methodcaller(*reals(parts)), effects.new_methodcaller, *parts)


@calls_instances_of(operator.methodcaller)
def _call_method(r: Recorder, callee: Value, args: Arguments, kwargs: Keywords) -> Result:
    if kwargs or len(args) != 1:
        raise Stop(stops.RAISES, name_of(callee.real))
    if isinstance(callee, Made):
        return r.run(protocols.apply_methodcaller, args[0], *callee.args)
    real = effects.methodcaller_parts(callee.real)
    parts = r.read(real, steps.CALL, effects.methodcaller_parts, r.entry_operand(callee))
    return r.run(protocols.apply_methodcaller, args[0], *sequences.values(r, parts))


@calls_instances_of(attributes.CachedFunction)
def _cached(r: Recorder, callee: Value, args: Arguments, kwargs: Keywords) -> Value:
    try:
        for key in (*args, *kwargs.values()):
            tables.admit(r, key)
        operands = [r.entry_operand(value) for value in (callee, *args, *kwargs.values())]
    except (NotAtEntry, tables.CustomKey):
        name = name_of(callee.real.__wrapped__)
        raise Stop(stops.UNKNOWN_CALL, f"{name}, with a new object,") from None
    keywords = named_reals(kwargs)
    if callee.real.cache_parameters()["maxsize"] == 0:
        raise Stop(stops.UNKNOWN_CALL, name_of(callee.real.__wrapped__))
    try:
        real = checks.cached_result(callee.real, *reals(args), **keywords)
    except KeyError:
        real = settling.run_now(r, callee.real, args, kwargs)
    found = r.read(real, steps.CALL, checks.cached_result, *operands)
    found.step.keywords = tuple(kwargs)
    return found


_GENERIC_FUNCTION = functools.singledispatch(print)


@handles_closures_of(_GENERIC_FUNCTION.dispatch)
def _dispatch(r: Recorder, callee: Value, args: Arguments, kwargs: Keywords) -> Value:
    """The guards ask the real function, which does no more than fill its own cache."""
    if kwargs or len(args) != 1 or not issubclass(r.type_of(args[0]), type):
        raise Stop(stops.RAISES, "dispatching on something that is no class")
    try:
        real = callee.real(args[0].real)
    except RuntimeError:
        raise Stop(stops.RAISES, "an ambiguous dispatch") from None
    return r.read(real, steps.CALL, checks.dispatched, *map(r.entry_operand, (callee, args[0])))


@handles_closures_of(_GENERIC_FUNCTION.register)
def _register(r: Recorder, callee: Value, args: Arguments, kwargs: Keywords) -> Value:
    raise Stop(stops.UNKNOWN_CALL, "registering with singledispatch")
