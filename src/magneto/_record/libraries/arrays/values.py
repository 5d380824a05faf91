"""Tracked arrays, and the memory under those that live on the host."""

from __future__ import annotations

import enum
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from magneto._record.values import Drawn, Late, Made, Value
from magneto._trace import arrays as replay
from magneto._trace import steps
from magneto._trace.steps import Step

SCALAR_TYPES = frozenset(np.dtype(code).type for code in "?bhilqBHILQefdFD")
DTYPE_TYPES = frozenset(type(np.dtype(kind)) for kind in SCALAR_TYPES)


class Phase(enum.IntEnum):
    """When a replay has a value."""

    KNOWN = 0  # it follows from the guards
    GUARDS = 1  # it is computed among them
    DRAWS = 2  # it is computed after them, from a random draw


class Sharing:
    """Who else has an array's memory."""

    def __init__(self, outside: Value | None = None) -> None:
        self.outside = outside  # the whole array, if it was not made in this segment
        self.tensors: dict[HostArray, Value] = {}  # the graph's inputs that lie in it
        self.places: list[Any] = []  # where the program made them
        self.written_earlier: list[Any] = []  # by the graph, before NumPy's last read


class Memory:
    """What an array has in common with its views."""

    def __init__(self, phase: Phase, sharing: Sharing | None = None) -> None:
        self.phase = phase  # of its contents
        self.used_in = phase  # the last phase with a step on it, before which no write may go
        self.sharing = sharing or Sharing()


class HostArray(Made):
    """An array that NumPy computes. A known one gets its step only when a replay needs it."""

    maker = steps.TRUE

    def __init__(self, real: Any, memory: Memory, source: Step | Callable[[], Step]) -> None:
        self.real = real
        self.memory = memory
        self._source = source

    def operand(self) -> Step:
        if not isinstance(self._source, Step):
            self._source = self._source()
            self.memory.used_in = max(self.memory.used_in, Phase.GUARDS)
        return self._source

    @property
    def args(self) -> tuple[Value, ...]:  # type: ignore[override]
        return (Drawn(self.real, self.operand()),)


class GraphArray(Made):
    """An array over the memory of a graph tensor, which is `args[0]`."""

    def __init__(self, tensor: Value) -> None:
        super().__init__(tensor.real.numpy(), torch.Tensor.numpy, tensor)


def graph_scalar(tensor: Value) -> Late:
    """Nothing may write to the tensor later."""
    return Late(replay.scalar_of(tensor.real), replay.scalar_of, tensor)


def tensor_under(value: Value) -> Value | None:
    """The graph tensor behind an array or a NumPy scalar, if there is one."""
    if type(value) is GraphArray or (type(value) is Late and value.maker is replay.scalar_of):
        return value.args[0]
    return None


def is_numpy(real: Any) -> bool:
    return type(real) is np.ndarray or type(real) in SCALAR_TYPES
