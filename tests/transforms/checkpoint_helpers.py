"""Runs a training call eagerly and compiled, and measures what each holds for its backward."""

import gc
import itertools

import pytest
import torch
from torch.profiler import ProfilerActivity, profile
from torch.utils._pytree import tree_leaves

import magneto
from magneto._torch import ambient
from support import CountingBackend, assert_same, seed

INDUCTOR = pytest.param("inductor", marks=pytest.mark.slow)
BACKENDS = ["eager", "aot_eager", INDUCTOR]


def trained(function, parameters, x):
    """The results, the gradients of their squares, and the next random number."""
    x = x.clone().requires_grad_()
    for parameter in parameters:
        parameter.grad = None
    seed()
    result = function(x)
    leaves = tree_leaves(vars(result) if type(result).__name__ == "Features" else result)
    tracked = [each for each in leaves if getattr(each, "requires_grad", False)]
    if tracked:
        sum(each.float().square().sum() for each in tracked).backward()
    return result, x.grad, [parameter.grad for parameter in parameters], torch.rand(1)


def check_training(function, parameters, backend, sizes=(4, 4, 4), recordings=1, **settings):
    counter, modes = CountingBackend(backend), (ambient.current(), ambient.autocast_details())
    compiled = magneto.compile(function, backend=counter, **settings)
    for size in sizes:
        x, runs = torch.randn(size, 8), counter.runs
        assert_same(trained(compiled, parameters, x), trained(function, parameters, x), loose=True)
    assert counter.runs > runs
    assert (ambient.current(), ambient.autocast_details()) == modes
    assert magneto.stats(compiled).recordings == recordings
    return counter


def memory_of(call):
    """The result, the bytes of tensors that the call leaves behind, and their peak during it."""
    gc.collect()
    gc.disable()
    try:
        with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as watch:
            result = call()
    finally:
        gc.enable()
    events = [each for each in watch.profiler.kineto_results.events() if each.name() == "[memory]"]
    events.sort(key=lambda each: each.start_ns())
    totals = list(itertools.accumulate(each.nbytes() for each in events))
    return result, totals[-1], max(totals)
