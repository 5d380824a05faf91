"""`torch.optim` is traced as it runs in eager, past the breaks that it asks of Dynamo."""

from __future__ import annotations

import inspect
from functools import partial
from importlib import import_module
from types import CellType, FunctionType
from typing import Any

from torch.optim import lr_scheduler

from magneto._record import attributes, fields, sequences, stops, tables
from magneto._record.functions import handles_closures_of
from magneto._record.polyfills import optimizers as polyfills
from magneto._record.recorder import Recorder
from magneto._record.registry import handles
from magneto._record.stops import Abandon, Stop
from magneto._record.tensors import assumptions, counters, inputs
from magneto._record.tensors.operations import Arguments, Keywords
from magneto._record.values import FALSE, NONE, Constant, Input, Result, Value
from magneto._torch import optimizers

_DYNAMO = import_module("torch._dynamo")  # waits, if another thread is still importing it
_SCHEDULER_COUNTS = ("last_epoch", "_step_count")
_SEARCH = stops.Reason(
    "tensor-value",
    "LBFGS decides each move in Python, from the values of the loss and its gradients",
    "Compile only the closure.",
    inspects_stack=False,
)


@handles(_DYNAMO.graph_break)
def _dynamo_break(r: Recorder, /, *args: Value, **kwargs: Value) -> Value:
    if optimizers.is_own_code(r.frames[-1].routine.code):
        return NONE
    raise Stop(stops.REQUESTED, "torch._dynamo.graph_break()")


# The first use of torch.compile in a process puts the second kind around `_init_group`.
@handles_closures_of(optimizers.UNTRACED_BY_DYNAMO)
@handles_closures_of(_DYNAMO.disable(lambda: None))
def _untraced(r: Recorder, callee: Value, args: Arguments, kwargs: Keywords) -> Result | None:
    original = inspect.unwrap(callee.real, stop=lambda each: type(each) is not FunctionType)
    if type(original) is not FunctionType or not optimizers.is_own_code(original.__code__):
        return None
    closure = fields.read(r, callee, FunctionType, "__closure__") or NONE
    cell = sequences.values(r, closure)[callee.real.__code__.co_freevars.index("fn")]
    return r.call(fields.read(r, cell, CellType, "cell_contents") or NONE, args, kwargs)


@handles_closures_of(optimizers.STEP_WRAPPER)
def _step(r: Recorder, callee: Value, args: Arguments, kwargs: Keywords) -> Result:
    """What a scheduler changes is an input from the first recording on."""
    groups = _attribute(r, args[0], "param_groups") if args else NONE
    for group in sequences.values(r, groups) if r.type_of(groups) is list else ():
        if r.type_of(group) is dict:
            _expect_changes_in(r, tables.model(r, group))
    r.graph.last_changes[counters.hoist_updates] = None
    state = _attribute(r, args[0], "state").real if args else None
    if isinstance(state, dict):
        r.graph.last_changes[partial(_note_new_state, state, dict.__len__(state))] = None
    return r.enter(callee, args, kwargs)


def _note_new_state(state: dict[Any, Any], before: int, r: Recorder) -> None:
    r.graph.sets_up |= dict.__len__(state) > before


def _expect_changes_in(r: Recorder, group: tables.Table) -> None:
    _expect_change(tables.find_name(r, group, "lr"))
    if tables.find_name(r, group, "max_momentum"):  # the mark of a scheduler that cycles it
        _expect_change(tables.find_name(r, group, "momentum"))
        betas = tables.find_name(r, group, "betas")
        if betas and r.type_of(betas) in (tuple, list):
            _expect_change(sequences.item(r, betas, 0))


@handles(lr_scheduler.LRScheduler.step)
def _scheduler_step(r: Recorder, scheduler: Value, /, *args: Value, **kwargs: Value) -> Result:
    for name in _SCHEDULER_COUNTS:
        _expect_change(_attribute(r, scheduler, name))
    return r.enter(Constant(lr_scheduler.LRScheduler.step), [scheduler, *args], kwargs)


def _attribute(r: Recorder, owner: Value, name: str) -> Value:
    table = attributes.instance_table(r, owner, r.type_of(owner), create=False)
    return (table and tables.find_name(r, table, name)) or NONE


def _expect_change(number: Value | None) -> None:
    if type(number) is Input and type(number.real) in (int, float) and not number.fixed:
        number.varies = True


@handles(*optimizers.AROUND_A_CLOSURE)
def _around_a_closure(r: Recorder, /, *args: Value, **kwargs: Value) -> Value:
    """The closure is then a graph of its own, and the same one wherever the search calls it."""
    raise Stop(_SEARCH, "")


@handles(optimizers.STEP_UNLESS_OVERFLOWED)
def _scaled_step(
    r: Recorder, scaler: Value, optimizer: Value, state: Value, /, *args: Value, **kwargs: Value
) -> Result:
    """A break here is cheaper than the copies that it takes to undo a step."""
    if not r.hints.fullgraph or r.graph.communicates:
        function = Constant(optimizers.STEP_UNLESS_OVERFLOWED)
        return r.enter(function, [scaler, optimizer, state, *args], kwargs)
    rest = sequences.new_tuple(args), tables.new_namespace(kwargs)
    return r.run(polyfills.step_without_overflow, optimizer, state, *rest)


@handles(polyfills.overflowed)
def _overflowed(r: Recorder, found: Value, /) -> Value:
    """A step that overflows is undone, and runs natively."""
    found = inputs.inspect(r, found)
    if found.real.item():
        raise Abandon()
    assumptions.assume(r, found, False)
    r.graph.last_changes[_save_all_writes] = None
    return FALSE


def _save_all_writes(r: Recorder) -> None:
    """A compiler may update the weights before it has made the test."""
    r.graph.last_fallible = len(r.graph.nodes)
