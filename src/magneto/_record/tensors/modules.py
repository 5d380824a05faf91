"""Calls of modules, and the methods of torch's own modules that reach into C."""

from __future__ import annotations

import types

import torch

from magneto._record import attributes, function_marks, stops, tables
from magneto._record.recorder import Recorder
from magneto._record.registry import handles
from magneto._record.stops import Stop
from magneto._record.tensors import metadata
from magneto._record.values import NONE, Constant, Input, Result, Value
from magneto._torch import modules, tensors
from magneto._trace import steps


@handles(modules.CALL)
def _call_module(r: Recorder, module: Value, /, *args: Value, **kwargs: Value) -> Result:
    """With no hooks, one guard does for all that `Module.__call__` reads."""
    cls = r.type_of(module)
    implementation = r.lookup(cls, modules.CALL_IMPL_NAME)
    compiled = r.lookup(cls, modules.COMPILED_CALL_NAME)
    table = attributes.instance_table(r, module, cls)
    getattribute = r.lookup(cls, "__getattribute__")
    if (
        table is None
        or table.step is None
        or not (implementation and compiled and getattribute)
        or not r.is_object(implementation, modules.CALL_IMPL)
        or not r.is_object(compiled, None)
        or type(getattribute.real) is not types.WrapperDescriptorType
        or not _is_unhooked(r, table)
    ):
        call = [Constant(modules.CALL), module, *args]
        marked = table and function_marks.call_module(r, table, call, kwargs)
        return marked or r.enter(call[0], call[1:], kwargs)
    forward = attributes.get(r, module, "forward")
    if isinstance(forward, Value):
        return r.call(forward, list(args), kwargs)
    return r.enter(Constant(modules.CALL), [module, *args], kwargs)


def _is_unhooked(r: Recorder, table: tables.Table) -> bool:
    real = table.real
    hook_tables = list(map(real.get, modules.HOOK_TABLES))
    if not set(map(type, hook_tables)).issubset(modules.HOOK_TABLE_TYPES):
        return False
    if not modules.has_no_hooks(real) or not table.written.isdisjoint(modules.CALL_ATTRIBUTES):
        return False
    hook_tables += modules.global_hook_tables()
    if not r.objects.keys().isdisjoint(map(id, hook_tables)):  # the segment may have changed them
        return False
    if not r.ask(modules.has_no_global_hooks):
        return False
    if table not in r.memo:
        r.memo[table] = True
        r.guard(steps.CALL, modules.has_no_hooks, table.step)
    return True


@handles(torch.nn.RNNBase.flatten_parameters)
def _flatten_parameters(r: Recorder, rnn: Value, /) -> Result:
    """It changes where the weights lie, and never their values."""
    if type(rnn) is Input and issubclass(r.type_of(rnn), torch.nn.RNNBase):
        is_flat = modules.has_flat_weights
        if r.pin(r.read(is_flat(rnn.real), steps.CALL, is_flat, rnn.step)):
            return NONE
    return r.run(torch.nn.RNNBase.flatten_parameters, rnn)


@handles(modules.INITIALIZE_LAZY_MODULE)
def _initialize_lazy_module(r: Recorder, /, *args: Value, **kwargs: Value) -> Value:
    raise Stop(stops.LAZY_MODULE, "")


@handles(tensors.parse_conversion)
def _parse_conversion(r: Recorder, /, *args: Value, **kwargs: Value) -> Value:
    return metadata.answer(r, tensors.parse_conversion, list(args), kwargs)


@handles(modules.LAZY_PROPERTY_OF_CLASS)
def _lazy_property_of_class(r: Recorder, function: Value, /) -> Value:
    """Distributions make one each time that they validate their arguments."""
    if type(function) is not Input or r.type_of(function) is not types.FunctionType:
        raise Stop(stops.UNKNOWN_CALL, "a lazy property")
    maker = modules.LAZY_PROPERTY_OF_CLASS
    return r.read(maker(function.real), steps.CALL, maker, function.step)
