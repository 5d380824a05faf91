"""Calls that the recorder knows nothing of, such as `re.match`. On constants, they give one."""

from __future__ import annotations

import copy
import random
import sys
from typing import TYPE_CHECKING, Any

import torch

from magneto._bytecode.instructions import NULL
from magneto._export.forms import holds_tensors
from magneto._record import pure, settling, stops
from magneto._record.stops import Stop, name_of
from magneto._record.values import Constant, Input, Value, named_reals, reals
from magneto._torch import export_state
from magneto._trace import steps

if TYPE_CHECKING:
    from magneto._export.recorder import ExportRecorder

_CHANGEABLE = """random _random secrets uuid time datetime _datetime os posix nt numpy.random
    torch.random torch.distributed torch.cuda subprocess socket _socket"""
_CHANGEABLE_MODULES = tuple(f"{name}." for name in _CHANGEABLE.split())
_CHANGEABLE_BUILTINS = (input, id, hash, next, exec, eval)
_SETTING = stops.NOT_EXPORTABLE._replace(
    cause="{} changes a setting of the whole process, which a program cannot hold",
    remedy="Set it before the export, and where the program runs.",
)


def as_constant(
    r: ExportRecorder, stop: Stop, callee: Value, args: list[Value], kwargs: dict[str, Value]
) -> Value | None:
    operands = [*args, *kwargs.values()]
    if stop.reason is not stops.UNKNOWN_CALL or stop.result is not NULL:
        return None
    owner = getattr(callee.real, "__self__", None)
    if any(map(_is_changeable, (callee.real, owner, *(each.real for each in args[:1])))):
        raise Stop(stops.CHANGEABLE, name_of(callee.real))
    if holds_tensors([callee.real, owner, *(each.real for each in operands)]):
        return None
    data = [each for each in operands if pure.is_plain(each.real)]
    if not all(type(each) in (Input, Constant) or each in data for each in (callee, *operands)):
        return None
    given = [pure.literal(r, each) for each in data]
    if export_state.is_setter(callee.real):
        restore = export_state.kernel_choice_restorer(callee.real, reals(args), named_reals(kwargs))
        if restore is None:
            raise Stop(_SETTING, name_of(callee.real))
        r.journal.add(restore)
    before, generators = copy.deepcopy(given), _generator_states()
    result = settling.run_now(r, callee.real, args, kwargs)
    if generators != _generator_states():
        raise Stop(stops.CHANGEABLE, name_of(callee.real), result)
    if repr(given) != repr(before):
        raise Stop(stop.reason, stop.detail, result)
    return r.read(result, steps.TRUE, result, required=False)


def _is_changeable(obj: Any) -> bool:
    """Whether it belongs to a source of values that differ from one call to the next."""
    holder = getattr(obj, "__objclass__", obj)
    names = getattr(holder, "__module__", None), type(obj).__module__
    if any(obj is each for each in _CHANGEABLE_BUILTINS) or isinstance(obj, torch.Generator):
        return True
    return any(f"{name}.".startswith(_CHANGEABLE_MODULES) for name in names)


def _generator_states() -> tuple[Any, ...]:
    numpy = sys.modules.get("numpy.random")
    drawn = numpy and (numpy.get_state()[1].tobytes(), numpy.get_state()[2])
    return random.getstate(), drawn, torch.get_rng_state().tolist()
