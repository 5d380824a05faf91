"""The entries of the registry for torch: constructors, modules, modes and assertions."""

from __future__ import annotations

import types
from typing import Any

import torch

from magneto._record import attributes, pure, sequences, stops, tables
from magneto._record.polyfills import tensors as polyfills
from magneto._record.recorder import Recorder
from magneto._record.registry import calls_instances_of, handles, methods
from magneto._record.stops import Stop, name_of
from magneto._record.tensors import inputs, kinds, operations, overrides, switches
from magneto._record.tensors.metadata import special
from magneto._record.tensors.operations import Arguments, Keywords
from magneto._record.values import (
    FALSE,
    NONE,
    TRUE,
    Constant,
    Late,
    Produced,
    Result,
    Value,
    boolean,
    reals,
)
from magneto._torch import modules, tensors
from magneto._trace import steps
from magneto._trace.graph import FIXED, FUNCTION

__all__ = ["switches"]  # imported for the handlers that it registers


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
        return r.enter(Constant(modules.CALL), [module, *args], kwargs)
    forward = attributes.get(r, module, "forward")
    if isinstance(forward, Value):
        return r.call(forward, list(args), kwargs)
    return r.enter(Constant(modules.CALL), [module, *args], kwargs)


def _is_unhooked(r: Recorder, table: tables.Table) -> bool:
    real = table.real
    if not all(type(real.get(name)) in modules.HOOK_TABLE_TYPES for name in modules.HOOK_TABLES):
        return False
    if not modules.has_no_hooks(real) or not table.written.isdisjoint(modules.CALL_ATTRIBUTES):
        return False
    hook_tables = [*map(real.get, modules.HOOK_TABLES), *modules.global_hook_tables()]
    if any(id(hooks) in r.objects for hooks in hook_tables):  # the segment may have changed them
        return False
    if not r.ask(modules.has_no_global_hooks):
        return False
    if table not in r.memo:
        r.memo[table] = True
        r.guard(steps.CALL, modules.has_no_hooks, table.step)
    return True


def _python_method(name: str, method: Any) -> Any:
    def handler(r: Recorder, /, *args: Value, **kwargs: Value) -> Result:
        if not args or not issubclass(r.type_of(args[0]), torch.Tensor):
            raise Stop(stops.RAISES, name)
        return operations.call_method(r, method, name, list(args), kwargs)

    return handler


for _name in (
    *kinds.ORIGINAL_METHODS,
    *["norm", "split", "unflatten", "unique", "unique_consecutive", "stft", "istft"],
):
    _method = kinds.ORIGINAL_METHODS.get(_name) or getattr(torch.Tensor, _name)
    if isinstance(_method, types.FunctionType) and _method.__globals__["__name__"].startswith(
        "torch"
    ):
        handles(_method)(_python_method(_name, _method))


def _stop(reason: stops.Reason, function: Any) -> None:
    def handler(r: Recorder, /, *args: Value, **kwargs: Value) -> Value:
        raise Stop(reason, name_of(function))

    handles(function)(handler)


for _name in [
    "backward",
    "register_hook",
    "register_post_accumulate_grad_hook",
    "retain_grad",
    "detach_",
]:
    _stop(stops.AUTOGRAD, getattr(torch.Tensor, _name))
for _function in (torch.autograd.backward, torch.autograd.grad):
    _stop(stops.AUTOGRAD, _function)
for _name in [
    "numpy",
    "__array__",
    "__repr__",
    "__format__",
    "__deepcopy__",
    "__reduce_ex__",
    "__contains__",
]:
    _stop(stops.TENSOR_VALUE._replace(inspects_stack=True), getattr(torch.Tensor, _name))
for _name in [
    "pin_memory",
    "share_memory_",
    "record_stream",
    "untyped_storage",
    "storage",
    "data_ptr",
]:
    _stop(stops.UNKNOWN_CALL, getattr(torch.Tensor, _name))


# Making tensors


@calls_instances_of(tensors.LegacyTensorType)
def _legacy_type(r: Recorder, callee: Value, args: Arguments, kwargs: Keywords) -> Result:
    cls = r.pin(callee)
    if cls.layout is not torch.strided:
        raise Stop(stops.UNSUPPORTED, "a sparse tensor")
    return _legacy(r, cls.dtype, torch.device("cuda" if cls.is_cuda else "cpu"), args, kwargs)


@handles(torch.Tensor)
def _tensor_class(r: Recorder, /, *args: Value, **kwargs: Value) -> Result:
    if r.ask(tensors.default_device_type) != "cpu" or r.modes.mode_is_active():
        raise Stop(stops.UNSUPPORTED, "torch.Tensor() with a default device")
    return _legacy(r, torch.get_default_dtype(), torch.device("cpu"), list(args), kwargs)


@special("new")
def _new(r: Recorder, method: Any, args: Arguments, kwargs: Keywords) -> Result:
    real = inputs.inspect(r, args[0]).real
    return _legacy(r, real.dtype, real.device, args[1:], kwargs)


def _legacy(r: Recorder, dtype: Any, device: Any, args: Arguments, kwargs: Keywords) -> Result:
    if len(args) == 1 and issubclass(r.type_of(args[0]), torch.Tensor):
        real = inputs.inspect(r, args[0]).real
        usual = (real.dtype, real.device.type) == (dtype, device.type)
    elif len(args) == 1 and type(args[0].real) is not int:
        usual = isinstance(args[0].real, (list, tuple, range)) or hasattr(
            type(args[0].real), "__array__"
        )
        usual = (usual and not pure.is_scalar(args[0].real)) or type(args[0].real) is range
    else:
        usual = all(r.type_of(arg) is int for arg in args)
    if kwargs or not usual:
        raise Stop(stops.UNSUPPORTED, "this form of a legacy tensor constructor")
    return r.run(
        polyfills.legacy_tensor, Constant(dtype), Constant(device), sequences.new_tuple(args)
    )


@handles(*methods("__instancecheck__", tensors.LegacyTensorType))
def _is_of_legacy_type(r: Recorder, cls: Value, obj: Value, /) -> Value:
    if issubclass(r.type_of(obj), torch.Tensor):
        inputs.inspect(r, obj)
    return boolean(isinstance(obj.real, r.pin(cls)))


@handles(torch.autograd.Variable)
def _variable(
    r: Recorder, data: Value, /, requires_grad: Value = FALSE, volatile: Value = FALSE
) -> Result:
    if pure.literal(r, requires_grad) or not issubclass(r.type_of(data), torch.Tensor):
        raise Stop(stops.AUTOGRAD, "Variable(requires_grad=True)")
    pure.literal(r, volatile)
    return r.call(Constant(tensors.TensorBase.detach), [data], {})


@special("tensor as_tensor asarray new_tensor", also_functions=True)
def _from_data(r: Recorder, function: Any, args: Arguments, kwargs: Keywords) -> Result | None:
    """A compiler can embed only constant data."""
    position = int(function.__name__ == "new_tensor")
    if len(args) != position + 1 or isinstance((data := args[position]).real, torch.Tensor):
        return None
    if not kwargs.keys() <= {"dtype", "device"} or _is_constant(r, data):
        return None
    for value in kwargs.values():
        pure.literal(r, value)
    if position:
        inputs.inspect(r, args[0])
    try:
        model = function(*reals(args), **{name: value.real for name, value in kwargs.items()})
    except (TypeError, ValueError, RuntimeError):
        raise Stop(stops.RAISES, name_of(function)) from None
    if model.numel() == 0:
        return None
    return r.run(polyfills.stack_of, data, Constant(model.dtype), Constant(model.device))


def _is_constant(r: Recorder, data: Value) -> bool:
    kind = r.type_of(data)
    if issubclass(kind, (list, tuple)):
        return all([_is_constant(r, item) for item in sequences.values(r, data)])
    if issubclass(kind, torch.Tensor):
        inputs.inspect(r, data)
        return False
    return not r.is_varying(data)


@handles(tensors.TensorBase.as_subclass)
def _as_subclass(r: Recorder, tensor: Value, cls: Value, /) -> Value:
    """The graph holds plain tensors. A replay gives the class to those that come out of it."""
    r.type_of(cls)
    if not isinstance(cls.real, type) or not issubclass(cls.real, torch.Tensor):
        raise Stop(stops.RAISES, "as_subclass")
    override = r.lookup(cls.real, "__torch_dispatch__")
    if override is None or not r.is_object(override, tensors.NO_DISPATCH_OVERRIDE):
        raise Stop(stops.UNSUPPORTED, f"a {cls.real.__name__}, which has a __torch_dispatch__,")
    r.modes.has_overrides = True
    alias = torch.ops.aten.alias.default
    plain = operations.record(r, FUNCTION, alias, alias, "alias", [tensor], {})
    assert plain.node is not None
    return Produced(tensor.real.as_subclass(cls.real), plain.node)


@handles(tensors.make_subclass)
def _make_subclass(r: Recorder, cls: Value, data: Value, require_grad: Value = FALSE, /) -> Value:
    if pure.literal(r, require_grad):
        raise Stop(stops.AUTOGRAD, "making a tensor that requires grad")
    detached = operations.record(
        r, "call_method", "detach", tensors.TensorBase.detach, "detach", [data], {}
    )
    return _as_subclass(r, detached, cls)


@handles(torch.autograd.Function.apply.__func__)  # type: ignore[attr-defined]
def _apply_function(r: Recorder, cls: Value, /, *args: Value) -> Result:
    operands = [inputs.inspect(r, a) for a in args if issubclass(r.type_of(a), torch.Tensor)]
    differentiable = torch.is_grad_enabled() and any(t.real.requires_grad for t in operands)
    if differentiable or r.modes.entry.forward_ad_level >= 0:
        raise Stop(stops.AUTOGRAD, f"{r.pin(cls).__name__}.apply")
    setup = r.lookup(r.pin(cls), "setup_context")
    takes_context = setup is None or r.is_object(setup, tensors.DEFAULT_SETUP_CONTEXT)
    return r.run(
        polyfills.apply_forward_only, cls, boolean(takes_context), sequences.new_tuple(args)
    )


# Assertions


@handles(tensors.check_with)
def _check(r: Recorder, error: Value, condition: Value, message: Value, /) -> Value:
    if type(condition.real) is not bool or not condition.real:
        raise Stop(stops.RAISES, "torch._check")
    if type(condition) is not Late:
        r.pin(condition)
        return NONE
    # If it fails on replay, the call runs natively and so raises the program's own error.
    operands = r.graph.number(r, condition), "a torch._check failed"
    r.graph.add(r, FUNCTION, torch.ops.aten._assert_scalar.default, operands, {}, FIXED)
    r.graph.last_fallible = len(r.graph.nodes) - 1
    return NONE


@handles(*tensors.OVERRIDE_TESTS)
def _has_override(r: Recorder, /, *operands: Value) -> Value:
    for operand in operands:
        r.type_of(operand)
    return boolean(r.modes.mode_is_active() or overrides.overriders(r, operands, nested=False))


@handles(tensors.OVERRIDE_TEST_OF_SEQUENCE)
def _any_has_override(r: Recorder, operands: Value, /) -> Value:
    if not issubclass(r.type_of(operands), (tuple, list)):
        raise Stop(stops.UNSUPPORTED, "has_torch_function of an iterable")
    return _has_override(r, *sequences.values(r, operands))


@handles(torch.compiler.is_compiling)
def _is_compiling(r: Recorder, /) -> Value:
    return TRUE
