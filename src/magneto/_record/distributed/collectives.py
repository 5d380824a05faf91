"""Collectives as nodes of the graph."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

from magneto._record import attributes, pure, stops
from magneto._record.distributed import communication
from magneto._record.distributed.groups import ask
from magneto._record.polyfills import distributed as polyfills
from magneto._record.recorder import Recorder
from magneto._record.registry import handles
from magneto._record.stops import Stop
from magneto._record.tensors import inputs, operations, overrides, sizes
from magneto._record.values import FALSE, NONE, SINGLETON_TYPES, TRUE, Constant, Result, Value
from magneto._torch.distributed import collectives, groups
from magneto._torch.distributed.collectives import operators
from magneto._trace.graph import FUNCTION

SINGLETON_TYPES.add(type(dist.ReduceOp.SUM))

handles(collectives.ASKS_IF_TRACED)(lambda r, /: TRUE)
handles(collectives.ASKS_FOR_SYMBOLS)(lambda r, value, /: FALSE)


def _register(op: Any, is_wait: bool) -> None:
    name = op.__name__.partition(".")[0]

    def handler(r: Recorder, operand: Value, /, *args: Value, **kwargs: Value) -> Result:
        if redirected := overrides.intercept(r, op, [operand, *args], kwargs):
            return redirected
        communication.begin(r, name)
        operand = _for_waiting(r, operand) if is_wait else communication.opaque(r, operand)
        result = operations.record(r, FUNCTION, op, op, name, [operand, *args], kwargs)
        if is_wait:
            _offer_wait(r, result)
        else:
            communication.note_exchange(r, result.real)
        return result

    handles(op)(handler)


for _op in collectives.COLLECTIVES + collectives.WAITS:
    _register(_op, is_wait=_op in collectives.WAITS)


def _for_waiting(r: Recorder, operand: Value) -> Value:
    """A wait gives back its operand, which with gradients off a compiler would cut loose."""
    if torch.is_grad_enabled() or not isinstance(operand.real, torch.Tensor):
        return operand
    has_history = inputs.inspect(r, operand).real.requires_grad
    return operations.apply_method(r, "detach", operand) if has_history else operand


def _offer_wait(r: Recorder, result: Value) -> None:
    """Eager gives a subclass with a `wait` method, where the graph has waited already."""
    if _offer_wait in r.memo or type(result.real) is not torch.Tensor:
        return
    attributes.get(r, result, "wait", NONE)  # which makes the usual finder
    find = r.memo[_offer_wait] = r.attribute_finders[id(torch.Tensor)]

    def find_or_wait(r: Recorder, tensor: Value, cls: type, name: str) -> Any:
        found = find(r, tensor, cls, name)
        if found is None and name == "wait" and tensor.node:
            if any(tensor.node.target is each for each in collectives.WAITS):
                return attributes.bound(Constant(polyfills.itself), tensor)
        return found

    r.attribute_finders[id(torch.Tensor)] = find_or_wait


class _InPlace:
    """One call of a collective that fills a tensor. It is checked before anything is recorded."""

    def __init__(self, r: Recorder, name: str, given: dict[str, Value]) -> None:
        self._r, self._given = r, given
        self.refusal = Stop(stops.UNKNOWN_CALL, f"this form of torch.distributed.{name}")
        self.group = given.pop("group")
        self.group_name = ask(r, groups.name_for_collective, self.group)
        if pure.literal(r, given.pop("async_op")) or r.pin(self.group_name) is None:
            raise self.refusal

    def tensor(self, position: int) -> Value:
        r, value = self._r, list(self._given.values())[position]
        if r.type_of(value) not in operations.PLAIN_TENSORS or r.modes.mode_is_active():
            raise self.refusal
        real = inputs.inspect(r, value).real
        is_contiguous = r.call(Constant(torch.Tensor.is_contiguous), [value], {})
        assert isinstance(is_contiguous, Value)
        has_history = real.requires_grad and torch.is_grad_enabled()
        if has_history or real.is_complex() or not r.pin(is_contiguous):
            raise self.refusal
        return value

    def reduction(self) -> Value:
        op = self._given["op"]
        if self._r.type_of(op) is not type(dist.ReduceOp.SUM):
            raise self.refusal
        if (name := collectives.REDUCTIONS.get(self._r.pin(op))) is None:
            raise self.refusal
        return Constant(name)

    def size_between(self, part: Value, whole: Value) -> Value:
        """The size of the group, if `whole` is that many parts end to end."""
        r = self._r
        count = r.pin(ask(r, dist.get_world_size, self.group))
        small, large = ([r.pin(size) for size in sizes.of(r, each)] for each in (part, whole))
        if not small or large != [small[0] * count, *small[1:]]:
            raise self.refusal
        if (part.real.dtype, part.real.device) != (whole.real.dtype, whole.real.device):
            raise self.refusal
        return Constant(count)

    def root(self) -> Value:
        r, source = self._r, self._given["src"]
        if r.type_of(source) is not int or not r.is_object(self._given["group_src"], None):
            raise self.refusal
        if r.is_object(self.group, None):
            return source
        return ask(r, dist.get_group_rank, self.group, source)


Planner = Callable[[_InPlace], list[Value]]  # gives the target, the operator and its arguments


def _in_place(names: str) -> Callable[[Planner], Planner]:
    def register(plan: Planner) -> Planner:
        for function in groups.members(dist, names):
            handles(function)(_in_place_handler(function, plan))
        return plan

    return register


def _in_place_handler(function: Any, plan: Planner) -> Any:
    name, signature = function.__name__, inspect.signature(function)
    defaults = {key: Constant(each.default) for key, each in signature.parameters.items()}

    def handler(r: Recorder, /, *args: Value, **kwargs: Value) -> Result:
        # No compiler fuses across it, and a break leaves the graphs free to be run again.
        if not r.hints.fullgraph:
            raise Stop(stops.UNKNOWN_CALL, name)
        try:
            given = signature.bind(*args, **kwargs).arguments
        except TypeError:
            raise Stop(stops.RAISES, name) from None
        call = _InPlace(r, name, defaults | given)
        if "config" in given:
            raise call.refusal
        operands = plan(call)
        communication.begin(r, name)
        return r.run(polyfills.collect_into, *operands, call.group_name)

    return handler


@_in_place("all_reduce")
def _all_reduce(call: _InPlace) -> list[Value]:
    tensor = call.tensor(0)
    return [tensor, Constant(operators.all_reduce), tensor, call.reduction()]


@_in_place("broadcast")
def _broadcast(call: _InPlace) -> list[Value]:
    tensor = call.tensor(0)
    return [tensor, Constant(operators.broadcast), tensor, call.root()]


@_in_place("all_gather_into_tensor all_gather_single")
def _all_gather(call: _InPlace) -> list[Value]:
    whole, part = call.tensor(0), call.tensor(1)
    return [whole, Constant(operators.all_gather_into_tensor), part, call.size_between(part, whole)]


@_in_place("reduce_scatter_tensor reduce_scatter_single")
def _reduce_scatter(call: _InPlace) -> list[Value]:
    part, whole = call.tensor(0), call.tensor(1)
    count = call.size_between(part, whole)
    return [part, Constant(operators.reduce_scatter_tensor), whole, call.reduction(), count]
