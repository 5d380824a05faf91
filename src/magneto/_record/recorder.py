"""The interpreter's domain while recording: operations on tracked values."""

from __future__ import annotations

import sys
import types
import weakref
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NoReturn

from magneto._bytecode.instructions import NULL
from magneto._interp.frames import Frame
from magneto._interp.machine import Raised
from magneto._record import (
    errors,
    fields,
    function_marks,
    functions,
    generators,
    pure,
    sequences,
    stops,
    tables,
)
from magneto._record.budget import Budget
from magneto._record.facts import Facts
from magneto._record.polyfills import protocols
from magneto._record.registry import CALLABLE_TYPES, HANDLERS
from magneto._record.stops import Stop, name_of
from magneto._record.tensors.builder import GraphBuilder
from magneto._record.tensors.modes import Modes
from magneto._record.values import Constant, Handler, Input, Result, Value, named_reals, reals
from magneto._trace import steps
from magneto._trace.checks import C_METHOD_TYPES
from magneto._trace.hints import Hints

# These must be called straight from the program's frame.
_FRAME_READERS = frozenset(map(id, (super, locals, vars, globals, dir, eval, exec, sys._getframe)))


class Recorder(Facts):
    is_export = False  # which has no breaks, so what is disabled or skipped is traced all the same
    has_skipped_frames = False

    def __init__(self, hints: Hints) -> None:
        super().__init__(hints)
        self.frames: list[Frame[Value]] = []
        self.budget = Budget(hints.lessons)
        self.modes = Modes()
        self.graph = GraphBuilder(self.modes.entry)
        self.undo: list[steps.Step] = []
        self.vouched_keys: dict[int, Value] = {}  # their `__hash__` and `__eq__` have been traced
        self.outside_iterators: list[Input] = []
        self.outside_generators: list[Value] = []
        self.new_generators: weakref.WeakSet[generators.NewGenerator] = weakref.WeakSet()
        self.dropped_generators: list[Value] = []  # suspended in a `try`, and waiting to be closed
        self.attribute_finders: dict[int, Any] = {}  # by the id of a class that has been guarded
        self.memo: dict[Any, Any] = {}  # for handlers, under keys of their own
        self.mark_kinds: dict[tuple[int, bool], tuple[str | None, Any]] = {}
        self._saved_generators: set[steps.Step] = set()
        self._native_operations = hints.lessons.native_operations

    # Operations

    def apply(self, function: Callable[..., Any], args: list[Value]) -> Result:
        handler = HANDLERS.get(id(function))
        if (
            handler is None
            or self.dropped_generators
            or self._native_operations
            or self.transaction
        ):
            return self.call(Constant(function), args, {})
        self.budget.operations += 1
        try:
            return handler(self, *args)
        except (TypeError, tables.CustomKey) as error:
            return self._recover(error, Constant(function), args, {})

    def call(self, callee: Value, args: list[Value], kwargs: dict[str, Value]) -> Result:
        self.budget.operations += 1
        if self._native_operations:
            frame = self.frames[-1]
            if cause := self._native_operations.get((frame.routine, frame.pc)):
                raise stops.taught(cause)
        if self.dropped_generators and id(callee.real) not in _FRAME_READERS:
            rest = tables.packed(args, kwargs)
            dropped = self.dropped_generators.pop(0)
            return self.run(protocols.close_then_call, dropped, callee, *rest)
        real = callee.real
        kind = type(real)
        if callee.may_be_marked or (
            kind in C_METHOD_TYPES and real.__objclass__.__module__ != "builtins"
        ):
            if found := function_marks.call(self, callee, args, kwargs):
                return found
        handler: Handler | None = HANDLERS.get(id(real))
        if self.transaction:
            handler = self.transaction.handler_for(self, real, args, kwargs)
        if kind in C_METHOD_TYPES:
            self.pin(callee)
            self._check_receiver(real, args)
        if handler is None:
            if kind is types.FunctionType:
                return functions.call_function(self, callee, args, kwargs)
            by_type = CALLABLE_TYPES.get(self.type_of(callee), functions.call_object)
            return by_type(self, callee, args, kwargs)
        self.pin(callee)
        try:
            return handler(self, *args, **kwargs)
        except (TypeError, tables.CustomKey) as error:
            return self._recover(error, callee, args, kwargs)

    def _check_receiver(self, method: Any, args: list[Value]) -> None:
        if args and type(method) is not types.ClassMethodDescriptorType:
            if issubclass(self.type_of(args[0]), method.__objclass__):
                return
        elif args and issubclass(type(args[0].real), type):
            if issubclass(self.pin(args[0]), method.__objclass__):
                return
        raise Stop(stops.RAISES, name_of(method))

    def _recover(
        self, error: Exception, callee: Value, args: list[Value], kwargs: dict[str, Value]
    ) -> Result:
        if isinstance(error, tables.CustomKey):
            return tables.call_with_custom_key(self, error, callee, args, kwargs)  # type: ignore[no-any-return]
        if error.__traceback__ and error.__traceback__.tb_next is None:
            raise Stop(stops.UNSUPPORTED, f"this form of {name_of(callee.real)}")
        raise error

    def enter(self, function: Value, args: list[Value], kwargs: dict[str, Value]) -> Frame[Value]:
        """A frame that traces the function's own code."""
        return functions.enter(self, function, args, kwargs)

    def run(self, polyfill: Any, *args: Value) -> Frame[Value]:
        return functions.enter(self, Constant(polyfill), list(args), {})

    def compute(self, function: Any, /, *args: Value, **kwargs: Value) -> Value:
        """Applies a pure function to plain data."""
        return pure.compute(self, function, args, kwargs)

    def adopt(self, obj: Any) -> Value:
        """A lasting object that may change, such as `sys.modules`, as a value from outside."""
        return self.own(self.read(obj, steps.TRUE, obj, required=False))

    def save_for_undo(self, generator: steps.Step, get_state: Any, set_state: Any) -> None:
        """Call it before a draw, so that a replay whose graph raises can rewind the generator."""
        if generator not in self._saved_generators:
            self._saved_generators.add(generator)
            self.draws.append(saved := steps.Step(steps.CALL, (get_state, generator)))
            self.undo.insert(0, steps.Step(steps.CALL, (set_state, generator, saved), True))

    def for_real(self) -> AbstractContextManager[None]:
        """For native code, whose tensor operations must run even while others only seem to."""
        stand_ins = self.transaction and self.transaction.stand_ins
        return stand_ins.suspended() if stand_ins else nullcontext()

    def raises(self, error: BaseException, *known: Value) -> Raised:
        """For an error that the guards imply. `known` are values that it may refer to."""
        return Raised(errors.wrap(error, known))

    def fail(self, function: Any, /, *args: Value, **kwargs: Value) -> NoReturn:
        """Raises the real error of a call that the guards imply fails before it does anything."""
        try:
            function(*reals(args), **named_reals(kwargs))
        except Exception as error:
            raised = self.raises(error, *args)
        else:
            raise AssertionError(f"{name_of(function)} was expected to raise")
        raise raised

    # The rest of the domain

    constant = Constant

    def is_object(self, value: Value, obj: Any) -> bool:
        return value.real is obj if value.fixed else self.is_same(value, Constant(obj))

    def items(self, value: Value) -> Sequence[Value]:
        return sequences.values(self, value)  # type: ignore[no-any-return]

    def new_cell(self, contents: Value) -> Value:
        return fields.new_cell(None if contents is NULL else contents)

    def new_error(self, error: BaseException) -> Value:
        return errors.wrap(error, ())

    def set_context(self, exception: Value, context: Value) -> None:
        errors.set_context(self, exception, context)

    def set_outer_context(self, exception: Value) -> None:
        errors.set_outer_context(self, exception)

    def add_traceback(self, exception: Value, frame: Frame[Value]) -> None:
        errors.add_traceback(self, exception, frame)

    def loop(self, frame: Frame[Value]) -> None:
        self.budget.check_loop(self.frames)

    def start_generator(self, frame: Frame[Value]) -> Value:
        return generators.start(self, frame)

    def suspend_generator(self, frame: Frame[Value]) -> None:
        generators.suspend(self, frame)

    def generator_returned(self, frame: Frame[Value], result: Value) -> Value:
        generators.finish(self, frame)
        return errors.stop_iteration(self, result)

    def generator_raised(self, frame: Frame[Value], exception: Value) -> Value:
        generators.finish(self, frame)
        return errors.leaving_generator(self, exception)

    def handled_exception(self) -> Value | None:
        return next((f.handled for f in reversed(self.frames) if f.handled is not NULL), None)
