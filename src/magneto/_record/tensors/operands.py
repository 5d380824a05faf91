"""Turns values into the arguments of a node, guarding whatever becomes a constant."""

from __future__ import annotations

import enum
from typing import TYPE_CHECKING, Any

import torch

from magneto._record import pure, sequences, stops
from magneto._record.stops import Stop
from magneto._record.tensors import inputs, kinds
from magneto._record.values import NUMBER_TYPES, Constant, Late, Produced, Value
from magneto._torch import dispatch, tensors
from magneto._trace.graph import FIXED, Node, map_nodes

if TYPE_CHECKING:
    from magneto._record.recorder import Recorder


AS_THEY_ARE: set[type] = {type(None), type(...), str, complex}
AS_THEY_ARE |= {torch.dtype, torch.device, torch.layout, torch.memory_format}
_PYTHON_DTYPES = {float: torch.float64, int: torch.int64, bool: torch.bool, complex: torch.cdouble}


class NotAnOperand(Stop):
    def __init__(self, value: Value, operation: str) -> None:
        super().__init__(stops.UNSUPPORTED, f"passing a {type(value.real).__name__} to {operation}")


class Operands:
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
