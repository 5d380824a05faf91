"""`torch.func`: its Python is traced like the program's, and its primitive steps become nodes."""

from __future__ import annotations

import types
from typing import Any

import torch
from torch.utils.checkpoint import checkpoint

from magneto._bytecode.instructions import NULL
from magneto._record import pure, sequences, spans, stops
from magneto._record.recorder import Recorder
from magneto._record.registry import HANDLERS, SETTERS, handles
from magneto._record.stops import Stop, name_of
from magneto._record.tensors import inputs, operations
from magneto._record.tensors.levels import Levels
from magneto._record.tensors.operations import SPECIAL_FUNCTIONS, SPECIAL_METHODS
from magneto._record.values import NONE, Constant, Produced, Result, Value, boolean, reals
from magneto._torch import tensors, transforms
from magneto._trace.graph import FIXED, FUNCTION, Node


def _span(r: Recorder, function: Any) -> spans.Span:
    """Torch's primitives are captured only for the transforms, which undo all that they do."""
    first = next((frame for frame in r.frames if spans.kind_of(frame) is spans.TRANSFORM), None)
    span = spans.outermost(r)
    if first is None or span is None or first.generator is not NULL:
        raise Stop(stops.UNKNOWN_CALL, name_of(function))
    return span


def _add(r: Recorder, step: Any, args: tuple[Value, ...]) -> tuple[Any, Node]:
    """Runs a step that reaches no operator of interest, and so needs no probe."""
    if r.graph.is_closed:
        raise Stop(stops.TIMED, step.__name__)
    operands = [_operand(r, arg) for arg in args]
    try:
        result = step(*reals(args))
    except Exception:
        raise Stop(stops.RAISES, step.__name__) from None
    variance = FIXED
    if isinstance(result, torch.Tensor):
        variance = max(operand.variance for operand in operands if type(operand) is Node)
    return result, r.graph.add(r, FUNCTION, step, operands, {}, variance)


def _operand(r: Recorder, value: Value) -> Any:
    cls = r.type_of(value)
    if cls in operations.PLAIN_TENSORS:
        return inputs.inspect(r, value).node
    if issubclass(cls, torch.Tensor):
        raise Stop(stops.UNSUPPORTED, f"a {cls.__name__}")
    return r.graph.number(r, value) if cls is int else pure.literal(r, value)


def _opening(step: Any, original: Any) -> None:
    def handler(r: Recorder, /, *args: Value) -> Value:
        span = _span(r, original)
        if any(r.type_of(mode) is not transforms.DefaultDeviceMode for mode in r.modes.stack(r)):
            raise Stop(stops.UNSUPPORTED, "a __torch_function__ mode")
        if step is not transforms.enter_vmap and torch.is_inference_mode_enabled():
            raise Stop(stops.UNSUPPORTED, "a derivative in inference mode")
        level, node = _add(r, step, args)
        Levels.of(r).opened(r, node, span)
        return Constant(level)

    handles(original)(handler)


def _closing(step: Any, original: Any) -> None:
    def handler(r: Recorder, /) -> Value:
        _span(r, original)
        Levels.of(r).closing(r)
        return Constant(_add(r, step, ())[0])

    handles(original)(handler)


def _wrapping(step: Any, original: Any) -> None:
    def handler(r: Recorder, tensor: Value, /, *args: Value) -> Value:
        _span(r, original)
        for arg in args:
            r.pin(arg)
        real, node = _add(r, step, (tensor, *args))
        node.result = inputs.metadata_of(real)
        wrapper = Produced(real, node)
        wrapper.content = inputs.inspect(r, tensor)
        return wrapper

    handles(original)(handler)


def _unwrapping(step: Any, original: Any) -> None:
    def handler(r: Recorder, tensor: Value, /, *args: Value) -> Value:
        _span(r, original)
        r.pin(args[-1])
        real, node = _add(r, step, (tensor, *args))
        node.result = inputs.metadata_of(real)
        for known in (tensor, tensor.content):
            if isinstance(known, Value) and known.real is real:
                return known
        return Produced(real, node)

    handles(original)(handler)


def _computing(step: Any, original: Any) -> None:
    def handler(r: Recorder, /, *args: Value, **kwargs: Value) -> Result:
        if step is transforms.unpack_dual and not Levels.of(r).open:
            return r.enter(Constant(original), list(args), kwargs)
        _span(r, original)
        if step is transforms.differentiate:
            transforms.load_for_differentiating()
        elif kwargs:
            raise Stop(stops.UNSUPPORTED, f"this form of {name_of(original)}")
        elif step is transforms.make_dual:
            transforms.load_for_duals()
        if step is transforms.make_differentiable:
            real, args[0].node = _add(r, step, args)
            args[0].node.result = inputs.metadata_of(real)
            return args[0]
        result = operations.apply_function(r, step, list(args), kwargs)
        if step is transforms.make_dual:
            Levels.of(r).made_dual(r.graph.nodes[-1], args[0].real)
        parts = [result] if isinstance(result, Produced) else sequences.values(r, result)
        for part in parts:
            if isinstance(part, Produced):
                part.known = False  # it also depends on what the level has noted
        return result

    handles(original)(handler)


for _register, _steps in (
    (_opening, transforms.OPENING),
    (_closing, transforms.CLOSING),
    (_wrapping, transforms.WRAPPING),
    (_unwrapping, transforms.UNWRAPPING),
    (_computing, transforms.COMPUTING),
):
    for _step, _original in _steps.items():
        _register(_step, _original)


def _unrecorded(function: Any) -> None:
    """It really runs, and a replay has no need of it."""

    def handler(r: Recorder, /, *args: Value) -> Value:
        _span(r, function)
        try:
            return Constant(function(*[pure.literal(r, arg) for arg in args]))
        except RuntimeError:
            raise Stop(stops.RAISES, name_of(function)) from None

    handles(function)(handler)


for _function in (*transforms.SAFEGUARDS, transforms.load_decompositions):
    _unrecorded(_function)


@handles(transforms.set_forward_grad)
def _set_forward_grad(r: Recorder, enabled: Value, /) -> Value:
    _span(r, transforms.set_forward_grad)
    if pure.literal(r, enabled) is not transforms.is_forward_grad_enabled():
        raise Stop(stops.UNSUPPORTED, "switching forward AD")
    return NONE


@handles(transforms.name_for_errors)
def _name_for_errors(r: Recorder, function: Value, /) -> Result:
    """Of anything but a function it is a `repr`, which is not worth its guards."""
    if r.type_of(function) in (types.FunctionType, types.MethodType):
        return r.enter(Constant(transforms.name_for_errors), [function], {})
    return Constant(transforms.name_for_errors(function.real))


@handles(transforms.is_batched_on_top)
def _is_batched(r: Recorder, tensor: Value, /) -> Value:
    if not issubclass(r.type_of(tensor), torch.Tensor):
        raise Stop(stops.RAISES, name_of(transforms.is_batched_on_top))
    return boolean(transforms.is_batched_on_top(inputs.inspect(r, tensor).real))


@handles(transforms.are_active)
def _are_active(r: Recorder, /) -> Value:
    return boolean(transforms.are_active())


@handles(transforms.top_level)
def _top_level(r: Recorder, /) -> Value:
    if transforms.are_active():
        raise Stop(stops.UNKNOWN_CALL, name_of(transforms.top_level))
    return NONE


def _only_outside(table: dict[Any, Any], key: Any, name: str, for_batches: bool = False) -> None:
    """Keeps a handler that does not know of levels away from them."""
    if (handler := table.get(key)) is None:
        return

    def checked(r: Recorder, /, *args: Any, **kwargs: Any) -> Any:
        if transforms.are_active() and (not for_batches or _holds_batch(args[1])):
            raise Stop(stops.UNSUPPORTED, name)
        return handler(r, *args, **kwargs)

    table[key] = checked


def _holds_batch(operands: list[Value]) -> bool:
    given = (each.real for each in operands if isinstance(each.real, torch.Tensor))
    return any(map(transforms.is_batched, given))


_only_outside(HANDLERS, id(tensors.APPLY_FUNCTION), "a custom autograd.Function")
for _function in (
    torch.autograd.grad,
    torch.autograd.backward,
    torch.autograd.Variable,
    torch.Tensor.backward,
    torch.Tensor.register_hook,
    torch.Tensor.retain_grad,
    torch.Tensor.register_post_accumulate_grad_hook,
    torch.Tensor.__deepcopy__,
    torch.Tensor.__reduce_ex__,
    checkpoint,
    torch.cond,
    tensors.TensorBase.as_subclass,
    tensors.make_subclass,
):
    _only_outside(HANDLERS, id(_function), name_of(_function))
for _name in ("requires_grad", "data", "grad"):
    _only_outside(SETTERS, id(vars(tensors.TensorBase)[_name]), f"setting .{_name}")
for _table in (SPECIAL_METHODS, SPECIAL_FUNCTIONS):
    for _name in ("requires_grad_", "detach_", "resize_", "resize_as_"):
        _only_outside(_table, _name, _name)
    for _name in ("item", "tolist", "__bool__", "is_nonzero", "__int__", "__index__", "__float__"):
        _only_outside(_table, _name, "a Python value of a batched tensor", for_batches=True)
