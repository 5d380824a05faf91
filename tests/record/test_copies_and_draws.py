"""`copy` of tensors, choices from `random`, `methodcaller` and `dir`, all with no break."""

import copy
import math
import operator
import pickle
import random

import pytest
import torch

import magneto
from support import CountingBackend, assert_same, check, seed

BACKENDS = ["eager", "aot_eager"]


def agree(fn, make_calls, backend="eager", **settings):
    """Compares a series of calls, and what they leave of their arguments and of `random`."""
    counter = CountingBackend(backend)
    compiled = magneto.compile(fn, backend=counter, **settings)

    def observe(call):
        seed()
        return [(call(*args), args) for args in make_calls()], random.random()

    assert_same(observe(compiled), observe(fn))
    assert counter.runs
    return magneto.stats(compiled)


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_shallow_copy_shares_the_storage(backend):
    def fn(x):
        twin = copy.copy(x)
        twin.add_(1)
        return twin is x, x * 2, copy.copy(x.t()) + 1

    check(fn, torch.randn(2, 3), backend=backend, fullgraph=True)


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_shallow_copy_is_a_leaf_of_its_own(backend):
    compiled = magneto.compile(lambda x: (twin := copy.copy(x), twin * 3), backend=backend)
    for _ in range(3):
        x = torch.ones(2, requires_grad=True)
        twin, y = compiled(x)
        y.sum().backward()
        assert x.grad is None and twin.grad.tolist() == [3, 3]
        assert twin.data_ptr() == x.data_ptr()
    assert (magneto.stats(compiled).recordings, magneto.stats(compiled).graph_breaks) == (1, 0)


def test_attributes_and_pickling_are_left_to_torch():
    def calls():
        tagged = torch.ones(2)
        tagged.tag = 5
        return [(torch.ones(2),), (torch.ones(2),), (tagged,), (tagged,)]

    agree(lambda x: x * getattr(copy.copy(x), "tag", 2), calls)
    agree(lambda x: pickle.loads(pickle.dumps(x + 1)).add_(1), calls)


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_deep_copy_of_containers(backend):
    def fn(x, y):
        first, again, rest = copy.deepcopy([x, x, {"y": y, "more": (x * 2, 1)}])
        first.add_(1)
        return first is again, again, rest, x + y

    check(fn, torch.randn(3), torch.randn(3), backend=backend, fullgraph=True)


def test_a_deep_copy_serves_any_size():
    def calls():
        return [(torch.ones(n, 2), torch.ones(n)) for n in range(2, 8)]

    assert agree(lambda *xs: copy.deepcopy(xs)[0] + 1, calls, fullgraph=True).recordings == 2


def copied_together(x, y):
    return copy.deepcopy([x, y])


def copied_with_one_memo(x, y):
    memo = {}
    return copy.deepcopy(x, memo), copy.deepcopy(y, memo)


@pytest.mark.parametrize("copier", [copied_together, copied_with_one_memo])
def test_deep_copies_share_a_storage_if_their_originals_do(copier):
    def fn(x, y):
        first, second = copier(x, y[:])
        first.add_(1)
        return second * 2

    def calls():
        x, y = torch.zeros(3), torch.zeros(3)
        return [(x, y), (x, y), (x, x[:]), (x, x), (x, y), (x, x[:])]

    agree(fn, calls)


def shuffled(x, options):
    random.shuffle(options)
    return x * options[0] - options[-1]


DRAWS = {
    "choice": lambda x, options: x + random.choice(options) * random.choice((1, 2, 3)),
    "choices": lambda x, options: x * torch.tensor(random.choices(options, [5, 1, 2], k=3)),
    "cumulative": lambda x, options: x * random.choices(options, cum_weights=(1, 2, 4))[0],
    "sample": lambda x, options: x[:, random.sample(range(3), 2)] + 1,
    "counts": lambda x, options: (
        torch.tensor(random.sample(options, counts=[2, 1, 2], k=2)) + x[0, 0]
    ),
    "turns": lambda x, options: x.roll(random.choice([-1, 1, 2]), 1),
    "text": lambda x, options: (x + 1, random.choice("abc"), random.choice(["up", "down"])),
    "shuffle": shuffled,
    "variates": lambda x, options: x * random.vonmisesvariate(0, 2) + random.paretovariate(3),
    "more": lambda x, options: x * random.weibullvariate(1, 2) + random.betavariate(1, 2),
}


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("name", DRAWS)
def test_choices_are_made_anew_on_each_call(name, backend):
    def calls():
        return [(torch.randn(2, 3), [0.5, 1.5 + n, -2.0]) for n in range(12)]

    assert agree(DRAWS[name], calls, backend, fullgraph=True).recordings == 1


def test_choices_that_python_depends_on_break():
    def fn(x, options):
        scale = {"a": 1, "b": 2}[random.choice("ab")]
        return random.choice([torch.sin, torch.cos])(x) * scale * random.choice(options)

    stats = agree(fn, lambda: [(torch.randn(3), [1, 2.5]) for _ in range(12)])
    assert stats.graph_breaks


def test_a_choice_from_nothing_raises():
    def fn(x, options):
        try:
            return x * random.choice(options)
        except IndexError:
            return x - 1

    agree(fn, lambda: [(torch.ones(2), options) for options in ([1, 2], [3, 4], [], [5], [])])


def test_methodcaller_with_keywords():
    def fn(x, outside):
        made = operator.methodcaller("sum", 0, keepdim=True)
        return made(x), outside(x), operator.methodcaller("add", other=x)(x)

    by_rows = operator.methodcaller("mean", dim=1)
    check(lambda x: fn(x, by_rows), torch.randn(2, 3), fullgraph=True)
    callers = [operator.methodcaller("mean", dim=dim) for dim in (0, 0, 1)]
    callers += [operator.methodcaller("sum", dim=1), operator.methodcaller("sum")]
    compiled = magneto.compile(fn, backend="eager", fullgraph=True)
    for caller in callers:
        assert_same(compiled(x := torch.randn(2, 3), caller), fn(x, caller))


def test_dir_follows_changes():
    class Options:
        depth = 1

    def fn(x, options, layer):
        options.seen = True
        return x + 1, dir(options), dir(Options), dir(math), dir(layer)

    counter = CountingBackend()
    compiled = magneto.compile(fn, backend=counter, fullgraph=True)
    args = torch.ones(1), Options(), torch.nn.Linear(1, 1)
    for owner in (args[1], Options, args[2]):
        for _ in range(3):
            assert_same(compiled(*args), fn(*args))
        owner.added = 1
    assert_same(compiled(*args), fn(*args))
    assert counter.runs >= 5
