"""What comparing results cannot show: lifetimes, generator states, tracing and threads."""

import gc
import sys
import traceback
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
from inlining_domain import Interpreter

from magneto._bytecode import instructions as ops
from magneto._bytecode.decode import decode
from magneto._bytecode.instructions import NULL
from magneto._interp.frames import Frame
from magneto._interp.generators import FINISHED, NATIVE, RUNNING, state_of
from magneto._interp.handback import finish_frames


class Thing:
    pass


def frame_of(function, *args):
    routine = decode(function.__code__)
    cells = function.__closure__ or ()
    unbound = [NULL] * (len(routine.slot_names) - len(args) - len(cells))
    return Frame(routine, function, [*args, *unbound, *cells])


def waiting_in_first_call(function, *args):
    frame = frame_of(function, *args)
    frame.pc = [each.op for each in frame.routine.instructions].index(ops.CALL)
    return frame


def test_only_the_resumed_frame_holds_its_values():
    def f(thing):
        reference = weakref.ref(thing)
        del thing
        return reference()

    def g():
        thing = f()
        reference = weakref.ref(thing)
        del thing
        return reference()

    assert finish_frames([frame_of(f, Thing())]) is None
    assert finish_frames([waiting_in_first_call(g), frame_of(lambda: Thing())]) is None


def test_an_exception_frees_the_frames_values_without_the_collector():
    def f(thing):
        raise ValueError

    frames = [waiting_in_first_call(lambda: f()), frame_of(f, Thing())]
    thing = weakref.ref(frames[1].locals[0])
    gc.disable()
    try:
        try:
            finish_frames(frames)
        except ValueError:
            assert thing() is not None
        assert thing() is None
    finally:
        gc.enable()


def test_a_thrown_exception_marks_the_call_as_cpython_does():
    def f():
        return 1 + int("x") + 2

    def last_entry(function, *args, **kwargs):
        with pytest.raises(ValueError) as caught:
            function(*args, **kwargs)
        entry = traceback.extract_tb(caught.value.__traceback__)[-1]
        return entry.name, entry.lineno, entry.colno, entry.end_colno

    frames = [waiting_in_first_call(f)]
    assert last_entry(finish_frames, frames, thrown=ValueError()) == last_entry(f)


def test_the_callers_exception_is_restored_after_a_handler():
    def f():
        try:
            raise KeyError
        except KeyError:
            inside = type(sys.exception())
        return inside, type(sys.exception())

    try:
        raise OSError
    except OSError:
        for limit in range(40):
            assert Interpreter([__file__], limit).run(f) == (KeyError, OSError)


def test_a_debugger_sees_restored_variables():
    def f(a):
        b = lambda: a
        return b() + 1

    seen = []

    def tracer(frame, event, arg):
        if frame.f_code.co_cellvars == ("a",) and event == "return":
            seen.append(frame.f_locals["a"])
        frame.f_locals.get("a")
        return tracer

    previous = sys.gettrace()
    sys.settrace(tracer)
    try:
        results = [Interpreter([__file__], limit).run(f, 1) for limit in range(8)]
    finally:
        sys.settrace(previous)
    assert (results, seen) == ([2] * 8, [1] * 8)


def test_threads_do_not_share_staged_values():
    f = lambda x: x * 2
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda x: finish_frames([frame_of(f, x)]), range(500)))
    assert results == [x * 2 for x in range(500)]


def counting(log):
    try:
        log.append((yield 1))
        yield 2
    finally:
        log.append("closed")


def started(log):
    generator = counting(log)
    next(generator)
    return generator


def test_native_code_carries_on_from_the_interpreter():
    log = []
    generator = Interpreter([__file__]).run(started, log)
    state = state_of(generator)
    assert generator.send("sent") == 2
    assert (state.position, log) == (NATIVE, ["sent"])
    assert list(generator) == []
    assert (state.position, state_of(generator), log) == (FINISHED, None, ["sent", "closed"])


def test_dropping_a_proxy_runs_cleanup_only_if_it_has_started():
    log = []
    Interpreter([__file__]).run(counting, log)
    gc.collect()
    assert log == []
    Interpreter([__file__]).run(started, log)
    gc.collect()
    assert log == ["closed"]


def test_a_proxy_does_not_keep_what_passes_through():
    def things():
        while True:
            yield Thing()

    generator = Interpreter([__file__]).run(things)
    yielded = weakref.ref(next(generator))
    sent = Thing()
    generator.send(sent)
    sent = weakref.ref(sent)
    assert (yielded(), sent()) == (None, None)


def test_a_running_generator_cannot_be_resumed():
    generator = Interpreter([__file__]).run(counting, [])
    state_of(generator).position = RUNNING
    with pytest.raises(ValueError, match="generator already executing"):
        next(generator)


def test_other_objects_have_no_state():
    assert [state_of(obj) for obj in (counting([]), NULL, [])] == [None] * 3
