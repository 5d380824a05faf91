"""Random numbers from a `torch.Generator` other than the default, which no graph can hold.

A replay draws them before the graph, in their order, and passes them in.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import torch

from magneto._record import pure, stops
from magneto._record.registry import handles
from magneto._record.stops import Stop, name_of
from magneto._record.tensors import inputs, sizes
from magneto._record.values import Input, Value
from magneto._torch import ambient, tensors
from magneto._trace import steps

if TYPE_CHECKING:
    from magneto._record.recorder import Recorder


class _NewGenerator(Value):
    step: steps.Step

    def __init__(self, real: torch.Generator, step: steps.Step) -> None:
        self.real, self.step = real, step


def draw(
    r: Recorder, function: Any, name: str, args: list[Value], kwargs: dict[str, Value]
) -> Value:
    """The numbers that the call gives or, if it works in place, writes."""
    call: list[Any] = [function]
    if name.endswith("_") and args and isinstance(args[0].real, torch.Tensor):
        sizes.settle_layout(r, args[0])
        shape, *layout, _ = tensors.layout_of(args[0].real)
        call, args = [tensors.fill_new, function, tuple(shape), *layout], args[1:]
    named = {key: value for key, value in kwargs.items() if key != "generator"}
    operands = [*args, *named.values()]
    if r.modes.entry.function_modes or not all(pure.is_plain(each.real) for each in operands):
        raise Stop(stops.UNSUPPORTED, f"{name} of a tensor, with a generator,")
    plain = [pure.literal(r, each) for each in operands]
    # A replay must not keep the program's list, which may change.
    call += [tuple(each) if type(each) is list else each for each in plain]
    generator = kwargs["generator"]
    source, state = _source(r, generator), generator.real.get_state()
    positional = len(call) - len(named)
    try:
        keywords = dict(zip(named, call[positional:], strict=True))
        real = call[0](*call[1:positional], **keywords, generator=generator.real)
    except Exception:
        generator.real.set_state(state)
        raise Stop(stops.RAISES, name) from None
    step = steps.Step(steps.CALL, (*call, source), True, (*named, "generator"))
    step.label = name
    return inputs.DrawnTensor(r, real, step)


def _source(r: Recorder, generator: Value) -> steps.Step:
    """The step that gives a generator which is about to be used."""
    if type(generator) is _NewGenerator:
        return generator.step
    if r.type_of(generator) is not torch.Generator or type(generator) is not Input:
        raise Stop(stops.UNSUPPORTED, f"a {type(generator.real).__name__} as a generator")
    step = r.own(generator).step
    assert step is not None
    is_default = ambient.is_default_generator
    if r.pin(r.read(is_default(generator.real), steps.CALL, is_default, step)):
        raise Stop(stops.UNSUPPORTED, "naming the default generator")
    r.save_for_undo(step, torch.Generator.get_state, torch.Generator.set_state)
    return step


@handles(torch.Generator)
def _new_generator(r: Recorder, device: Value | None = None) -> Value:
    plain = [pure.literal(r, device)] if device else []
    try:
        real = torch.Generator(*plain)
    except (TypeError, RuntimeError):
        raise Stop(stops.RAISES, "torch.Generator") from None
    r.draws.append(step := steps.Step(steps.CALL, (torch.Generator, *plain)))
    return _NewGenerator(real, step)


def _seed_operand(r: Recorder, function: Any, seed: Value) -> Any:
    if r.type_of(seed) is not int or not 0 <= seed.real < 2**63:
        raise Stop(stops.UNSUPPORTED, f"this seed for {name_of(function)}")
    if type(seed) is not Input or not r.is_varying(seed):
        return r.pin(seed)
    r.guard(steps.HAS, range(2**63), seed.step)
    return seed.step


@handles(torch.Generator.manual_seed)
def _seed_generator(r: Recorder, generator: Value, seed: Value, /) -> Value:
    method = torch.Generator.manual_seed
    operand = _seed_operand(r, method, seed)
    r.draws.append(steps.Step(steps.CALL, (method, _source(r, generator), operand), True))
    generator.real.manual_seed(seed.real)
    return generator


@handles(torch.random.manual_seed)
def _seed_default_generators(r: Recorder, seed: Value) -> Value:
    if r.graph.is_random or r.graph.may_fail:  # the seeding would come before them
        raise Stop(stops.UNSUPPORTED, "torch.manual_seed after an operation that draws or may fail")
    operand = _seed_operand(r, torch.manual_seed, seed)
    r.draws.append(steps.Step(steps.CALL, (torch.random.manual_seed, operand), True))
    return r.adopt(torch.random.manual_seed(seed.real))
