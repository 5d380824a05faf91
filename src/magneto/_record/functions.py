"""Calls of Python functions, which are inlined, and of objects with a `__call__`."""

from __future__ import annotations

import inspect
import operator
from collections.abc import Callable
from types import CellType
from typing import TYPE_CHECKING, Any

from magneto._bytecode.decode import decode
from magneto._bytecode.instructions import NULL, Routine
from magneto._interp.binding import bind
from magneto._interp.frames import Frame
from magneto._interp.standins import place_of
from magneto._intrinsics import call_region
from magneto._record import attributes, fields, function_marks, sequences, stops, tables
from magneto._record.stops import Stop, name_of
from magneto._record.tensors import operations
from magneto._record.tensors.operands import NotAnOperand
from magneto._record.values import Constant, Handler, Input, Result, Value
from magneto._torch import dispatch, marks, modules, tensors, transforms
from magneto._torch.function_marks import WRAPPER_NAMES
from magneto._trace import steps

if TYPE_CHECKING:
    from magneto._record.recorder import Recorder

# Code that works through state of its own, or has no tensor work to find, is called whole.
_NATIVE_NAMES = """
    asyncio concurrent doctest importlib _frozen_importlib _frozen_importlib_external linecache
    logging multiprocessing pdb pickle queue re subprocess threading traceback unittest warnings
    _py_warnings matplotlib numpy pandas PIL scipy sklearn sympy tqdm
    torch._dynamo torch._export torch._functorch torch._higher_order_ops torch._inductor
    torch._library torch._subclasses torch._tensor_str torch.autograd.profiler torch.cuda
    torch.distributed.distributed_c10d torch.export torch.fx.graph torch.fx._symbolic_trace
    torch.jit._trace torch.profiler torch.random torch.serialization torch.storage
    torch.distributed.fsdp._fully_shard torch.distributed.fsdp._runtime_utils
    torch.utils.checkpoint torch.utils.data torch.utils._python_dispatch
"""
_NATIVE_PACKAGES = tuple(f"{name}." for name in _NATIVE_NAMES.split())
_INLINED_ANYWAY = ("torch.cuda.amp.", *transforms.TRACED_PACKAGES)
_DEPRECATION_WRAPPERS = "deprecated.__call__."  # in `warnings`, but around anyone's code
_ASYNCHRONOUS = inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR | inspect.CO_ITERABLE_COROUTINE
_CLOSURE_HANDLERS: dict[int, Handler] = {}  # by the id of their code


def handles_closures_of(function: Any) -> Callable[[Any], Any]:
    """For all functions with this one's code. It is called as by `calls_instances_of`.

    It may decline by giving None.
    """
    return lambda handler: _CLOSURE_HANDLERS.setdefault(id(function.__code__), handler)


def call_function(
    r: Recorder, callee: Value, args: list[Value], kwargs: dict[str, Value]
) -> Result:
    real = callee.real
    if (handler := _CLOSURE_HANDLERS.get(id(real.__code__))) and type(callee) is Input:
        r.type_of(callee)
        r.pin(fields.of_function(r, callee, "__code__"))
        if found := handler(r, callee, args, kwargs):
            return found
    if real.__code__.co_name in WRAPPER_NAMES:
        if marked := function_marks.call_wrapper(r, callee, args, kwargs):
            return marked
    if real.__code__.co_qualname.startswith(modules.DYNAMO_WRAPPERS):
        r.type_of(callee)
        r.pin(fields.of_function(r, callee, "__code__"))
        if original := fields.read(r, cells_of(r, callee)[0], CellType, "cell_contents"):
            return r.call(original, args, kwargs)
    if marks.is_region_call(real):
        r.pin(callee)
        return enter(r, Constant(call_region), args, kwargs)
    if tensors.is_python_function(real):
        r.pin(callee)
        try:
            return operations.call_function(r, real, args, kwargs)
        except NotAnOperand:
            pass  # its own code may know what to do with the argument
    return enter(r, callee, args, kwargs)


def call_object(r: Recorder, callee: Value, args: list[Value], kwargs: dict[str, Value]) -> Result:
    if dispatch.is_operator(callee.real):
        return operations.call_operator(r, callee, args, kwargs)
    result = attributes.call_special(r, callee, "__call__", args, kwargs)
    return result or r.fail(operator.call, callee)


def enter(
    r: Recorder, function: Value, args: list[Value], kwargs: dict[str, Value]
) -> Frame[Value]:
    function, routine = _routine_of(r, function)
    r.budget.check_call(routine, len(r.frames))
    slots = bind(
        routine,
        args,
        kwargs,
        lambda from_end: _default(r, function, from_end),
        lambda name: _keyword_default(r, function, name),
        sequences.new_tuple,
        tables.new_namespace,
    )
    if slots is None:
        if type(function) is Constant:
            raise Stop(stops.UNSUPPORTED, "a call with these arguments")
        for name in ("__qualname__", "__defaults__", "__kwdefaults__"):
            r.type_of(fields.of_function(r, function, name))
        if (shown := fields.of_function(r, function, "__qualname__")).step is not None:
            r.pin(shown)
        r.fail(function.real, *args, **kwargs)
    if count := len(routine.code.co_freevars):
        slots[-count:] = cells_of(r, function)
    if len(r.frames) < 6 and place_of(routine, 0):
        _name_arguments(routine, slots)
    return Frame(routine, function, slots)


def _routine_of(r: Recorder, function: Value) -> tuple[Value, Routine]:
    if type(function) is Constant:
        routine = decode(function.real.__code__)
        if place_of(routine, 0) is None:
            return function, routine  # Magneto's own, so all that it refers to is constant
        function = r.adopt(function.real)
    function = r.own(function)
    if function.content is None:
        real = function.real
        package = f"{real.__globals__.get('__name__')}."
        only_warns = real.__code__.co_qualname.startswith(_DEPRECATION_WRAPPERS)
        inlined = only_warns or package.startswith(_INLINED_ANYWAY) or marks.is_region_mark(real)
        if (
            (package.startswith(_NATIVE_PACKAGES) and not inlined)
            or real.__code__.co_flags & _ASYNCHRONOUS
            or type(real.__globals__) is not dict
        ):
            raise Stop(stops.UNKNOWN_CALL, name_of(real))
        function.content = decode(r.pin(fields.of_function(r, function, "__code__")))
    return function, function.content


def _default(r: Recorder, function: Value, from_end: int) -> Value:
    defaults = fields.of_function(r, function, "__defaults__")
    if r.is_object(defaults, None):
        return NULL  # type: ignore[no-any-return]
    return sequences.item(r, defaults, -from_end) or NULL


def _keyword_default(r: Recorder, function: Value, name: str) -> Value:
    defaults = fields.of_function(r, function, "__kwdefaults__")
    if r.is_object(defaults, None):
        return NULL  # type: ignore[no-any-return]
    if type(defaults) is Constant:
        return Constant(defaults.real[name]) if name in defaults.real else NULL
    return tables.find_name(r, tables.model(r, defaults), name) or NULL


def cells_of(r: Recorder, function: Value) -> list[Value]:
    closure = fields.of_function(r, function, "__closure__")
    if type(closure) is not Input:
        return sequences.values(r, closure)  # type: ignore[no-any-return]
    if closure.content is None:
        # The code has been guarded, and implies how many cells there are.
        cells: list[Value] = []
        for index, name in enumerate(function.real.__code__.co_freevars):
            cell = r.read(closure.real[index], steps.ITEM, closure.step, index, required=False)
            cell.typed, cell.step.label = True, name
            cells.append(cell)
        closure.typed = True
        closure.content = sequences.Items(closure.real, closure.step, cells)
    return closure.content.values  # type: ignore[no-any-return]


def _name_arguments(routine: Routine, slots: list[Value]) -> None:
    """The call's own arguments go by the names of the first parameters that they are bound to."""
    code = routine.code
    for name, value in zip(
        code.co_varnames[: code.co_argcount + code.co_kwonlyargcount], slots, strict=False
    ):
        step = value.step
        if step is None or step.label not in (None, "callee"):
            continue
        source = step.args[0] if step.args else None
        if step.label or (
            type(source) is steps.Step and source.label in ("args", "kwargs", "callee")
        ):
            if step.expression != steps.NAMESPACE:
                step.label = name
