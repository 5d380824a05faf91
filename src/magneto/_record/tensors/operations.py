"""Runs a tensor operation for real, and adds it to the graph."""

from __future__ import annotations

import enum
import operator
from collections.abc import Callable
from types import FunctionType
from typing import TYPE_CHECKING, Any, NamedTuple, NoReturn, TypeVar

import torch

from magneto._interp import standins
from magneto._record import pure, sequences, skipping, stops, tables
from magneto._record.polyfills import tensors as polyfills
from magneto._record.stops import Abandon, Stop, Thrown
from magneto._record.tensors import inputs, kinds, overrides, precedents, sampling, sizes
from magneto._record.values import (
    NONE,
    NOT_IMPLEMENTED,
    NUMBER_TYPES,
    Constant,
    Late,
    Produced,
    Result,
    Value,
    reals,
)
from magneto._torch import ambient, dispatch, function_marks, tensors, transforms
from magneto._trace.graph import BY_INPUT_SIZES, BY_VALUES, FIXED, FUNCTION, METHOD, Node, map_nodes

if TYPE_CHECKING:
    from magneto._record.recorder import Recorder

Arguments = list[Value]
Keywords = dict[str, Value]
HandlerT = TypeVar("HandlerT")

PLAIN_TENSORS = (torch.Tensor, torch.nn.Parameter)
AS_THEY_ARE: set[type] = {type(None), type(...), str, complex}
AS_THEY_ARE |= {torch.dtype, torch.device, torch.layout, torch.memory_format}
_PYTHON_DTYPES = {float: torch.float64, int: torch.int64, bool: torch.bool, complex: torch.cdouble}

STAND_IN = object()  # with a storage, the key in the memo for a tensor whose `.data` was replaced

# By name: the methods and functions that need more than a node.
SPECIAL_METHODS: dict[str, Any] = {}
SPECIAL_FUNCTIONS: dict[str, Any] = {}


def special(names: str, also_functions: bool = False) -> Callable[[HandlerT], HandlerT]:
    """The handler takes (recorder, callable, args, kwargs), and may decline by giving None."""

    def register(handler: HandlerT) -> HandlerT:
        SPECIAL_METHODS.update(dict.fromkeys(names.split(), handler))
        if also_functions:
            SPECIAL_FUNCTIONS.update(dict.fromkeys(names.split(), handler))
        return handler

    return register


class NotAnOperand(Stop):
    def __init__(self, value: Value, operation: str) -> None:
        super().__init__(stops.UNSUPPORTED, f"passing a {type(value.real).__name__} to {operation}")


def call_function(r: Recorder, function: Any, args: Arguments, kwargs: Keywords) -> Result:
    name = function.__name__
    if redirected := overrides.intercept(r, function, args, kwargs):
        return redirected
    if type(function) is FunctionType:
        given = {key: value.real for key, value in kwargs.items()}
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
    arguments = sequences.new_tuple(args), tables.new_namespace(rest)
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
        return record(r, FUNCTION, op, op, op.__name__.partition(".")[0], args, kwargs)
    if not dispatch.is_compliant(op, reals(args), {k: v.real for k, v in kwargs.items()}):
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


class _Operands:
    """Turns values into the arguments of a node, guarding whatever becomes a constant."""

    def __init__(
        self, r: Recorder, name: str, custom: bool, is_method: bool, in_order: bool
    ) -> None:
        self._r = r
        self._has_receiver = is_method or name in kinds.INDEXING
        self._name = name
        self._in_order = in_order  # no tensor comes by keyword
        self._elementwise = kinds.is_elementwise(name)
        static = r.hints.dynamic is False and not r.graph.has_varying_sizes
        self._ints_may_vary = self._elementwise or not (
            custom or static or name in kinds.RANK_BY_NUMBER
        )
        self.tensors: list[Value] = []
        self.variance = FIXED
        self.known = True  # the result follows from constants alone

    def convert(self, value: Value, may_vary: bool = True) -> Any:
        r, real = self._r, value.real
        kind: Any = type(real)
        if kind is torch.Tensor or issubclass(kind, torch.Tensor):
            tensor = inputs.inspect(r, value)
            assert tensor.node is not None
            self.tensors.append(tensor)
            if tensor.node.variance > self.variance:
                self.variance = tensor.node.variance
            self.known = self.known and (self._is_template() or is_known(r, tensor))
            return tensor.node
        if kind in NUMBER_TYPES:
            return real if value.fixed else self._number(value, may_vary)
        if kind in AS_THEY_ARE:
            return r.pin(value)
        if kind is list or issubclass(kind, tuple):
            items = [self.convert(item, may_vary) for item in sequences.values(r, value)]
            return items if kind is list else tuple(items)
        if kind is slice:
            return slice(*map(self.convert, pure.slice_parts(r, value)))
        return self._unusual(value, may_vary)

    def with_numbers(self, probe: dispatch.Probe, arguments: Any) -> Any:
        """Puts in numbers for constant tensors that were read as such: no compiler reads them."""
        r, numbers = self._r, {}
        for tensor in dict.fromkeys(self.tensors):
            real, reads = tensor.real, sum(each is tensor.real for each in probe.numbers)
            if not reads:
                continue
            only_a_number = reads >= self.tensors.count(tensor) and real.dtype is not torch.bool
            only_a_number &= real.dtype is not torch.uint8 and not self._is_receiver(tensor)
            if only_a_number and is_known(r, tensor):
                numbers[tensor.node] = real.item()
            elif self._name in kinds.RANK_BY_NUMBER:
                raise Stop(stops.VALUE_DEPENDENT, self._name)
            else:
                probe.reads_values = probe.may_fail = True
        return map_nodes(arguments, lambda node: numbers.get(node, node))

    def _is_template(self) -> bool:
        """Whether the operation reads only the metadata of the latest tensor."""
        place = kinds.TEMPLATE_PLACES.get(self._name)
        return self._in_order and place == len(self.tensors) - 1 and self.variance == FIXED

    def _is_receiver(self, tensor: Value) -> bool:
        return self._has_receiver and tensor is self.tensors[0]

    def _number(self, value: Value, may_vary: bool) -> Any:
        is_float = type(value.real) is float
        takes_it = self._elementwise or self._name in kinds.TAKING_VALUES
        takes_it |= type(value) is Late and self._name in kinds.TAKING_LATE_VALUES
        if not may_vary or not (takes_it if is_float else self._ints_may_vary):
            return self._r.pin(value)
        number = self._r.graph.number(self._r, value)
        if type(number) is Node:
            self.known = False
            if not is_float and not self._elementwise:
                self.variance = max(self.variance, number.variance)
        return number

    def _unusual(self, value: Value, may_vary: bool) -> Any:
        r, real = self._r, value.real
        kind = r.type_of(value)
        if kind is range:
            return list(r.pin(value))
        if kind is type and real in _PYTHON_DTYPES:
            return _PYTHON_DTYPES[real]
        if kind is tensors.LegacyTensorType:
            return f"{r.pin(value).__module__}.{real.__name__}"
        if issubclass(kind, enum.Enum):
            for base in (int, float, str):
                if issubclass(kind, base):
                    return base(r.pin(value)._value_)
        if (
            kind.__module__ == "numpy"
            and pure.is_scalar(real)
            and self._name not in kinds.FROM_DATA
        ):
            if real.dtype.kind in "iuf":
                number = r.call(Constant(kind.item), [value], {})
                assert isinstance(number, Value)
                return self.convert(number, may_vary)
        raise NotAnOperand(value, self._name)


def is_known(r: Recorder, tensor: Value) -> bool:
    """Whether the tensor's contents are the same on every replay."""
    if type(tensor) is not Produced or not tensor.known:
        return False
    if r.transaction and r.transaction.stand_ins:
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
    operands = _Operands(r, name, custom and probe is None, kind == METHOD, in_order)
    node_args = [operands.convert(arg) for arg in args]
    node_kwargs = {k: operands.convert(v, k not in kinds.NEVER_VARYING) for k, v in kwargs.items()}
    if name in kinds.ATTENDING and (choice := r.modes.changed_attention(r)):
        target, node_args = ambient.attend, [choice, name, *node_args]
    if r.transaction:
        r.transaction.note_operands(operands.tensors)
    touched = reals(operands.tensors)
    probe = probe or dispatch.Probe(touched, indexing=name in kinds.INDEXING)
    probe.before_writing = r.graph.before_writing
    real_args, real_kwargs = reals(args), {k: v.real for k, v in kwargs.items()}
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
        by_values |= probe.reads_values and not (operands.known and not probe.random)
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
        outcome = _Outcome(name, operands.tensors, known, probe.written, "out" in kwargs)
        wrapped = _wrap(r, outcome, result, node)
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
    operands: _Operands,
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


class _Outcome(NamedTuple):
    name: str
    operands: list[Value]
    known: bool
    written: tuple[torch.Tensor, ...]
    has_out: bool


def _wrap_tensor(r: Recorder, outcome: _Outcome, result: torch.Tensor, node: Node) -> Value:
    node.result = inputs.metadata_of(result)
    if result.is_cuda:
        r.ask(torch.cuda.current_device)
    same = None
    for operand in outcome.operands:
        if operand.real is result:
            same = operand
            break
    if same and (node.variance == FIXED or _is_always_its_operand(outcome, result)):
        assert same.node is not None
        if not outcome.has_out and not outcome.name.endswith("_"):
            node.variance = same.node.variance
        r.graph.rebind(same, node)
        if outcome.name in kinds.FILLING and outcome.known and type(same) is Produced:
            _note_known(r, same)
        return same
    produced = Produced(result, node)
    if outcome.known:
        _note_known(r, produced)
    if same or (node.variance != FIXED and outcome.name in kinds.KEEPING_BY_LAYOUT):
        produced.may_be_operand = same or outcome.operands[0]
    return produced


def _is_always_its_operand(outcome: _Outcome, result: torch.Tensor) -> bool:
    in_place = any(tensor is result for tensor in outcome.written)
    # Dropout also gives back any tensor that is empty.
    return in_place or (outcome.name in kinds.KEEPING_BY_TYPE and result.numel() > 0)


def _note_known(r: Recorder, tensor: Produced) -> None:
    tensor.known = True
    if r.graph.unknown_storages and tensors.is_sole_owner(tensor.real):
        r.graph.unknown_storages.discard(tensors.storage_id(tensor.real))  # an address used anew


def _wrap(r: Recorder, outcome: _Outcome, result: Any, node: Node) -> Value:
    if result is None:
        return NONE
    if isinstance(result, torch.Tensor):
        return _wrap_tensor(r, outcome, result, node)
    parts = [
        NONE
        if item is None
        else r.graph.add(r, FUNCTION, operator.getitem, (node, index), {}, node.variance)
        for index, item in enumerate(result)
    ]
    items = [
        part if isinstance(part, Value) else _wrap(r, outcome, item, part)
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
