"""Runs a tensor operation for real, and adds it to the graph."""

from __future__ import annotations

import operator
from collections.abc import Callable
from types import FunctionType
from typing import TYPE_CHECKING, Any, NoReturn, TypeVar

import torch

from magneto._interp import standins
from magneto._record import pure, skipping, stops, tables
from magneto._record.polyfills import tensors as polyfills
from magneto._record.stops import Abandon, Stop, Thrown
from magneto._record.tensors import kinds, outcomes, overrides, precedents, sampling, sizes
from magneto._record.tensors.operands import Operands, is_known
from magneto._record.values import (
    NOT_IMPLEMENTED,
    NUMBER_TYPES,
    Arguments,
    Constant,
    Keywords,
    Produced,
    Result,
    Value,
    named_reals,
    reals,
)
from magneto._torch import ambient, dispatch, function_marks, tensors, transforms
from magneto._trace.graph import BY_INPUT_SIZES, BY_VALUES, FUNCTION, METHOD

if TYPE_CHECKING:
    from magneto._record.recorder import Recorder


Special = TypeVar("Special", bound=Callable[..., Any])

PLAIN_TENSORS = (torch.Tensor, torch.nn.Parameter)
STAND_IN = object()  # with a storage, the key in the memo for a tensor whose `.data` was replaced

# By name: the methods, functions and operators that need more than a node.
SPECIAL_METHODS: dict[str, Any] = {}
SPECIAL_FUNCTIONS: dict[str, Any] = {}
SPECIAL_OPERATORS: dict[str, Any] = {}


def special(names: str, also_functions: bool = False) -> Callable[[Special], Special]:
    """The handler takes (recorder, callable, args, kwargs), and may decline by giving None."""

    def register(handler: Special) -> Special:
        SPECIAL_METHODS.update(dict.fromkeys(names.split(), handler))
        if also_functions:
            SPECIAL_FUNCTIONS.update(dict.fromkeys(names.split(), handler))
        return handler

    return register


def call_function(r: Recorder, function: Any, args: Arguments, kwargs: Keywords) -> Result:
    name = function.__name__
    if redirected := overrides.intercept(r, function, args, kwargs):
        return redirected
    if type(function) is FunctionType:
        given = named_reals(kwargs)
        if tensors.has_python_effects(function, reals(args), given):
            return r.enter(Constant(function), args, kwargs)
    if name != "asarray" and (leaf := _made_requiring_grad(r, function, args, kwargs)):
        return leaf
    if (special := SPECIAL_FUNCTIONS.get(name)) and (found := special(r, function, args, kwargs)):
        return found  # type: ignore[no-any-return]
    return record(r, FUNCTION, function, function, name, args, kwargs)


def call_method(r: Recorder, method: Any, name: str, args: Arguments, kwargs: Keywords) -> Result:
    if redirected := overrides.intercept(r, method, args, kwargs):
        return redirected
    if name.startswith("new_") and (leaf := _made_requiring_grad(r, method, args, kwargs)):
        return leaf
    if (special := SPECIAL_METHODS.get(name)) and (found := special(r, method, args, kwargs)):
        return found  # type: ignore[no-any-return]
    if name in kinds.INDEXING:
        return record(r, FUNCTION, getattr(operator, name), method, name, args, kwargs)
    if name in kinds.BINARY_METHODS and len(args) == 2 and _is_foreign(r, args[1]):
        return NOT_IMPLEMENTED
    return record(r, METHOD, name, method, name, args, kwargs)


def _made_requiring_grad(
    r: Recorder, function: Any, args: Arguments, kwargs: Keywords
) -> Result | None:
    if "requires_grad" not in kwargs or pure.literal(r, kwargs["requires_grad"]) is not True:
        return None
    rest = {name: value for name, value in kwargs.items() if name != "requires_grad"}
    arguments = tables.packed(args, rest)
    return r.run(polyfills.make_requiring_grad, Constant(function), *arguments)


def _is_foreign(r: Recorder, operand: Value) -> bool:
    cls = r.type_of(operand)
    numeric = ("__index__", "__float__", "__complex__", "__array__")
    return not any(r.lookup(cls, name) for name in numeric)


def call_operator(r: Recorder, callee: Value, args: Arguments, kwargs: Keywords) -> Result:
    op = r.pin(callee)
    if redirected := overrides.intercept(r, op, args, kwargs):
        return redirected
    if dispatch.is_builtin_operator(op):
        name = op.__name__.partition(".")[0]
        if (special := SPECIAL_OPERATORS.get(name)) and (found := special(r, op, args, kwargs)):
            return found  # type: ignore[no-any-return]
        return record(r, FUNCTION, op, op, name, args, kwargs)
    if not dispatch.is_compliant(op, reals(args), named_reals(kwargs)):
        if r.ask(function_marks.wants_compliant_operators) or function_marks.dynamo_wants_them():
            raise Stop(stops.NOT_COMPLIANT, str(op))
    if not dispatch.can_be_compiled(op):
        raise Stop(stops.UNKNOWN_CALL, f"{op}, which has no fake implementation,")
    return record(r, FUNCTION, op, op, str(op), args, kwargs, custom=True)


def try_operator(r: Recorder, function: Any, operands: Arguments) -> Value | None:
    """The short way for plain tensors and numbers, which keeps the operator in the graph."""
    first = None
    for operand in operands:
        if type(operand.real) in PLAIN_TENSORS:
            first = first or operand
        elif type(operand.real) not in NUMBER_TYPES:
            return None
    if first is None or r.modes.mode_is_active() or function not in kinds.OPERATOR_METHODS:
        return None
    name = kinds.OPERATOR_METHODS[function][first is not operands[0]]
    method = r.lookup(r.type_of(first), name)
    if method is None or method.real is not kinds.ORIGINAL_METHODS.get(name):
        return None
    r.pin(method)
    if first is not operands[0]:
        function = kinds.OUT_OF_PLACE.get(function, function)
        if function is operator.pow:  # FX would write a negative base with no brackets
            return None
    return record(r, FUNCTION, function, function, function.__name__.rstrip("_"), operands, {})


def record(
    r: Recorder,
    kind: str,
    target: Any,
    function: Any,
    name: str,
    args: Arguments,
    kwargs: Keywords,
    custom: bool = False,
    probe: dispatch.Probe | None = None,
) -> Value:
    """A `probe` is given for a Python function, which takes sizes as they come."""
    if r.has_skipped_frames:
        skipping.refuse_own_operation(r)
    if r.graph.is_closed:
        raise Stop(stops.TIMED, name)
    if "requires_grad" in kwargs and pure.literal(r, kwargs["requires_grad"]):
        raise Stop(stops.AUTOGRAD, f"{name}(requires_grad=True)")
    if "generator" in kwargs and not r.is_object(kwargs["generator"], None):
        drawn = sampling.draw(r, function, name, args, kwargs)
        method, given = ("copy_", [args[0], drawn]) if name.endswith("_") else ("clone", [drawn])
        return apply_method(r, method, *given)
    if name in kinds.SHAPED_BY_SIZE:
        sizes.guard_result_structure(r, name, args, kwargs)
    in_order = not (kwargs and any(isinstance(v.real, torch.Tensor) for v in kwargs.values()))
    operands = Operands(r, name, custom and probe is None, kind == METHOD, in_order)
    node_args = [operands.convert(arg) for arg in args]
    node_kwargs = {k: operands.convert(v, k not in kinds.NEVER_VARYING) for k, v in kwargs.items()}
    if name in kinds.ATTENDING and (choice := r.modes.changed_attention(r)):
        target, node_args = ambient.attend, [choice, name, *node_args]
    if r.transaction:
        r.transaction.note_operands(operands.tensors)
    touched = reals(operands.tensors)
    probe = probe or dispatch.Probe(touched, indexing=name in kinds.INDEXING)
    probe.before_writing = r.graph.before_writing
    real_args, real_kwargs = reals(args), named_reals(kwargs)
    form = precedent = None
    unprobed = name in kinds.UNPROBED and "out" not in kwargs
    if not unprobed and not custom:  # the user's operator may do something else each time
        form = precedents.form_of(function, node_args, node_kwargs, touched)
        precedent = r.graph.precedents.get(form)
    try:
        if unprobed:
            result, probe.may_fail = function(*real_args, **real_kwargs), name.startswith("linalg")
        elif precedent:
            result = function(*real_args, **real_kwargs)
            probe.follow(precedent)
        else:
            result = probe.run(function, real_args, real_kwargs)
            if form:
                r.graph.precedents[form] = probe.precedent()
    except Exception as error:
        operation_raised(r, name, error)
    try:
        if custom:
            probe.check(result)
        if probe.numbers:
            node_args, node_kwargs = operands.with_numbers(probe, (node_args, node_kwargs))
        by_values = custom or (name in kinds.READING_VALUES and len(operands.tensors) > 1)
        # A backend that has asked for concrete values may not know even those of constants.
        is_foreseen = operands.known and not (probe.random or r.hints.concrete)
        by_values |= probe.reads_values and not is_foreseen
        _check_result(r, name, result, probe, operands, by_values and not custom, "out" in kwargs)
        for tensor in operands.tensors if probe.reshaped or "out" in kwargs else ():
            if type(tensor) is Produced and any(tensor.real is each for each in probe.written):
                sizes.before_reshaping(r, tensor)
        variance = BY_VALUES if by_values else operands.variance
        node = r.graph.add(r, kind, target, node_args, node_kwargs, variance)
        known = operands.known and not (probe.random or probe.uninitialised or custom)
        probe.random |= custom
        if name in kinds.FILLING:  # it says nothing of what else lies on the storage
            known &= tensors.is_sole_owner(result) or is_known(r, operands.tensors[0])
        _note_effects(r, probe, known)
        outcome = outcomes.Outcome(name, operands.tensors, known, probe.written, "out" in kwargs)
        wrapped = outcomes.wrap(r, outcome, result, node)
        if outcome.has_out and variance == BY_INPUT_SIZES:
            r.graph.guard_sizes_suit(r, node)  # it could resize the tensor given as `out`
        return wrapped
    except Stop as stop:
        stop.result = result
        raise
    except Exception as fault:
        raise Abandon(result=result, fault=fault) from None


def apply_method(r: Recorder, name: str, *args: Value) -> Value:
    return record(r, METHOD, name, getattr(tensors.TensorBase, name), name, list(args), {})


def apply_function(
    r: Recorder, function: Any, args: Arguments, kwargs: Keywords | None = None, name: str = ""
) -> Value:
    """`name` is the one that `kinds` knows the operation by, if that is not the function's own."""
    return record(r, FUNCTION, function, function, name or function.__name__, args, kwargs or {})


def operation_raised(r: Recorder, name: str, error: Exception) -> NoReturn:
    """Whether it raises may depend on values, so no guard can stand for this."""
    standins.drop_hidden_entries(error)
    place = r.frames[-1].routine, r.frames[-1].pc
    if place in r.hints.lessons.raising_operations and not r.hints.fullgraph:
        raise Stop(stops.RAISES, name, Thrown(error)) from None
    if (handled := r.handled_exception()) is not None:
        standins.set_context(error, handled.real)
    raise Abandon(thrown=error, raised_at=place) from None


def _check_result(
    r: Recorder,
    name: str,
    result: Any,
    probe: dispatch.Probe,
    operands: Operands,
    by_values: bool,
    has_out: bool,
) -> None:
    for tensor in (*probe.reshaped, *(probe.written if by_values and has_out else ())):
        if transforms.is_inside(tensor, reals(operands.tensors)) or any(
            (type(each) is not Produced or each.may_be_operand) and each.real is tensor
            for each in operands.tensors
        ):
            raise Stop(stops.TENSOR_METADATA, name)
    if name in kinds.MOVING_STORAGE:
        if r.graph.shares_with_input(operands.tensors[: None if name == "set_" else 1]):
            raise Stop(stops.TENSOR_METADATA, name)
    if name.endswith("_") and not name.endswith("__") and not probe.written and not probe.random:
        is_idle = "dropout" in name or not any(each.real.numel() for each in operands.tensors[:1])
        if not is_idle:
            raise Stop(stops.TENSOR_METADATA, name)
    for tensor in probe.written:
        makes_history = tensor.requires_grad and torch.is_grad_enabled()
        if makes_history and (STAND_IN, tensors.storage_id(tensor)) in r.memo:
            raise Stop(stops.AUTOGRAD, f"{name}, after .data was replaced,")
    if by_values and r.hints.concrete:
        raise Stop(stops.VALUE_DEPENDENT, name)
    if result is None:
        if not probe.written and not (probe.ran and "assert" in name) and name != "__setitem__":
            raise Stop(stops.UNKNOWN_CALL, name)
    elif not _holds_only_tensors(result):
        if isinstance(result, torch.Tensor):
            raise Stop(stops.UNSUPPORTED, f"the sparse, nested or quantized result of {name}")
        raise Stop(stops.TENSOR_VALUE if probe.reads_values else stops.UNKNOWN_CALL, name)


def _holds_only_tensors(result: Any) -> bool:
    if isinstance(result, torch.Tensor):
        return tensors.is_ordinary(result)
    return (
        isinstance(result, (tuple, list))
        and type(result) is not torch.Size
        and all(item is None or _holds_only_tensors(item) for item in result)
    )


def _note_effects(r: Recorder, probe: dispatch.Probe, known: bool) -> None:
    graph = r.graph
    index = len(graph.nodes) - 1
    graph.is_random |= probe.random
    if probe.may_fail:
        graph.last_fallible = index
    if probe.written or probe.may_fail:
        (graph.writers if probe.written else graph.fallible).append(graph.nodes[index])
    for tensor in probe.written:
        graph.writes.setdefault(storage := tensors.storage_id(tensor), index)
        graph.write_log.append(storage)
        if not known:
            graph.unknown_storages.add(storage)
