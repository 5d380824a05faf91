"""Records code in such a way that none of it need have happened.

In a transaction, Python may write only to objects that were made in it, and anything else with a
lasting effect is refused before it acts. So if a Stop gets out, all that is left is guards, and the
handler's whole operation can run natively. Under `pretending`, tensor operations do not run either.
"""

from __future__ import annotations

import contextlib
import sys
import weakref
from collections.abc import Iterable, Iterator
from types import WrapperDescriptorType
from typing import TYPE_CHECKING, Any

from magneto._bytecode.instructions import NULL
from magneto._interp.generators import FINISHED
from magneto._record import nested, spans, stops
from magneto._record.registry import HANDLERS
from magneto._record.stops import Abandon, Stop, name_of
from magneto._record.tensors.inputs import DrawnTensor
from magneto._record.tensors.outlining import Stretch
from magneto._record.values import Handler, Value, now
from magneto._torch import ambient, tensors
from magneto._trace.checks import inherited, namespace_of
from magneto._trace.graph import Node

if TYPE_CHECKING:
    from magneto._record.recorder import Recorder
    from magneto._torch.stand_ins import StandIns

# The handlers in these modules act before they log, or act on more than the log shows.
_ACTING_NAMES = """handlers.clocks handlers.deferred handlers.draws libraries.arrays.draws
    libraries.triton tensors.gradients tensors.hooks tensors.optimizers tensors.sampling"""
_ACTING_FAMILIES = frozenset(f"magneto._record.{name}" for name in _ACTING_NAMES.split())
_ACTING_METHODS = frozenset(
    map(id, (tensors.TensorBase.requires_grad_, tensors.TensorBase.detach_))
)


class Transaction:
    def __init__(self, outer: Transaction | None) -> None:
        self.start = now()
        self.stand_ins: StandIns | None = outer.stand_ins if outer else None
        self.handlers: dict[int, Handler] = {}  # in place of the registry's, and not inherited
        # The tensors that operations have taken, each under its node of that time.
        self.operands: weakref.WeakValueDictionary[Node, Value] = (
            outer.operands if outer else weakref.WeakValueDictionary()
        )

    def check_write(self, birth: int) -> None:
        if birth < self.start:
            raise Stop(stops.OUTSIDE_EFFECT, "an object from outside is changed")

    def handler_for(
        self, r: Recorder, callee: Any, args: list[Value], kwargs: dict[str, Value]
    ) -> Any:
        """Raises Stop for a call that would leave a mark."""
        if handler := self.handlers.get(id(callee)):
            return handler
        if name := spans.kind_of(r.frames[-1]):
            raise Stop(stops.UNSUPPORTED, name)
        handler = HANDLERS.get(id(callee))
        draws = "generator" in kwargs and kwargs["generator"].real is not None
        family = getattr(handler, "__module__", None)
        if draws or family in _ACTING_FAMILIES or id(callee) in _ACTING_METHODS:
            raise Stop(stops.OUTSIDE_EFFECT, f"{name_of(callee)} is called")
        if any(arg.birth < self.start and _has_hidden_state(type(arg.real)) for arg in args):
            raise Stop(stops.OUTSIDE_EFFECT, "an iterator or NumPy array from outside is used")
        return handler

    def note_operands(self, operands: Iterable[Value]) -> None:
        for tensor in operands:
            assert tensor.node is not None
            self.operands[tensor.node] = tensor


def _has_hidden_state(cls: type) -> bool:
    """Whether its instances change in ways that `check_write` does not hear of."""
    numpy = sys.modules.get("numpy")
    is_array = numpy is not None and issubclass(cls, numpy.ndarray)
    is_proxy = str(namespace_of(cls).get("__module__")).startswith("magneto._interp.")
    return is_array or is_proxy or type(inherited(cls, "__next__")) is WrapperDescriptorType


@contextlib.contextmanager
def transaction(r: Recorder, name: str) -> Iterator[Transaction]:
    """Tensor operations in it run, so they must not write to older tensors.

    `name` is that of the operation that a Stop is turned into a break at.
    """
    outer, modes, rewind_generators = r.transaction, _Modes(r), ambient.save_generators()
    draws, undo, sources = len(r.draws), list(r.undo), len(r.graph.sources)
    stretch, communicated = Stretch(r), r.graph.communicates
    r.transaction = current = Transaction(outer)
    try:
        yield current
        if any(type(each) is DrawnTensor for each in list(r.graph.sources.values())[sources:]):
            raise Stop(stops.OUTSIDE_EFFECT, "a tensor that requires grad is made")
        if any(each.content.has_cleanup() for each in _generators_since(r, current.start)):
            raise Stop(stops.OUTSIDE_EFFECT, "a generator is left inside a `try` or `with`")
        if r.graph.communicates and not communicated:
            raise Stop(stops.OUTSIDE_EFFECT, "other ranks are communicated with")
        modes.check(r)
    except BaseException as error:
        r.graph.communicates = communicated
        for generator in _generators_since(r, current.start):
            generator.content.frame = FINISHED
        r.dropped_generators[:] = [g for g in r.dropped_generators if g.birth < current.start]
        modes.restore(r)
        rewind_generators()
        del r.draws[draws:]
        r.undo[:] = undo
        stretch.drop()
        if isinstance(error, Stop) and outer is None:
            raise _inside(name, error) from None
        if isinstance(error, Abandon):  # what a part gave is not the whole operation's outcome
            error.result = error.thrown = NULL
        raise
    else:
        stretch.keep()
    finally:
        r.transaction = outer


def _generators_since(r: Recorder, start: int) -> list[Value]:
    return [each for each in (*r.new_generators, *r.dropped_generators) if each.birth > start]


def _inside(name: str, inner: Stop) -> Stop:
    cause = f"inside {name}, {inner.reason.cause.format(inner.detail)}"
    return Stop(inner.reason._replace(cause="{}", inspects_stack=True), cause, place=inner.place)


@contextlib.contextmanager
def pretending(r: Recorder, filler: int = 1) -> Iterator[StandIns]:
    """Within a transaction: a block whose tensor operations only give stand-ins.

    It may write to nothing older than itself. No stand-in may outlive the transaction.
    """
    from magneto._torch.stand_ins import StandIns

    outer, modes = r.transaction, _Modes(r)
    assert outer is not None
    r.transaction = inner = Transaction(outer)
    inner.stand_ins = inner.stand_ins or StandIns()
    try:
        with inner.stand_ins.running(filler):
            try:
                yield inner.stand_ins
                modes.check(r)
            except BaseException:
                modes.restore(r)  # an open inference mode would later bring the stand-ins' key back
                raise
    finally:
        r.transaction = outer


def call(r: Recorder, function: Value, args: list[Value]) -> nested.Returned:
    """For a function of the user's, under `pretending`."""
    from magneto._torch.stand_ins import OutsideWrite

    try:
        return nested.finish(r, lambda: r.call(function, args, {}))
    except nested.Failed as failed:
        if not isinstance(failed.error, OutsideWrite):
            raise
        raise Stop(stops.SUBGRAPH_WRITE, "", place=failed.place) from None


class _Modes:
    """All of torch's per-thread state that a recording can switch, as it is now."""

    def __init__(self, r: Recorder) -> None:
        self._state = ambient.Ambient(*ambient.current())
        self._settings = self._read(r)
        self._stack = list(r.modes.stack(r))
        self._guards = len(r.modes.inference_guards)

    @staticmethod
    def _read(r: Recorder) -> tuple[Any, ...]:
        return ambient.autocast_details(), ambient.attention_choice(), r.modes.overrides

    def check(self, r: Recorder) -> None:
        if (
            ambient.current()[:3] != self._state[:3]
            or self._read(r) != self._settings
            or r.modes.stack(r) != self._stack
            or len(r.modes.inference_guards) != self._guards
        ):
            raise Stop(stops.OUTSIDE_EFFECT, "one of torch's modes is left switched")

    def restore(self, r: Recorder) -> None:
        while len(r.modes.inference_guards) > self._guards:
            r.modes.inference_guards.pop()[0].real.__exit__(None, None, None)
        ambient.restore(self._state)
        details, attention, r.modes.overrides = self._settings
        ambient.set_autocast_details(details)
        ambient.set_attention_choice(attention)
        if (stack := r.modes.stack(r)) != self._stack:
            for _ in stack:
                ambient.pop_mode()
            stack[:] = self._stack
            for mode in stack:
                ambient.push_mode(mode.real)
