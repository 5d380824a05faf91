"""Runs eager training code around a plain model and around a compiled one."""

import copy

import pytest
import torch

import magneto
from support import CountingBackend, assert_same

INDUCTOR = pytest.param("inductor", marks=pytest.mark.slow)
every_backend = pytest.mark.parametrize("backend", ["eager", "aot_eager", INDUCTOR])
aot_backends = pytest.mark.parametrize("backend", ["aot_eager", INDUCTOR])


def compare(make, step, backend, steps=3, recordings=1, graphs=1, **settings):
    """`step` takes the model from `make`, and gives what it saw. Returns the compiled model."""
    counter = backend if backend == "inductor" else CountingBackend(backend)
    settings.setdefault("fullgraph", True)
    seen = []
    for is_compiled in (False, True):
        torch.manual_seed(0)
        model = make()
        if is_compiled:
            model = magneto.compile(model, backend=counter, **settings)
        seen.append([copy.deepcopy(_detached([step(model), torch.rand(1)])) for _ in range(steps)])
    assert_same(seen[1], seen[0], loose=backend == "inductor")
    counts = magneto.stats(model)
    assert counts.recordings == recordings and counts.graph_runs >= steps - recordings > 0
    if backend != "inductor":
        assert graphs in (None, len(counter.graphs)) and counter.runs >= steps - recordings
    return model


def _detached(value):
    if isinstance(value, dict):
        return {key: _detached(item) for key, item in value.items()}
    if isinstance(value, (list, tuple)):
        return [_detached(item) for item in value]
    return value.detach().clone() if isinstance(value, torch.Tensor) else value


def taken_gradients(model):
    gradients = [parameter.grad for parameter in model.parameters()]
    model.zero_grad()
    return gradients


def leaf(*shape):
    return torch.randn(*shape, requires_grad=True)
