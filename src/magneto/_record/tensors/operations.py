"""Runs a tensor operation for real, and adds it to the graph."""

from __future__ import annotations

import enum
import operator
from typing import TYPE_CHECKING, Any, NoReturn

import torch

from magneto._interp import standins
from magneto._record import pure, sequences, stops
from magneto._record.stops import Abandon, Stop, Thrown
from magneto._record.tensors import inputs, kinds, overrides, sizes
from magneto._record.values import (
    NONE,
    NOT_IMPLEMENTED,
    NUMBER_TYPES,
    Constant,
    Input,
    Produced,
    Result,
    Value,
)
from magneto._torch import dispatch, tensors
from magneto._trace.graph import BY_VALUES, FIXED, FUNCTION, METHOD, Node

if TYPE_CHECKING:
    from magneto._record.recorder import Recorder

Arguments = list[Value]
Keywords = dict[str, Value]

PLAIN_TENSORS = (torch.Tensor, torch.nn.Parameter)
_AS_THEY_ARE = {type(None), type(...), str, complex, torch.dtype, torch.device, torch.layout}
_AS_THEY_ARE |= {torch.memory_format}
_PYTHON_DTYPES = {float: torch.float64, int: torch.int64, bool: torch.bool, complex: torch.cdouble}

# By name: the methods and functions that need more than a node.
SPECIAL_METHODS: dict[str, Any] = {}
SPECIAL_FUNCTIONS: dict[str, Any] = {}


class NotAnOperand(Stop):
    def __init__(self, value: Value, operation: str) -> None:
        super().__init__(stops.UNSUPPORTED, f"passing a {type(value.real).__name__} to {operation}")


def call_function(r: Recorder, function: Any, args: Arguments, kwargs: Keywords) -> Result:
    name = function.__name__
    if redirected := overrides.intercept(r, function, args, kwargs):
        return redirected
    if (special := SPECIAL_FUNCTIONS.get(name)) and (found := special(r, function, args, kwargs)):
        return found  # type: ignore[no-any-return]
    return record(r, FUNCTION, function, function, name, args, kwargs)


def call_method(r: Recorder, method: Any, name: str, args: Arguments, kwargs: Keywords) -> Result:
    if redirected := overrides.intercept(r, method, args, kwargs):
        return redirected
    if (special := SPECIAL_METHODS.get(name)) and (found := special(r, method, args, kwargs)):
        return found  # type: ignore[no-any-return]
    if name in ("__getitem__", "__setitem__"):
        return record(r, FUNCTION, getattr(operator, name), method, name, args, kwargs)
    if name in kinds.BINARY_METHODS and len(args) == 2 and _is_foreign(r, args[1]):
        return NOT_IMPLEMENTED
    return record(r, METHOD, name, method, name, args, kwargs)


def _is_foreign(r: Recorder, operand: Value) -> bool:
    cls = r.type_of(operand)
    numeric = ("__index__", "__float__", "__complex__", "__array__")
    return not any(r.lookup(cls, name) for name in numeric)


def call_operator(r: Recorder, callee: Value, args: Arguments, kwargs: Keywords) -> Result:
    op = r.pin(callee)
    if redirected := overrides.intercept(r, op, args, kwargs):
        return redirected
    if dispatch.is_builtin_operator(op):
        return record(r, FUNCTION, op, op, op.__name__.partition(".")[0], args, kwargs)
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


class _Operands:
    """Turns values into the arguments of a node, guarding whatever becomes a constant."""

    def __init__(self, r: Recorder, name: str, custom: bool) -> None:
        self._r = r
        self._name = name
        self._elementwise = kinds.is_elementwise(name)
        self._ints_may_vary = self._elementwise or not (
            custom or name in kinds.RANK_BY_NUMBER or r.hints.dynamic is False
        )
        self.tensors: list[Value] = []
        self.variance = FIXED
        self.known = True  # the result follows from constants alone

    def convert(self, value: Value, may_vary: bool = True) -> Any:
        r, real = self._r, value.real
        kind = type(real)
        if kind is torch.Tensor or issubclass(kind, torch.Tensor):
            tensor = inputs.inspect(r, value)
            assert tensor.node is not None
            self.tensors.append(tensor)
            self.variance = max(self.variance, tensor.node.variance)
            self.known = self.known and is_known(r, tensor)
            return tensor.node
        if kind in NUMBER_TYPES:
            return real if value.fixed else self._number(value, may_vary)
        if kind in _AS_THEY_ARE:
            return r.pin(value)
        if kind is list or issubclass(kind, tuple):
            items = [self.convert(item, may_vary) for item in sequences.values(r, value)]
            return items if kind is list else tuple(items)
        if kind is slice:
            return slice(*map(self.convert, pure.slice_parts(r, value)))
        return self._unusual(value)

    def _number(self, value: Value, may_vary: bool) -> Any:
        is_float = type(value.real) is float
        takes_it = self._elementwise or self._name in kinds.TAKING_VALUES
        if not may_vary or not (takes_it if is_float else self._ints_may_vary):
            return self._r.pin(value)
        number = self._r.graph.number(self._r, value)
        if type(number) is Node:
            self.known = False
            if not is_float and not self._elementwise:
                self.variance = max(self.variance, number.variance)
        return number

    def _unusual(self, value: Value) -> Any:
        r, real = self._r, value.real
        kind = r.type_of(value)
        if kind is range:
            return list(r.pin(value))
        if kind is type and real in _PYTHON_DTYPES:
            return _PYTHON_DTYPES[real]
        if kind is tensors.LegacyTensorType:
            return f"{r.pin(value).__module__}.{real.__name__}"
        if issubclass(kind, enum.Enum) and (
            base := next((b for b in (int, float, str) if issubclass(kind, b)), None)
        ):
            return base.__new__(base, r.pin(value)._value_)
        if (
            kind.__module__ == "numpy"
            and pure.is_scalar(real)
            and self._name not in kinds.FROM_DATA
        ):
            if real.dtype.kind in "iuf":
                return r.pin(value).item()
        raise NotAnOperand(value, self._name)


def is_known(r: Recorder, tensor: Value) -> bool:
    """Whether the tensor's contents are the same on every replay."""
    if type(tensor) is not Produced or not tensor.known:
        return False
    unknown = r.graph.unknown_storages
    return not unknown or tensors.storage_id(tensor.real) not in unknown


def record(
    r: Recorder,
    kind: str,
    target: Any,
    function: Any,
    name: str,
    args: Arguments,
    kwargs: Keywords,
    custom: bool = False,
) -> Value:
    if "requires_grad" in kwargs and pure.literal(r, kwargs["requires_grad"]):
        raise Stop(stops.AUTOGRAD, f"{name}(requires_grad=True)")
    if name in kinds.SHAPED_BY_SIZE:
        sizes.guard_result_structure(r, name, args, kwargs)
    operands = _Operands(r, name, custom)
    node_args = [operands.convert(arg) for arg in args]
    node_kwargs = {k: operands.convert(v, k not in kinds.NEVER_VARYING) for k, v in kwargs.items()}
    probe = dispatch.Probe()
    real_args, real_kwargs = [arg.real for arg in args], {k: v.real for k, v in kwargs.items()}
    try:
        if name in kinds.UNPROBED and "out" not in kwargs:
            result, probe.may_fail = function(*real_args, **real_kwargs), name.startswith("linalg")
        else:
            result = probe.run(function, real_args, real_kwargs)
    except Exception as error:
        _operation_raised(r, name, error)
    try:
        by_values = custom or (name in kinds.READING_VALUES and len(operands.tensors) > 1)
        by_values |= probe.reads_values and not (operands.known and not probe.random)
        _check_result(r, name, result, probe, operands, by_values and not custom)
        variance = BY_VALUES if by_values else operands.variance
        node = r.graph.add(r, kind, target, node_args, node_kwargs, variance)
        known = operands.known and not (probe.random or probe.uninitialised or custom)
        _note_effects(r, probe, known)
        return _wrap(r, name, result, node, operands.tensors, known)
    except Stop as stop:
        stop.result = result
        raise
    except Exception as fault:
        raise Abandon(result=result, fault=fault) from None


def _operation_raised(r: Recorder, name: str, error: Exception) -> NoReturn:
    """Whether it raises may depend on values, so no guard can stand for this."""
    standins.drop_hidden_entries(error)
    place = r.frames[-1].routine, r.frames[-1].pc
    if place in r.hints.lessons.raising_operations and not r.hints.fullgraph:
        raise Stop(stops.RAISES, name, Thrown(error)) from None
    if (handled := r.handled_exception()) is not None:
        standins.set_context(error, handled.real)
    raise Abandon(thrown=error, raised_at=place) from None


def _check_result(
    r: Recorder, name: str, result: Any, probe: dispatch.Probe, operands: _Operands, by_values: bool
) -> None:
    for tensor in probe.reshaped:
        if any(type(each) is Input and each.real is tensor for each in operands.tensors):
            raise Stop(stops.TENSOR_METADATA, name)
    if name in kinds.MOVING_STORAGE and r.graph.shares_with_input(operands.tensors):
        raise Stop(stops.TENSOR_METADATA, name)
    if name.endswith("_") and not name.endswith("__") and not probe.written and not probe.random:
        if (
            not name.startswith(("dropout", "feature_", "alpha_"))
            and operands.tensors[0].real.numel()
        ):
            raise Stop(stops.TENSOR_METADATA, name)
    if by_values and r.hints.concrete:
        raise Stop(stops.VALUE_DEPENDENT, name)
    if result is None:
        if not probe.written and not (probe.ran and "assert" in name) and name != "__setitem__":
            raise Stop(stops.UNKNOWN_CALL, name)
    elif not _holds_only_tensors(result):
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
    for tensor in probe.written:
        graph.writes.setdefault(storage := tensors.storage_id(tensor), index)
        if not known:
            graph.unknown_storages.add(storage)


def _wrap(
    r: Recorder, name: str, result: Any, node: Node, given: list[Value], known: bool
) -> Value:
    if result is None:
        return NONE
    if isinstance(result, torch.Tensor):
        node.result = inputs.metadata_of(result)
        if result.is_cuda:
            r.ask(torch.cuda.current_device)
        same = next((tensor for tensor in given if tensor.real is result), None)
        depends = same and node.variance != FIXED and name in kinds.COPYING_IF_NEEDED
        if same and not depends:
            if same.node is not None and not name.endswith("_") and "out" not in node.kwargs:
                node.variance = same.node.variance
            same.node = node
            return same
        produced = Produced(result, node)
        if known:
            produced.known = True
        if depends:
            produced.may_be_operand = True
        return produced
    parts = [
        NONE
        if item is None
        else r.graph.add(r, FUNCTION, operator.getitem, (node, index), {}, node.variance)
        for index, item in enumerate(result)
    ]
    items = [
        part if isinstance(part, Value) else _wrap(r, name, item, part, given, known)
        for part, item in zip(parts, result, strict=True)
    ]
    node.result = [part.result if isinstance(part, Node) else None for part in parts]
    if type(result) is list:
        return sequences.new_list(items)
    if type(result) is tuple:
        return sequences.new_tuple(items)
    members = sequences.new_tuple(items)
    if hasattr(type(result), "_fields") and not hasattr(type(result), "n_fields"):
        return sequences.new_record(result, tuple.__new__, Constant(type(result)), members)
    return sequences.new_record(result, type(result), members)
