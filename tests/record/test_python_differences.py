"""Where compiled Python is known to differ from eager, silent differences first."""

import inspect
import itertools
import sys
import weakref

import pytest

import magneto


def eager_and_replay(function):
    compiled = magneto.compile(function, backend="eager")
    compiled(), compiled()
    return function(), compiled()


class Counted:
    calls = None

    def __hash__(self):
        Counted.calls.append("hash")
        return 1

    def __iter__(self):
        return iter([1])

    def __len__(self):
        Counted.calls.append("len")
        return 1


def calls_made_by(action):
    def function():
        Counted.calls = calls = []
        magneto.graph_break()
        action()
        magneto.graph_break()
        return len(calls)

    return eager_and_replay(function)


def test_a_hand_written_hash_is_called_another_number_of_times():
    eager, replay = calls_made_by(lambda: Counted() in {Counted(): 1})
    assert eager == 2 and replay != eager


def test_list_does_not_ask_an_iterable_for_its_length():
    eager, replay = calls_made_by(lambda: list(Counted()))
    assert eager > replay == 0


def test_lazy_iterators_have_other_types():
    def function():
        return type(itertools.count()) is itertools.count, inspect.isgenerator(itertools.cycle("a"))

    assert eager_and_replay(function) == ((True, False), (False, True))


def test_some_of_itertools_ends_at_the_first_error():
    def function():
        sums = itertools.accumulate([1, "a", 2])
        next(sums)
        try:
            next(sums)
        except TypeError:
            return list(sums)

    assert eager_and_replay(function) == ([3], [])


def test_equal_strings_and_numbers_may_be_one_object():
    def function():
        return "ab".upper()

    compiled = magneto.compile(function, backend="eager")
    compiled()
    assert function() is not function() and compiled() is compiled()


def test_a_callback_does_not_see_its_container_being_worked_on():
    def function():
        numbers, seen = [2, 1], []
        numbers.sort(key=lambda n: seen.append(len(numbers)) or n)
        return seen

    assert eager_and_replay(function) == ([0, 0], [2, 2])


class Plain:
    pass


def test_a_variable_that_is_not_read_again_may_be_dropped_early():
    def function():
        obj = Plain()
        holder = Plain()
        holder.obj = obj
        ref = weakref.ref(holder.obj)
        return ref() is None

    assert eager_and_replay(function) == (False, True)


def test_an_argument_may_be_dropped_late():
    def function():
        obj = type("Fresh", (), {})()
        ref = weakref.ref(obj)
        del obj
        return ref() is None

    assert eager_and_replay(function) == (True, False)


def test_frames_of_tracebacks_and_callers_have_no_variables():
    def callers_variables():
        return sys._getframe(1).f_locals

    def function():
        secret = 1
        try:
            raise KeyError(secret)
        except KeyError as error:
            seen = error.__traceback__.tb_frame.f_locals, callers_variables()
        return ["secret" in variables for variables in seen]

    assert eager_and_replay(function) == ([True, True], [False, False])


def test_a_trace_function_does_not_see_compiled_lines():
    def function():
        return 1

    compiled = magneto.compile(function, backend="eager")
    compiled()
    seen, before = [], sys.gettrace()
    sys.settrace(lambda frame, event, arg: seen.append(frame.f_code))
    try:
        compiled()
        function()
    finally:
        sys.settrace(before)
    assert seen.count(function.__code__) == 1


def test_a_generator_shows_other_code_outside_the_call():
    def numbers():
        yield 1

    eager, replay = eager_and_replay(numbers)
    assert inspect.getgeneratorstate(eager) == inspect.GEN_CREATED
    assert inspect.getgeneratorstate(replay) == inspect.GEN_SUSPENDED
    assert replay.gi_code is not numbers.__code__


def test_some_errors_are_worded_differently():
    def function():
        try:
            [].__setitem__(slice(None), 1)
        except TypeError as error:
            return str(error)

    eager, replay = eager_and_replay(function)
    assert "assign" in eager and replay == "'int' object is not iterable"


def test_some_of_itertools_cannot_be_pickled():
    cycle = magneto.compile(lambda: itertools.cycle("a"), backend="eager")()
    with pytest.raises(TypeError, match="generator"):
        cycle.__reduce_ex__(2)


def test_native_code_sees_an_extra_frame_under_a_generator():
    def callers():
        yield sys._getframe(1).f_code.co_name

    eager, replay = map(next, eager_and_replay(callers))
    assert eager == sys._getframe().f_code.co_name != replay


def test_a_frame_in_a_traceback_stays_on_the_line_that_raised():
    def failing():
        try:
            raise KeyError
        except ValueError:
            pass

    def function():
        try:
            failing()
        except KeyError as error:
            entry = error.__traceback__.tb_next
            return entry.tb_frame.f_lineno - entry.tb_lineno

    assert eager_and_replay(function) == (1, 0)
