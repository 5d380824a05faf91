"""The edges of what research code does: other values, shared storage and made-up names."""

import math
import sys
import warnings

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import magneto
from support import CountingBackend, assert_same, check

BACKENDS = ["eager", "aot_eager", pytest.param("inductor", marks=pytest.mark.slow)]
ARITHMETIC = {
    "inverse": lambda v: 1 / v,
    "square": lambda v: v**2,
    "root": lambda v: v**0.5,
    "sqrt": math.sqrt,
    "log": math.log,
    "exp": math.exp,
    "int": int,
    "round": round,
    "floor": math.floor,
    "abs": abs,
}


def outcome(call, *args):
    try:
        return call(*args)
    except (ArithmeticError, ValueError) as error:
        return error


@pytest.mark.parametrize(
    "backend", ["eager", pytest.param("aot_eager", marks=pytest.mark.slow), BACKENDS[-1]]
)
@pytest.mark.parametrize("name", ARITHMETIC)
def test_arithmetic_on_an_item_raises_as_in_eager(name, backend):
    def fn(x):
        number = ARITHMETIC[name](x.sum().item())
        return x * number, number

    counter = CountingBackend(backend)
    compiled = magneto.compile(fn, backend=counter)
    for value in (2.5, 3.5, 0.25, 0.0, -2.5, 1e3, math.inf, math.nan, 6.5):
        x = torch.tensor([value])
        assert_same(outcome(compiled, x), outcome(fn, x), loose=True)
    assert counter.runs >= 3
    assert backend != "eager" or magneto.stats(compiled).recordings == len(counter.graphs) == 1


SCALE = 3


def test_eval_sees_variables_and_globals():
    def outer(x):
        shift = x + 1

        def inner(y):
            return eval(" y * SCALE + " + "shift") + shift

        return inner(x) + eval("torch.relu")(x)

    check(outer, torch.randn(3))


@pytest.mark.skipif(sys.version_info >= (3, 13), reason="each locals() is a snapshot")
def test_names_stored_in_locals_are_found_again():
    def named(x):
        for index in range(2):
            locals()[f"x{index}"] = x * index
        return locals()["x1"] + eval("x0")

    check(lambda x: named(x + 1) * 2, torch.randn(3), graphs=None)


@pytest.mark.filterwarnings("ignore")
def test_a_leaf_over_a_view_shares_with_a_base_that_is_still_held():
    def fn(x):
        base = x * 2
        leaf = nn.Parameter(base.view(-1))
        base.add_(1)
        return leaf * 1

    check(fn, torch.randn(2, 2), graphs=None)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("thaw", [False, True])
def test_freezing_holds_only_while_it_lasts(backend, thaw):
    def fn(x, weight):
        before = x * weight
        weight.requires_grad = False
        during = before * weight.exp()
        weight.requires_grad_(thaw)
        return during + weight * 3

    def observe(call):
        x, weight = (torch.full((2,), value, requires_grad=True) for value in (2.0, 0.5))
        (y := call(x, weight)).sum().backward()
        return y, x.grad, weight, weight.grad

    counter = CountingBackend(backend)
    compiled = magneto.compile(fn, backend=counter, fullgraph=True)
    for _ in range(3):
        assert_same(observe(compiled), observe(fn), loose=True)
    assert counter.runs == 2


@pytest.mark.parametrize("use_reentrant", [None, True, False])
def test_checkpoint_without_gradients_is_a_call_that_still_warns(use_reentrant):
    def fn(x):
        return checkpoint(torch.sin, x + 1, use_reentrant=use_reentrant)

    def observe(call):
        with torch.no_grad(), warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            return call(torch.ones(2)), [str(each.message) for each in caught]

    counter = CountingBackend()
    compiled = magneto.compile(fn, backend=counter, fullgraph=True)
    want = observe(fn)
    for _ in range(3):
        assert_same(observe(compiled), want)
    assert counter.runs == 2


def test_known_difference_ndindex_gives_a_product():
    compiled = magneto.compile(lambda: np.ndindex(2, 1), backend="eager", fullgraph=True)
    for _ in range(2):
        assert not isinstance(indices := compiled(), np.ndindex)
        assert list(indices) == [(0, 0), (1, 0)]


def slope_of_an_intermediate(x):
    hidden = x * 2
    return torch.autograd.grad(hidden.sin().sum(), [hidden], create_graph=True)[0]


def slope_at_a_random_point(x):
    return torch.autograd.grad((x + torch.rand(2)).sin().sum(), x, create_graph=True)[0]


def hook_after_a_use(x):
    hidden = x * 2
    result = hidden.sin()
    hidden.register_hook(lambda grad: -grad)
    return result


@pytest.mark.parametrize(
    "fn", [slope_of_an_intermediate, slope_at_a_random_point, hook_after_a_use]
)
def test_autograd_reaches_inside_the_graph_that_it_ends(fn):
    def observe(call):
        torch.manual_seed(0)
        x = torch.ones(2, requires_grad=True)
        return torch.autograd.grad(call(x).square().sum(), x)

    compiled = magneto.compile(fn, backend="aot_eager")
    for _ in range(3):
        assert_same(observe(compiled), observe(fn))
    assert magneto.stats(compiled).graph_runs == 2


def test_a_graph_that_autograd_reaches_into_runs_uncompiled():
    def fn(x):
        hidden = x * 2
        hidden.sin().sum().backward(inputs=[hidden])

    counter = CountingBackend()
    compiled = magneto.compile(fn, backend=counter)
    for _ in range(2):
        compiled(torch.ones(2, requires_grad=True))
    assert (magneto.stats(compiled).graph_runs, counter.graphs) == (1, [])
