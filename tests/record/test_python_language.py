"""Corners of the language give what CPython gives, while recording and on replay."""

import abc
import collections
import copy
import functools
import inspect
import itertools
import operator
import pickle
import sys
import traceback
import typing
import warnings

import pytest
import torch

import magneto
from support import assert_same

PROGRAMS = []


def program(function):
    PROGRAMS.append(function)
    return function


def outcome(function, *args, **kwargs):
    try:
        return function(*args, **kwargs)
    except Exception as error:
        return type(error).__name__, str(error)


class Three:
    def __index__(self):
        return 3


class Eight(int):
    def __index__(self):
        return 8


class Truthy:
    def __index__(self):
        return True


class Remainder:
    pass


@program
def sequence_operators():
    repeated = Three() * "ab", b"a" * Three(), 2 * (Three,), None == (Three(),)  # noqa: E711
    refused = outcome(operator.mod, Remainder(), "a"), outcome(operator.add, torch.Size([1]), [2])
    return repeated, refused[0], refused[1][0]


@program
def none_as_an_operand():
    things = [Three()], {1: Three()}, Three(), torch.ones(1)
    return [(thing == None, None != thing) for thing in things], None.__eq__(None)  # noqa: E711


@program
def conversions_of_subclasses():
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        found = operator.index(Eight(7)), operator.index(Truthy())
    return found, [each.category for each in caught], str(object=5), outcome(sum), outcome(min)


class Items(dict):
    __setattr__ = dict.__setitem__
    __missing__ = staticmethod(lambda key: key * 2)


class Borrowing:
    append = list.append
    start = slice.start
    constant = classmethod(5)
    __getattr__ = staticmethod(lambda name: name)
    __eq__ = property(lambda self: [].gone)


@program
def special_methods_bind_as_descriptors():
    items = Items()
    items.a = 1
    borrowed = [outcome(getattr, Borrowing(), name) for name in ("append", "start", "other")]
    wrong_class = outcome(vars(dict)["fromkeys"].__get__, None, int)
    borrowed.append(Borrowing() == Borrowing())
    return dict(items), items["b"], borrowed, wrong_class, type(Borrowing.constant).__name__


class Missing:
    def __getattr__(self, name):
        raise AttributeError


@program
def attribute_errors_name_their_object():
    try:
        (obj := Missing()).gone
    except AttributeError as error:
        return error.name, error.obj is obj


class Point(tuple):
    pass


@program
def tuple_subclasses_refuse_keywords():
    return outcome(Point, (1, 2), extra=3), outcome(tuple.__new__, list, ())


class Picky(abc.ABCMeta):
    def __subclasscheck__(cls, other):
        return other is int


class Integral(metaclass=Picky):
    pass


T = typing.TypeVar("T")


class Box(typing.Generic[T]):
    pass


@program
def class_tests_and_aliases():
    tests = isinstance(1, Integral), isinstance("", Integral), type.__instancecheck__(Integral, 1)
    return tests, type(Box[int]).__name__, Box[int] == Box[int], repr(list[int] | None)


@program
def causes_suppress_contexts():
    error = ValueError()
    error.__suppress_context__ = False
    error.__cause__ = KeyError()
    suppressed = error.__suppress_context__
    error.__suppress_context__ = False
    magneto.graph_break()
    return suppressed, error.__suppress_context__


@program
def tracebacks_have_lines_and_globals():
    try:
        [][0]
    except IndexError as error:
        frame = error.__traceback__.tb_frame
        return frame.f_lineno - frame.f_code.co_firstlineno > 0, frame.f_globals is globals()


@program
def tracebacks_mark_columns():
    try:
        return 1 + [][0]
    except IndexError as error:
        [entry] = traceback.extract_tb(error.__traceback__)
        return entry.colno, entry.end_colno


@typing.runtime_checkable
class Ranked(typing.Protocol):
    rank: int


@program
def protocols_with_data():
    return isinstance(Noisy(1, []), Ranked), isinstance(Three(), Ranked)


@program
def deprecations_are_reported():
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        operator.invert(True), outcome(guarded().throw, KeyError, KeyError())
    return [each.category for each in caught], outcome(operator.contains, Three(), 1)


@program
def the_current_frame_is_real():
    secret = 5
    return sys._getframe().f_locals["secret"] == secret


@program
def annotations_follow_their_source():
    def annotated(x: int) -> str: ...

    def undefined():
        def inner(x: missing): ...  # noqa: F821

        return inner.__annotations__

    wrapper = functools.wraps(annotated)(lambda: None)
    copied = dict(wrapper.__annotations__)
    wrapper.__annotations__ = {"y": float}
    name = getattr(annotated, "__annotate__", annotated).__qualname__
    return copied, name, getattr(wrapper, "__annotate__", None), outcome(undefined)


@program
def generators_show_their_state():
    def inner():
        yield outer.gi_running

    def delegating():
        yield from inner()

    outer = delegating()
    states = [outer.gi_code is delegating.__code__, inspect.getgeneratorstate(outer)]
    states += [next(outer), outer.gi_yieldfrom.__name__]
    list(finished := (n for n in range(2)))
    return states, inspect.getgeneratorstate(outer), inspect.getgeneratorstate(finished)


@program
def a_throw_into_a_delegation_is_chained():
    def handling():
        try:
            raise KeyError
        except KeyError:
            yield from (n for n in range(2))

    next(generator := handling())
    try:
        generator.throw(ValueError)
    except ValueError as error:
        return type(error.__context__)


def guarded():
    try:
        yield
    finally:
        pass


class Child(Three):
    def __index__(self):
        find = super
        next(guarded())
        return find().__index__() + (__class__ is Child)


@program
def super_after_a_dropped_generator():
    return Child().__index__()


class Flaky:
    """Fails once, and then goes on."""

    def __init__(self):
        self.calls = 0

    def __iter__(self):
        return self

    def __next__(self):
        self.calls += 1
        return 6 // (self.calls - 2)


@program
def iterators_outlive_an_error():
    makers = enumerate, zip, itertools.chain, lambda it: iter(it.__next__, None)
    iterators = [make(Flaky()) for make in makers]
    return [[outcome(next, iterator) for _ in range(3)] for iterator in iterators]


@program
def iterators_can_be_copied():
    next(counter := itertools.count(3))
    next(numbered := enumerate(iter(Squares())))
    with warnings.catch_warnings(action="ignore"):
        return repr(counter), list(pickle.loads(pickle.dumps(numbered))), next(copy.copy(numbered))


class Squares:
    def __getitem__(self, index):
        return range(3)[index] ** 2


@program
def changes_under_an_iterator_are_noticed_after_a_break():
    table, numbers = {1: 1, 2: 2}, [1, 2, 3]
    next(keys := iter(table)), next(backward := reversed(numbers))
    table[3], numbers[1:] = 3, []
    magneto.graph_break()
    return outcome(next, keys), list(backward)


class Noisy:
    def __init__(self, rank, log):
        self.rank, self.log = rank, log

    def __lt__(self, other):
        self.log.append((self.rank, other.rank))
        return self.rank < other.rank


@program
def sorting_makes_the_same_comparisons():
    log = []
    ranks = [item.rank for item in sorted(Noisy(rank, log) for rank in (1, 2, 5, 3, 0, 3))]
    return ranks, log


@program
def messages_of_containers():
    searched = [outcome(kind([Three]).index, 1.5) for kind in (list, tuple, collections.deque)]
    return searched, outcome(dict, [(1, 2), 3]), outcome(lambda: print(*Three()))


@program
def sums_round_alike():
    return sum(n for n in (1e100, 1, 0.1, -1e100)).hex()


@pytest.mark.parametrize("function", PROGRAMS, ids=lambda function: function.__name__)
def test_same_as_cpython(function):
    compiled = magneto.compile(function, backend="eager")
    for _ in range(3):
        assert_same(compiled(), function())
    stats = magneto.stats(compiled)
    assert stats.recordings > 0 and stats.native_calls == 0


def test_a_caught_error_is_chained_to_what_the_caller_handles():
    def context():
        try:
            raise KeyError
        except KeyError as error:
            return error.__context__

    compiled = magneto.compile(context, backend="eager", fullgraph=True)
    assert compiled() is None
    try:
        raise ValueError
    except ValueError as outer:
        assert compiled() is outer
    assert compiled() is None


def test_eval_gives_the_compilers_warnings_on_every_call():
    compiled = magneto.compile(lambda n: eval("n is 1"), backend="eager")
    for _ in range(3):
        with pytest.warns(SyntaxWarning):
            assert compiled(1)
    assert magneto.stats(compiled).recordings == 1


def test_a_generator_outlives_the_reading_of_its_frame():
    def caller_of_new_frame():
        numbers = (n for n in range(2))
        return numbers.gi_frame.f_back

    compiled = magneto.compile(caller_of_new_frame, backend="eager")
    assert [compiled(), compiled()] == [None, None]
    assert magneto.stats(compiled).native_calls == 0


def test_a_zip_of_one_iterator_twice_is_told_apart():
    def first_two(pairs):
        return next(pairs), next(pairs)

    compiled = magneto.compile(first_two, backend="eager")
    assert compiled(zip(iter([1, 2, 3, 4]), iter([1, 2, 3, 4]))) == ((1, 1), (2, 2))
    assert compiled(zip(*[iter([1, 2, 3, 4])] * 2)) == ((1, 2), (3, 4))


def test_recording_does_not_ask_an_object_for_its_class():
    asked = []

    class Disguised:
        @property
        def __class__(self):
            asked.append(1)
            return set

    def use(obj, table):
        return obj in table, outcome(operator.getitem, obj, 0)[0], outcome(list.append, obj, 0)[0]

    compiled = magneto.compile(use, backend="eager")
    for _ in range(2):
        assert compiled(Disguised(), {}) == (False, "TypeError", "TypeError")
    assert asked == []
