"""Where compiled code is known to differ from eager code in its use of the heap.

Silent differences come first. Each test shows what eager code gives, and then what a replay does.
"""

import enum
import io
import itertools
import logging
import weakref

import pytest
import torch
from heap_helpers import Box, replayed

X = torch.ones(1)


def test_an_object_from_outside_lives_to_the_end_of_the_segment():
    def fn(x, box, ref):
        if box.item is not None:
            box.item = None
        return x + 1, ref() is None

    def is_gone(call):
        box = Box(item=Box())
        return call(X, box, weakref.ref(box.item))[1]

    call = replayed(fn)
    assert is_gone(fn)
    held = Box()  # a recording in which it stays alive for another reason
    call.record(X, Box(item=held), weakref.ref(held))
    assert not is_gone(call)


def test_a_finaliser_runs_after_the_segments_other_effects():
    class Resource:
        def __del__(self):
            log.append("released")

    def fn(x, box):
        if box.item is not None:
            box.item = None
        log.append("after")
        return x + 1

    def order(call):
        log.clear()
        call(X, Box(item=Resource()))
        return list(log)

    log, call = [], replayed(fn)
    assert order(fn) == ["released", "after"]
    order(call.record)
    assert order(call) == ["after", "released"]


def test_what_a_log_handler_changes_is_not_seen_in_the_same_segment():
    class Keeper(logging.Handler):
        def emit(self, record):
            state.last = record.getMessage()

    def fn(x, message):
        logger.error(message)
        return x + 1, state.last

    state, logger, call = Box(last=None), logging.Logger("kept"), replayed(fn)
    logger.addHandler(Keeper())
    assert fn(X, "first")[1] == "first"
    call.record(X, "second")
    assert call(X, "third")[1] == "second"


def test_a_new_set_may_have_another_order():
    def fn(x):
        members = set(range(40))
        for member in range(40):
            if member not in (1, 8):
                members.discard(member)
        return x + 1, members

    call = replayed(fn)
    assert list(fn(X)[1]) == [1, 8]
    call.record(X)
    assert list(call(X)[1]) == [8, 1]


def test_the_special_methods_of_an_int_or_str_enum_are_taken_to_be_pure():
    class Level(enum.IntEnum):
        LOW = 1

        def __str__(self):
            return state.prefix + self.name

    def fn(x, level):
        return x + 1, str(level)

    state, call = Box(prefix="old "), replayed(fn)
    call.record(X, Level.LOW)
    state.prefix = "new "
    assert fn(X, Level.LOW)[1] == "new LOW"
    assert call(X, Level.LOW)[1] == "old LOW"


def test_an_immutable_result_may_be_the_same_object_on_every_call():
    def fn(x, name):
        return x + 1, name + " suffix"

    call = replayed(fn)
    assert fn(X, "a")[1] is not fn(X, "a")[1]
    call.record(X, "a")
    assert call(X, "a")[1] is call(X, "a")[1]


def test_aot_autograd_leaves_a_note_on_a_result_whose_sizes_vary():
    call = replayed(lambda x: x + 1, backend="aot_eager", dynamic=True)
    assert not vars(call.record(torch.ones(3)))
    assert [name.startswith("_dynamo") for name in vars(call(torch.ones(3)))] == [True]


def test_a_keys_hash_is_asked_for_more_often():
    class Counted:
        def __hash__(self):
            next(calls)
            return 1

    def fn(x, table, key):
        table[key] = 1
        return x + 1

    calls = itertools.count()
    fn(X, {}, Counted())
    assert next(calls) == 1
    calls = itertools.count()
    replayed(fn).record(X, {}, Counted())
    assert next(calls) > 1


def test_an_iterator_of_itertools_has_a_class_of_its_own():
    def fn(x, items):
        return x + 1, itertools.chain(items, items)

    call = replayed(fn)
    assert type(fn(X, [1])[1]) is itertools.chain
    call.record(X, [1])
    chained = call(X, [1])[1]
    assert type(chained) is not itertools.chain
    assert list(chained) == [1, 1]


def test_a_print_that_begins_to_fail_gets_past_the_handlers_of_its_segment():
    def fn(x, file):
        try:
            print("text", file=file)
        except OSError:
            pass
        return x + 1

    call, unwritable = replayed(fn), io.TextIOWrapper(io.BufferedReader(io.BytesIO()))
    assert fn(X, unwritable) == 2
    call.record(X, io.StringIO())
    with pytest.raises(OSError, match="not writable"):
        call(X, unwritable)
