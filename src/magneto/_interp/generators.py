"""The real object behind an interpreted generator: a generator that holds the suspended frame.

The interpreter reads and writes the state and never runs the proxy. Once native code does, the
frame becomes a native generator for good, and the proxy passes everything on to it.
"""

from __future__ import annotations

import gc
from collections.abc import Generator
from types import GeneratorType
from typing import Any, Final

from magneto._bytecode import instructions as ops
from magneto._bytecode.instructions import NULL, Marker
from magneto._bytecode.liveness import is_protected
from magneto._bytecode.resume import Resumption, rethrow
from magneto._interp.frames import Frame, Position
from magneto._interp.standins import drop_entries

RUNNING: Final = Marker("RUNNING")  # its frame is on an interpreter's stack
FINISHED: Final = Marker("FINISHED")
NATIVE: Final = Marker("NATIVE")  # `slots` holds just the native generator
_WHILE_RUNNING: Final = {
    "gi_running": True,
    "gi_state": "GEN_RUNNING",
    "gi_suspended": False,
    "gi_yieldfrom": None,
}


class GeneratorState:
    """While suspended, `slots` is the flat frame, with NULL for the generator itself."""

    __slots__ = ("position", "slots")

    def __init__(self, position: Position | Marker = RUNNING, slots: tuple[Any, ...] = ()) -> None:
        self.position = position
        self.slots = slots


def new_generator(state: GeneratorState, name: str, qualname: str) -> Generator[Any, Any, Any]:
    proxy: Any = _proxy(state)
    next(proxy)  # only a started generator can be sent a value, or notice that it is closed
    proxy.__name__, proxy.__qualname__ = name, qualname
    return proxy  # type: ignore[no-any-return]


def state_of(generator: object) -> GeneratorState | None:
    """None for an ordinary generator, and for a proxy that has ended."""
    if type(generator) is GeneratorType and generator.gi_code is _proxy.__code__:
        # Unlike `f_locals`, this leaves no snapshot of the proxy's variables behind.
        for referent in gc.get_referents(generator):
            if type(referent) is GeneratorState:
                return referent
    return None


def native_generator(frame: Frame[Any]) -> Generator[Any, Any, Any]:
    """A real generator suspended where the frame is: on a START, or a YIELD that has yielded."""
    started = frame.routine.instructions[frame.pc].op == ops.YIELD
    stack = [*frame.stack, None] if started else frame.stack
    with Resumption(
        frame.routine, frame.pc, frame.function, frame.locals, stack, frame.handled, NULL, started
    ) as function:
        generator = function()
        if started:
            next(generator)  # yields the None, and so leaves CPython in the right state
    return generator  # type: ignore[no-any-return]


def _proxy(state: GeneratorState) -> Generator[Any, Any, Any]:
    # Values pass through a list, so that no variable keeps one alive while suspended.
    passing: list[Any] = [None]
    while True:
        try:
            passing.append((yield passing.pop()))
            throwing = False
        except BaseException as thrown:
            drop_entries(thrown, 1)
            passing.append(thrown)
            throwing = True
        try:
            passing.append(_resumer(state, throwing, passing[0])(passing.pop()))
        except StopIteration as stop:
            state.position, state.slots = FINISHED, ()
            return stop.value
        except BaseException as error:
            if state.position is NATIVE and not state.slots[0].gi_running:
                state.position, state.slots = FINISHED, ()
            drop_entries(error, 1)
            raise


def _resumer(state: GeneratorState, throwing: bool, value: Any) -> Any:
    """The native `send` or `throw` that continues the generator."""
    position = state.position
    if position is RUNNING:
        return _refuse
    if isinstance(position, Position):
        routine, pc = position.routine, position.pc
        delegating = routine.instructions[pc].arg is not None
        closing = throwing and type(value) is GeneratorExit
        if closing and not delegating and not is_protected(routine, pc):
            state.position, state.slots = FINISHED, ()
        else:
            _make_native(state, position)
    native = state.slots[0] if state.position is NATIVE else rethrow.__self__
    return native.throw if throwing else native.send


def _make_native(state: GeneratorState, position: Position) -> None:
    native = native_generator(Frame.unflatten(position.routine, position.pc, state.slots))
    state.position, state.slots = NATIVE, (native,)


def _refuse(value: Any) -> None:
    raise ValueError("generator already executing")


def attribute(generator: Any, name: str) -> Any:
    """A `gi_` attribute as the generator that the proxy stands for has it."""
    state = state_of(generator)
    if state is None:
        return getattr(generator, name)
    position = state.position
    if position is RUNNING and name in _WHILE_RUNNING:
        return _WHILE_RUNNING[name]
    if isinstance(position, Position):
        if name == "gi_code":
            return position.routine.code
        _make_native(state, position)
    elif position is FINISHED:
        generator.close()
    return getattr(state.slots[0] if state.position is NATIVE else generator, name)
