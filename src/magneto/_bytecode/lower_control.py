"""Lowerings of the opcodes for jumps, generators, exceptions and `with`."""

from __future__ import annotations

import inspect
import opcode
import operator
from collections.abc import Callable
from typing import Any, Final

from magneto._bytecode import instructions as ops
from magneto._bytecode import primitives, statements
from magneto._bytecode.builder import Builder
from magneto._bytecode.instructions import EXHAUSTED
from magneto._bytecode.opcodes import LOWERINGS, Lowering, lowers
from magneto._bytecode.versions import VERSION

_ASYNC_FLAGS: Final = (
    inspect.CO_COROUTINE | inspect.CO_ITERABLE_COROUTINE | inspect.CO_ASYNC_GENERATOR
)

# From 3.15 an iterator on the stack has an index above it, with which CPython walks a sequence that
# stands in for one. We always make the iterator, and then the index is NULL.
_ITERATOR_SLOTS: Final = 2 if VERSION >= (3, 15) else 1


# Jumps

_TRUTH: Final = (operator.truth, 1, ())


@lowers("JUMP_FORWARD")
def _jump_forward(b: Builder, arg: int) -> None:
    b.jump(b.end + 2 * arg)


@lowers("JUMP_BACKWARD", "JUMP_BACKWARD_NO_INTERRUPT")
def _jump_backward(b: Builder, arg: int) -> None:
    b.jump(b.end - 2 * arg)
    if b.delegation_exit is not None:
        _emit_throw_delegation(b, b.delegation_exit)
        b.delegation_exit = None


def _emit_truth(b: Builder) -> None:
    last = b.instructions[-1]
    if last.op == ops.APPLY and last.arg == _TRUTH and b.offset is not None:
        b.entries[b.offset] = len(b.instructions) - 1  # jumps to here share that test
    else:
        b.apply(operator.truth, 1)


def _pop_jump(obj: bool | None, when: bool, backward: bool) -> Lowering:
    def lower(b: Builder, arg: int) -> None:
        if obj is not None:
            _emit_truth(b)
        if backward:
            b.skip(obj, not when, 1)
            b.offset = b.end - 2 * arg  # the stack is already what the target expects
            b.jump(b.offset)
        else:
            b.branch(obj, when, b.end + 2 * arg)

    return lower


LOWERINGS.update(
    (f"POP_JUMP_{direction}IF_{condition}", _pop_jump(obj, when, direction == "BACKWARD_"))
    for direction in ("", "FORWARD_", "BACKWARD_")
    for condition, obj, when in (
        ("TRUE", True, True),
        ("FALSE", True, False),
        ("NONE", None, True),
        ("NOT_NONE", None, False),
    )
)


def _jump_or_pop(when: bool) -> Lowering:
    def lower(b: Builder, arg: int) -> None:
        b.emit(ops.COPY, 1)
        b.apply(operator.truth, 1)
        b.branch(True, when, b.end + 2 * arg)
        b.emit(ops.POP)

    return lower


LOWERINGS.update(JUMP_IF_TRUE_OR_POP=_jump_or_pop(True), JUMP_IF_FALSE_OR_POP=_jump_or_pop(False))


@lowers("GET_ITER")
def _get_iter(b: Builder, arg: int) -> None:
    if VERSION < (3, 15):
        b.apply(iter, 1)
    else:
        b.apply(statements.delegate_of if arg else iter, 1)
        b.emit(ops.PUSH_NULL)


@lowers("POP_ITER")
def _pop_iter(b: Builder, arg: int) -> None:
    for _ in range(_ITERATOR_SLOTS):
        b.emit(ops.POP)


@lowers("FOR_ITER")
def _for_iter(b: Builder, arg: int) -> None:
    b.emit(ops.COPY, _ITERATOR_SLOTS)
    b.apply(primitives.advance, 1)
    b.emit(ops.COPY, 1)
    if VERSION >= (3, 12):  # the target pops the item and the iterator
        b.branch(EXHAUSTED, True, b.end + 2 * arg)
        return
    b.skip(EXHAUSTED, False, 3)
    b.emit(ops.POP)
    b.emit(ops.POP)
    b.jump(b.end + 2 * arg)


@lowers("END_FOR")
def _end_for(b: Builder, arg: int) -> None:
    b.emit(ops.POP)
    if VERSION < (3, 13):
        b.emit(ops.POP)


# Generators


@lowers("RETURN_GENERATOR")
def _return_generator(b: Builder, arg: int) -> None:
    if b.code.co_flags & _ASYNC_FLAGS:
        b.emit(ops.HAND_BACK, "asynchronous code")
    else:
        b.first_visible = len(b.instructions)
        b.emit(ops.START)


@lowers("YIELD_VALUE")
def _yield_value(b: Builder, arg: int) -> None:
    if b.delegation_exit is not None:
        b.delegating_yields.append(len(b.instructions))
    b.emit(ops.YIELD)


@lowers("GET_YIELD_FROM_ITER")
def _get_yield_from_iter(b: Builder, arg: int) -> None:
    b.apply(statements.delegate_of, 1)


@lowers("SEND")
def _send(b: Builder, arg: int) -> None:
    b.delegation_exit = b.end + 2 * arg
    _resume_delegate(b, statements.send_to, b.delegation_exit)


def _emit_throw_delegation(b: Builder, done: int) -> None:
    """Goes after the jump that closes the loop of a `yield from`, where nothing falls into it."""
    index = b.delegating_yields[-1]
    suspension = b.instructions[index]
    b.instructions[index] = suspension._replace(arg=len(b.instructions))
    _resume_delegate(b, statements.throw_into, done)
    b.offset = suspension.offset
    b.emit(ops.JUMP, index)


def _resume_delegate(b: Builder, helper: Callable[..., Any], done: int) -> None:
    """[delegate, input] -> [delegate, output], going to `done` if the delegate returned."""
    b.emit(ops.COPY, _ITERATOR_SLOTS + 1)
    b.emit(ops.SWAP, 2)
    b.apply(helper, 2)
    b.emit(ops.SPREAD, 2)
    b.apply(operator.truth, 1)
    if VERSION >= (3, 12):
        b.branch(True, True, done)
    else:
        b.skip(True, False, 3)
        _end_send(b, 0)
        b.jump(done)


@lowers("END_SEND")
def _end_send(b: Builder, arg: int) -> None:
    b.emit(ops.SWAP, _ITERATOR_SLOTS + 1)
    _pop_iter(b, 0)


@lowers("INTRINSIC_STOPITERATION_ERROR")
def _stop_iteration_error(b: Builder, arg: int) -> None:
    # The domain converts the exception as it leaves. Leaving from here, not at the RERAISE that
    # follows, means that a frame is never handed back past the point where CPython converts it.
    b.emit(ops.RERAISE)


# Exceptions and `with`


@lowers("RAISE_VARARGS")
def _raise_varargs(b: Builder, arg: int) -> None:
    if arg == 0:
        b.emit(ops.RAISE_HANDLED)
        return
    b.apply(statements.make_exception if arg == 1 else statements.make_exception_from, arg)
    b.emit(ops.RAISE)


@lowers("CHECK_EXC_MATCH")
def _check_exc_match(b: Builder, arg: int) -> None:
    b.emit(ops.COPY, 2)
    b.emit(ops.SWAP, 2)
    b.apply(primitives.exception_matches, 2)


@lowers("CHECK_EG_MATCH")
def _check_eg_match(b: Builder, arg: int) -> None:
    b.apply(statements.split_group, 2)
    b.emit(ops.SPREAD, 2)  # [rest, match]
    b.emit(ops.COPY, 1)
    b.skip(None, True, 2)
    b.emit(ops.COPY, 1)
    b.emit(ops.POP_HANDLED)  # the match is what the clause handles


@lowers("BEFORE_WITH")
def _before_with(b: Builder, arg: int) -> None:
    b.apply(statements.context_methods, 1)
    b.emit(ops.SPREAD, 2)  # [exit, enter]
    b.emit(ops.PUSH_NULL)
    b.emit(ops.CALL, (0, ()))


@lowers("LOAD_SPECIAL")
def _load_special(b: Builder, arg: int) -> None:
    b.apply(statements.context_method, 1, vars(opcode)["_special_method_names"][arg])
    b.emit(ops.PUSH_NULL)


@lowers("WITH_EXCEPT_START")
def _with_except_start(b: Builder, arg: int) -> None:
    # [exit, (NULL from 3.14), offset, previous exception, exception]
    b.emit(ops.COPY, 5 if VERSION >= (3, 14) else 4)
    b.emit(ops.PUSH_NULL)
    b.emit(ops.COPY, 3)
    b.apply(statements.exit_arguments, 1)
    b.emit(ops.SPREAD, 3)
    b.emit(ops.CALL, (3, ()))
