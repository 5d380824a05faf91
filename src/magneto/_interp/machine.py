"""The interpreter loop: an explicit stack of frames over values that a domain gives meaning to."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from typing import Any, Generic, Protocol

from magneto._bytecode import instructions as ops
from magneto._bytecode import primitives
from magneto._bytecode.instructions import LAST_OFFSET, NO_EXCEPTION, NULL
from magneto._interp.frames import Frame, V


class Raised(Exception):
    """The interpreted program raised `exception`. Any other exception is the host's own."""

    def __init__(self, exception: Any) -> None:
        self.exception = exception


class Escaped(Exception):
    """`exception` has left the last frame."""

    def __init__(self, exception: Any) -> None:
        self.exception = exception


class HandBack(Exception):
    """Only CPython can run the top frame from its current instruction."""


class Moved(Exception):
    """In place of a result, the domain has put the top frame at a later instruction."""


class Domain(Protocol[V]):
    """What values mean.

    An operation returns its result, or a frame to run for it. One that raises anything but Raised
    has had no effect: its operands are still on the stack, so it can be done again natively.
    """

    def constant(self, obj: Any) -> V: ...
    def apply(self, function: Callable[..., Any], args: list[V]) -> V | Frame[V]: ...
    def call(self, callee: V, args: list[V], kwargs: dict[str, V]) -> V | Frame[V]: ...
    def is_object(self, value: V, obj: Any) -> bool: ...
    def items(self, value: V) -> Sequence[V]: ...
    def new_cell(self, contents: V) -> V: ...
    def new_error(self, error: BaseException) -> V: ...
    def set_context(self, exception: V, context: V) -> None: ...
    def set_outer_context(self, exception: V) -> None:
        """It is raised while no frame of this machine handles an exception."""

    def add_traceback(self, exception: V, frame: Frame[V]) -> None: ...
    def loop(self, frame: Frame[V]) -> None:
        """The frame is about to jump backward."""

    def start_generator(self, frame: Frame[V]) -> V: ...
    def suspend_generator(self, frame: Frame[V]) -> None: ...
    def generator_returned(self, frame: Frame[V], result: V) -> V:
        """Gives the StopIteration for whoever resumed it."""

    def generator_raised(self, frame: Frame[V], exception: V) -> V:
        """Gives the exception for whoever resumed it: never a StopIteration."""


class Machine(Generic[V]):
    def __init__(self, domain: Domain[V], frames: list[Frame[V]], floor: int = 0) -> None:
        """The first `floor` frames are another machine's, which waits for this one."""
        self.domain = domain
        self.floor = floor
        self.frames = frames
        self.result: V = NULL

    def run(self) -> V:
        """Runs until the last frame returns, or raises Escaped."""
        while len(self.frames) > self.floor:
            self.advance()
        return self.result

    def advance(self, to_boundary: bool = False, until: Collection[int] = ()) -> None:
        """Runs the top frame until it calls, returns or raises.

        It pauses at the instructions in `until` and, if asked, where CPython could take it over.
        """
        try:
            self._execute(self.frames[-1], to_boundary, until)
            return
        except Moved:
            return
        except Raised as raised:
            exception = raised.exception
        self.throw(exception, fresh=True)

    def deliver(self, value: V) -> None:
        """Gives the top frame the result that it waits for."""
        if len(self.frames) > self.floor:
            frame = self.frames[-1]
            frame.stack.append(value)
            frame.pc += 1
        else:
            self.result = value

    def handled_exception(self) -> V:
        for frame in reversed(self.frames):
            if frame.handled is not NULL:
                return frame.handled
        return NULL  # type: ignore[no-any-return]

    def throw(self, exception: V, *, fresh: bool = False, traced: bool = False) -> None:
        """Unwinds to a handler. `traced`: the traceback already has the top frame's entry."""
        domain, frames = self.domain, self.frames
        if fresh and (context := self.handled_exception()) is not NULL:
            domain.set_context(exception, context)
        elif fresh:
            domain.set_outer_context(exception)
        while len(frames) > self.floor:
            frame = frames[-1]
            if not traced:
                domain.add_traceback(exception, frame)
            traced = False
            if handler := frame.routine.instructions[frame.pc].handler:
                del frame.stack[handler.depth :]
                if handler.push_offset:
                    frame.stack.append(domain.constant(LAST_OFFSET))
                frame.stack.append(exception)
                frame.pc = handler.target
                return
            if frame.generator is not NULL:
                exception = domain.generator_raised(frame, exception)
            frames.pop()
        raise Escaped(exception)

    def take_operation(self) -> tuple[V, list[V], dict[str, V]]:
        """Pops the current operation as a call for someone else to make; the frame then waits."""
        frame = self.frames[-1]
        op, arg = frame.routine.instructions[frame.pc][:2]
        constant, stack = self.domain.constant, frame.stack
        if op == ops.APPLY:
            first = len(stack) - arg[1]
            operation: Any = constant(arg[0]), [*stack[first:], *map(constant, arg[2])], {}
        elif op == ops.CALL:
            first = len(stack) - arg[0] - 2
            operation = _call_operands(stack[first:], arg[1])
        else:
            first = len(stack) - arg - 2
            operation = constant(primitives.call_with), _present(stack[first:]), {}
        del stack[first:]
        return operation  # type: ignore[no-any-return]

    def _execute(self, frame: Frame[V], to_boundary: bool, until: Collection[int]) -> None:
        domain, pauses = self.domain, to_boundary or bool(until)
        instructions, stack, slots = frame.routine.instructions, frame.stack, frame.locals
        pc = frame.pc
        while True:
            frame.pc = pc
            op, arg, _, _, offset = instructions[pc]
            if pauses and (pc in until or (to_boundary and offset is not None)):
                return
            if op == ops.LOAD:
                if slots[arg] is NULL:
                    raise Raised(domain.new_error(_unbound(frame.routine.slot_names[arg])))
                stack.append(slots[arg])
            elif op == ops.APPLY or op == ops.CALL or op == ops.CALL_EX:
                if op == ops.APPLY:
                    first = len(stack) - arg[1]
                    operands = stack[first:]
                    for extra in arg[2]:
                        operands.append(domain.constant(extra))
                    result = domain.apply(arg[0], operands)
                    del operands
                elif op == ops.CALL:
                    first = len(stack) - arg[0] - 2
                    result = domain.call(*_call_operands(stack[first:], arg[1]))
                else:
                    first = len(stack) - arg - 2
                    result = domain.apply(primitives.call_with, _present(stack[first:]))
                del stack[first:]
                if isinstance(result, Frame):
                    self.enter(result)
                    return
                stack.append(result)
                del result  # only the program's own references may keep a tensor alive
            elif op == ops.STORE:
                slots[arg] = stack.pop()
            elif op == ops.CONST:
                stack.append(domain.constant(arg))
            elif op == ops.BRANCH:
                taken = domain.is_object(stack[-1], arg[0]) == arg[1]
                stack.pop()
                if taken:
                    pc = arg[2]
                    continue
            elif op == ops.PUSH_NULL:
                stack.append(NULL)
            elif op == ops.POP:
                stack.pop()
            elif op == ops.SWAP:
                stack[-1], stack[-arg] = stack[-arg], stack[-1]
            elif op == ops.COPY:
                stack.append(stack[-arg])
            elif op == ops.FUNCTION:
                stack.append(frame.function)
            elif op == ops.JUMP:
                if arg <= pc:
                    domain.loop(frame)
                pc = arg
                continue
            elif op == ops.LOAD_RAW:
                stack.append(slots[arg])
            elif op == ops.SPREAD:
                stack[-1:] = reversed(domain.items(stack[-1]))
            elif op == ops.MAKE_CELL:
                slots[arg] = domain.new_cell(slots[arg])
            elif op == ops.PUSH_HANDLED:
                previous = frame.handled
                frame.handled = stack[-1]
                stack.insert(-1, domain.constant(NO_EXCEPTION) if previous is NULL else previous)
            elif op == ops.POP_HANDLED:
                frame.handled = NULL if domain.is_object(stack[-1], NO_EXCEPTION) else stack[-1]
                stack.pop()
            else:
                self._leave(frame, op, arg)
                return
            pc += 1

    def enter(self, frame: Frame[V]) -> None:
        self.frames.append(frame)
        exception, frame.thrown = frame.thrown, NULL
        if exception is NULL:
            return
        op, delegation = frame.routine.instructions[frame.pc][:2]
        if frame.handled is not NULL:
            self.domain.set_context(exception, frame.handled)
        if op == ops.YIELD and delegation is not None:
            frame.stack.append(exception)
            frame.pc = delegation
        else:
            self.throw(exception)

    def _leave(self, frame: Frame[V], op: int, arg: Any) -> None:
        """Runs an instruction that sends control out of the frame, or to one of its handlers."""
        domain, stack = self.domain, frame.stack
        if op == ops.RETURN and frame.generator is not NULL:
            stop = domain.generator_returned(frame, stack[-1])
            self.frames.pop()
            self.throw(stop)
        elif op == ops.RETURN:
            self.frames.pop()
            self.deliver(stack.pop())
        elif op == ops.START:
            generator = domain.start_generator(frame)
            self.frames.pop()
            self.deliver(generator)
        elif op == ops.YIELD:
            value = stack.pop()
            domain.suspend_generator(frame)
            self.frames.pop()
            self.deliver(value)
        elif op == ops.RAISE:
            self.throw(stack[-1], fresh=True)
        elif op == ops.RERAISE:
            self.throw(stack[-1], traced=True)
        elif op == ops.RAISE_HANDLED:
            if (exception := self.handled_exception()) is NULL:
                raise HandBack("a bare raise of the caller's exception")
            self.throw(exception, traced=True)
        else:
            raise HandBack(arg)


def _present(values: list[V]) -> list[V]:
    return [value for value in values if value is not NULL]


def _call_operands(operands: list[V], names: tuple[str, ...]) -> tuple[V, list[V], dict[str, V]]:
    """Versions differ on which callee slot is NULL; with neither, the second is an argument."""
    callee, args = operands[0], operands[2:]
    if callee is NULL:
        callee = operands[1]
    elif operands[1] is not NULL:
        args.insert(0, operands[1])
    if not names:
        return callee, args, {}
    return callee, args[: -len(names)], dict(zip(names, args[-len(names) :], strict=True))


def _unbound(name: str) -> UnboundLocalError:
    return UnboundLocalError(
        f"cannot access local variable {name!r} where it is not associated with a value"
    )
