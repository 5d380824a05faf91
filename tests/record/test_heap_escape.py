"""What a segment makes is built again on each replay, and lives as long as it would have."""

import collections
import contextvars

import pytest
import torch
from heap_helpers import Box, Key, agree, replayed

import magneto

VARIABLE = contextvars.ContextVar("variable", default=0)


def test_ellipsis():
    agree(lambda x: (x + 1, ...), recordings=1)


def test_a_new_key_has_its_attributes_before_it_is_hashed():
    def fn(x, table):
        table[Key("a")] = 1
        return x + 1, {Key("b"): 2}, {(Key("c"), 1)}, frozenset({Key("d")})

    agree(fn, lambda: ({},), recordings=1)


def test_a_key_that_holds_the_table_it_is_in():
    def fn(x):
        key = Key.__new__(Key)
        key.table = {}
        key.name = "a"
        key.table[key] = x + 1
        return key

    call = replayed(fn)
    call.record(torch.ones(1))
    key = call(torch.ones(1))
    assert key.table[Key("a")] == 2
    assert next(iter(key.table)) is key


def test_an_iterator_over_a_new_dict_with_tuple_keys():
    def fn(x, n):
        keys = iter({(n, 1): 1, (n, 2): 2})
        next(keys)
        y = x + 1
        magneto.graph_break()
        return y, list(keys)

    agree(fn, lambda: (1,), recordings=1)


def test_a_list_that_holds_the_result_of_a_later_effect():
    def fn(x, box):
        box.tokens = []
        box.tokens.append(VARIABLE.set(1))
        return x + 1

    call = replayed(fn)
    for run in (call.record, call):
        run(torch.ones(1), box := Box())
        assert VARIABLE.get() == 1
        VARIABLE.reset(box.tokens[0])
        assert VARIABLE.get() == 0


def test_an_iterator_that_is_stored_before_its_list_grows():
    def fn(x, box, items):
        box.rest = iter(items)
        items.extend([2, 3, 4])
        return x + next(box.rest) + next(box.rest) + next(box.rest)

    call = replayed(fn)
    for run in (call.record, call):
        assert run(torch.zeros(1), box := Box(), [1]) == 6
        assert list(box.rest) == [4]


def test_sharing_and_cycles():
    def fn(x):
        inner = [x + 1]
        box = Box(first=inner, second=inner)
        inner += [box, (inner, box), vars(box), enumerate(inner)]
        return box

    call = replayed(fn)
    boxes = [run(torch.ones(1)) for run in (call.record, call, call)]
    for box in boxes:
        inner = box.first
        assert box.second is inner is inner[2][0]
        assert box is inner[1] is inner[2][1]
        assert inner[3] is vars(box)
        assert [item for _, item in inner[4]][4] is inner[4]
    assert len({id(box.first) for box in boxes}) == 3


def test_a_long_chain_of_new_objects():
    class Link:
        def __init__(self, rest):
            self.rest = rest

    def fn(x):
        chain = None
        for _ in range(1500):
            chain = Link(chain)
        return x + 1, chain

    call = replayed(fn)
    call.record(torch.ones(1))
    chain, length = call(torch.ones(1))[1], 0
    while chain:
        chain, length = chain.rest, length + 1
    assert length == 1500


@pytest.mark.parametrize("hold", [lambda r: [r], lambda r: Box(r=r), lambda r: {"r": (r,)}])
def test_an_unused_local_keeps_what_it_holds_alive_across_a_break(hold):
    class Resource:
        def __init__(self, log):
            self.log = log

        def __del__(self):
            self.log.append("released")

    def fn(x, log):
        _holder = hold(Resource(log))
        y = x + 1
        magneto.graph_break()
        log.append("used")
        return y

    agree(fn, lambda: ([],), recordings=1)


def test_an_unused_generator_is_closed_only_when_the_function_ends():
    def guarded(log):
        try:
            yield
        finally:
            log.append("closed")

    def fn(x, log):
        held = guarded(log)
        next(held)
        y = x + 1
        magneto.graph_break()
        log.append("used")
        return y

    agree(fn, lambda: ([],), recordings=1)


def _grow_dict(x, table):
    for key in table:
        table[key + "!"] = x + 1
        magneto.graph_break()


def _grow_deque(x, queue):
    for item in queue:
        queue[0] = x + 1
        queue.rotate()
        magneto.graph_break()


def _shrink_list(x, items):
    seen = []
    for item in reversed(items):
        del items[1:]
        seen.append(x + item)
        magneto.graph_break()
    return seen


@pytest.mark.parametrize(
    ("fn", "make"),
    [
        (_grow_dict, lambda: {"a": 1}),
        (_grow_deque, lambda: collections.deque([1, 2])),
        (_shrink_list, lambda: [1, 2, 3]),
    ],
)
def test_an_iterator_whose_container_changed_under_it(fn, make):
    def outcome(call):
        try:
            return call(torch.ones(1), make())
        except RuntimeError as error:
            return str(error)

    compiled = magneto.compile(fn, backend="eager")
    assert [outcome(compiled) for _ in range(3)] == [outcome(fn)] * 3
    # No step can make such an iterator, so there is nothing to replay.
    assert magneto.stats(compiled).recordings == 3
