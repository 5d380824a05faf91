"""Compares calls with eager, whose control flow runs Dynamo where Magneto's must not."""

import contextlib
import copy
from unittest import mock

import pytest
import torch

import magneto
from support import CountingBackend, assert_same, seed


def backends(*quick):
    """Those that are not named run under `make test-all` only."""
    every = [
        pytest.param(name, marks=() if name in quick else pytest.mark.slow)
        for name in ("eager", "aot_eager", "inductor")
    ]
    return pytest.mark.parametrize("backend", every)


def both_signs(*shape, grad=False):
    """The arguments of two calls."""
    x = torch.rand(shape) + 0.1
    return [(each.requires_grad_(grad),) for each in (x.clone(), -x)]


@contextlib.contextmanager
def without_dynamo():
    with mock.patch("torch.compile", side_effect=AssertionError("Dynamo was reached")):
        yield


def operators_in(gm):
    """The names of the operators that take subgraphs, at any depth."""
    return sorted(
        node.target.name()
        for module in gm.modules()
        for node in module.graph.nodes
        if isinstance(node.target, torch._ops.HigherOrderOperator)
    )


def observe(fn, args, weights):
    args = copy.deepcopy(args)
    seed()
    result = fn(*args)
    flat = torch.utils._pytree.tree_leaves
    tracked = [each for each in flat(result) if getattr(each, "requires_grad", False)]
    sources = [each for each in (*flat(args), *weights) if getattr(each, "requires_grad", False)]
    gradients = ()
    if tracked:
        loss = sum(each.sin().sum() for each in tracked)
        gradients = torch.autograd.grad(loss, sources, allow_unused=True)
    return {"result": result, "args": args, "gradients": gradients, "next": torch.rand(1)}


def agree(fn, *calls, backend="eager", holds=None, recordings=1, weights=(), like=None, **settings):
    """Each call is made twice, in one graph that holds these operators.

    `like` stands for `fn` in eager. It spares the second that Dynamo takes for each operator.
    """
    counter = CountingBackend(backend)
    compiled = magneto.compile(fn, backend=counter, fullgraph=True, **settings)
    torch.compiler.reset()
    wanted = [observe(like or fn, args, weights) for args in calls]
    with without_dynamo():
        for args, want in 2 * list(zip(calls, wanted)):
            assert_same(observe(compiled, args, weights), want, backend == "inductor")
    assert magneto.stats(compiled).recordings == recordings
    assert counter.runs == 2 * len(calls) - recordings
    assert operators_in(counter.graphs[-1]) == holds if holds else operators_in(counter.graphs[-1])
    return counter
