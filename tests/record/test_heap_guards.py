"""Each test changes one thing that a trace depends on, which only one guard can notice."""

import collections
import enum

import pytest
import torch
from heap_helpers import Box, agree, replayed

import magneto


class Level(enum.IntEnum):
    ONE = 1


class Word(enum.StrEnum):
    A = "a"


def test_a_key_that_only_equals_the_recorded_string():
    def fn(x, table):
        return x + 1, [type(key).__name__ for key in table]

    agree(fn, lambda: ({"a": 1},), lambda: ({Word.A: 1},), recordings=2)


def test_guards_do_not_compare_keys_of_other_types():
    compared = []

    class Nosy:
        __hash__ = object.__hash__

        def __eq__(self, other):
            compared.append(other)
            return False

    compiled = magneto.compile(lambda x, table: x * len(list(table)), backend="eager")
    compiled(torch.ones(1), {"a": 1})
    assert compiled(torch.ones(1), {Nosy(): 1}) == 1
    assert compared == []


def test_a_key_that_was_looked_up_does_not_stand_for_the_stored_one():
    def fn(x, table, n):
        return x + table[n, 2], [type(key[0]).__name__ for key in table]

    agree(fn, lambda: ({(1.0, 2): 5}, 1), recordings=1)


def test_a_key_that_is_removed_and_stored_again_as_an_equal_one():
    def fn(x, table):
        del table[1]
        table[1] = 3
        return x + 1, [type(key).__name__ for key in table]

    agree(fn, lambda: ({Level.ONE: 5},), recordings=1)


def test_an_id_among_keys_that_were_read_whole():
    first, second = Box(), Box()

    def fn(x, ids, obj):
        return x * len(list(ids)), id(obj) in ids

    agree(fn, lambda: ({id(first)}, second), lambda: ({id(first)}, first), recordings=2)


def test_a_saved_id_among_new_ids():
    first, second = Box(), Box()

    def fn(x, saved, obj):
        return x + 1, saved in {id(obj)}

    agree(fn, lambda: (id(first), second), lambda: (id(first), first), recordings=2)


def test_a_called_function_among_keys():
    def fn(x, functions, function):
        return function(x, 0), len(list(functions)), function in functions

    softmax = torch.nn.functional.softmax
    agree(fn, lambda: ({agree}, softmax), lambda: ({softmax}, softmax), recordings=2)


def test_equal_literals_may_or_may_not_be_one_object():
    def fn(x, left, right):
        return x * len(left) * len(right), left is right

    text = "a b"
    agree(fn, lambda: (text, text), lambda: (text, " ".join("ab")), recordings=2)


def test_a_dict_that_was_stored_to_is_true_whatever_else_it_holds():
    def fn(x, table):
        table["k"] = 1
        return x + 1 if table else x

    agree(fn, lambda: ({},), lambda: ({"a": 1, "b": 2},), recordings=1)


def test_a_varying_template_that_stops_fitting():
    def fn(x, template):
        return x + 1, template % 3

    compiled = agree(fn, lambda: ("%d",), lambda: ("%s",), lambda: ("%d.",), recordings=2)
    with pytest.raises(TypeError, match="not enough arguments"):
        compiled(torch.arange(3.0), "%d %d")


def test_formatting_that_fails_for_some_tensor_values_reaches_its_handler():
    def fn(x):
        try:
            return "%d" % x.sum().item()
        except ValueError:
            return "not a number"

    call = replayed(fn)
    assert call.record(torch.ones(2)) == "2"
    assert call(torch.ones(2) * 2) == "4"
    assert call.record(torch.ones(2) * torch.nan) == "not a number"


def test_formatting_that_cannot_fail_is_no_break():
    def fn(x, step):
        return "%d %.1f" % (step, x.sum().item()), f"{x.max().item():5.2f}"

    agree(fn, lambda: (1,), lambda: (2,), lambda: (3,), recordings=2, fullgraph=True)


def test_an_argument_can_divide_and_round_a_tensor_value():
    def fn(x, count):
        return round(x.sum().item() / count, count)

    agree(fn, lambda: (2,), recordings=1, fullgraph=True)


class Slots:
    __slots__ = ("n",)


def _cell():
    n = 0
    return (lambda: n).__closure__[0]


@pytest.mark.parametrize(
    ("make", "write", "read"),
    [
        (list, lambda a: a.append(1), len),
        (collections.deque, lambda a: a.append(1), len),
        (dict, lambda a: a.update(k=1), lambda b: "k" in b),
        (lambda: {"k": 1}, dict.clear, lambda b: b.get("k")),
        (set, lambda a: a.add(1), bool),
        (Box, lambda a: setattr(a, "n", 1), lambda b: hasattr(b, "n")),
        (Slots, lambda a: setattr(a, "n", 1), lambda b: hasattr(b, "n")),
        (_cell, lambda a: setattr(a, "cell_contents", 1), lambda b: b.cell_contents),
        (lambda: iter([1, 2]), next, next),
    ],
)
@pytest.mark.parametrize("shared_first", [False, True])
def test_what_is_written_may_be_what_is_read(make, write, read, shared_first):
    def fn(x, a, b):
        write(a)
        return x + 1, read(b)

    call, x = replayed(fn), torch.ones(1)
    for run in (call.record, call):
        for shared in (shared_first, not shared_first):
            pairs = [(a := make(), a if shared else make()) for _ in range(2)]
            assert run(x, *pairs[0]) == fn(x, *pairs[1])


def test_a_graph_that_fails_on_an_expanded_input_is_undone():
    def fn(x, count):
        count.add_(1)
        return x.mul_(2)

    call, count = replayed(fn, dynamic=True), torch.zeros(())
    call.record(torch.ones(2, 3), count)
    for _ in range(2):
        with pytest.raises(RuntimeError, match="single memory location"):
            call.record(torch.ones(1, 3).expand(2, 3), count)
    assert count == 3
    assert call(torch.ones(4, 3), count).sum() == 24


@pytest.mark.parametrize(
    "finds", [lambda a, b: [a] == [b], lambda a, b: a in (b,), lambda a, b: a in {b: 1}]
)
def test_in_a_container_a_nan_equals_only_itself(finds):
    one, other = float("nan"), float("nan")
    agree(lambda x, a, b: x + finds(a, b), lambda: (one, one), lambda: (one, other), recordings=2)


def test_vars_of_an_object_with_no_dict_raises_a_type_error():
    def function(x, obj):
        try:
            return x + len(vars(obj))
        except TypeError as error:
            return x + 1, str(error)

    agree(function, lambda: (Box(a=1, b=2),), lambda: (7,), recordings=2)
