"""Tracked values: a real object, and where a replay gets its counterpart from."""

from __future__ import annotations

import itertools
import re
import types
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch

from magneto._bytecode.instructions import Marker

if TYPE_CHECKING:
    from magneto._interp.frames import Frame
    from magneto._record.tables import Table
    from magneto._trace.graph import Node
    from magneto._trace.steps import Step

NUMBER_TYPES = frozenset({bool, int, float})
# Immutable, and guarded by value.
LITERAL_TYPES: set[type] = {*NUMBER_TYPES, complex, str, bytes, range}
LITERAL_TYPES |= {torch.device, torch.finfo, torch.iinfo}
# Immutable, and guarded by identity.
SINGLETON_TYPES: set[type] = {
    type(None),
    type(...),
    type(NotImplemented),
    Marker,
    types.CodeType,
    re.Pattern,
    torch.dtype,
    torch.layout,
    torch.memory_format,
    torch.qscheme,
}

now = itertools.count().__next__  # tells what was made before a moment from what was made since


class Value:
    """The defaults stand on the class, since most values never need their own."""

    fixed = False  # the guards so far imply that a replay has this very value
    typed = True  # they imply its type
    varies = False  # a number or string that is expected to differ on replay
    may_be_marked = False  # it is from outside, and no guard says yet that it has no mark
    step: Step | None = None
    node: Node | None = None  # its counterpart in the graph
    may_be_operand: Value | None = None  # which its operation gives back for some sizes or strides
    birth = -1  # by `now`, if it was made in this segment

    # What is known of the object's insides. They belong to one value for each object.
    fields: dict[str, Any] | None = None  # slots and C fields
    attributes: Value | None = None  # the instance's `__dict__`
    scopes: tuple[
        Table, ...
    ] = ()  # a function's globals and then builtins, as far as they are read
    content: Any = None  # the items of a container, the position of an iterator

    def __init__(self, real: Any) -> None:
        self.real = real


class Constant(Value):
    fixed = True


class Input(Value):
    """From outside, or computed from such values before anything happens: it can be guarded."""

    typed = False
    may_be_marked = True
    owned = False  # this is the one value that holds what is known of the object
    owner: Input | None = None  # or else this is, once it is known
    formula: tuple[Any, ...] = ()  # the function and operands that gave a varying number
    step: Step

    def __init__(self, real: Any, step: Step) -> None:
        self.real = real
        self.step = step


class Drawn(Value):
    """From an effect that runs between the guards and the graph, such as a random draw."""

    varies = True
    step: Step

    def __init__(self, real: Any, step: Step) -> None:
        self.real = real
        self.step = step


class Made(Value):
    """Created in this segment. It needs no guards, and a replay builds it only if it escapes."""

    written: dict[str, type] | None = None  # fields set since, with the classes that own them
    later: tuple[tuple[Any, ...], ...] = ()  # further calls on the new object

    def __init__(self, real: Any, maker: Any, *args: Value) -> None:
        self.real = real
        self.maker = maker  # a callable, or an expression of `steps`
        self.args = args
        self.birth = now()


class Late(Made):
    """A number or string that a replay can compute only after the graph."""

    varies = True


class Bound(Made):
    """A method: `args` holds the function and its first argument."""


class Address(Made):
    """The `id()` of `args[0]`."""


class Produced(Value):
    """A tensor from the graph."""

    known = False  # its contents follow from constants alone
    measured: tuple[Produced, ...] = ()  # its twins, whose sizes a replay takes after the graph
    node: Node

    def __init__(self, real: torch.Tensor, node: Node) -> None:
        self.real = real
        self.node = node


class Unranked(Made):
    """The `squeeze()` of the 1-d tensor `args[0]`, whose `count` of elements depends on values.

    A replay squeezes after the graph. If it is inspected, it becomes a Produced.
    """

    def __init__(self, column: Value, count: Value) -> None:
        super().__init__(column.real.squeeze(), torch.squeeze, column)
        self.count = count

    def become_column(self) -> None:
        """In place, since it may have been stored anywhere by now."""
        self.node = self.args[0].node
        self.__class__ = Produced  # type: ignore[assignment]


if TYPE_CHECKING:
    Result = Value | Frame[Value]
else:
    Result = Any
Handler = Callable[..., Result]
Arguments = list[Value]
Keywords = dict[str, Value]

NONE = Constant(None)
TRUE = Constant(True)
FALSE = Constant(False)
NOT_IMPLEMENTED = Constant(NotImplemented)


def boolean(flag: Any) -> Constant:
    return TRUE if flag else FALSE


def reals(values: Any) -> list[Any]:
    return [value.real for value in values]


def named_reals(values: Keywords) -> dict[str, Any]:
    return {name: value.real for name, value in values.items()}
