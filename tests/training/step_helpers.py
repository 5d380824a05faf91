"""Trains twice from one seed, eagerly and compiled, and compares all that comes of it."""

import pytest
import torch
from torch import nn

import magneto
from support import assert_same, seed

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


def small_model(device="cpu"):
    layers = nn.Linear(4, 8, bias=False), nn.BatchNorm1d(8), nn.Tanh(), nn.Dropout(0.25)
    return nn.Sequential(*layers, nn.Linear(8, 3)).to(device)


def batch(device="cpu", size=8):
    return torch.randn(size, 4).to(device), torch.randint(3, (size,)).to(device)


def state_of(*owners):
    """Of modules, optimizers, schedulers and scalers, with the gradients of the modules."""
    gradients = [[p.grad for p in m.parameters()] for m in owners if isinstance(m, nn.Module)]
    return [dict(owner.state_dict()) for owner in owners], gradients


def compare(program, backend="eager", tolerance=None, **settings):
    """`program(jit)` trains, and gives what there is to compare. This gives the compiled stats."""
    made = []

    def jit(function):
        made.append(magneto.compile(function, backend=backend, **{"fullgraph": True} | settings))
        return made[-1]

    seed()
    want = program(lambda function: function), torch.rand(1)
    seed()
    got = program(jit), torch.rand(1)
    if tolerance is None:
        assert_same(got, want, loose=backend != "eager")
    else:
        torch.testing.assert_close(_numbers(got), _numbers(want), rtol=tolerance, atol=tolerance)
    return magneto.stats(made[0])


def _numbers(value):
    if isinstance(value, dict):
        return [_numbers(item) for item in value.values()]
    if isinstance(value, (list, tuple)):
        return [_numbers(item) for item in value]
    return value if isinstance(value, (torch.Tensor, float, int)) else None


def assert_one_graph(stats, recordings=1):
    assert (stats.recordings, stats.graph_breaks, stats.native_calls) == (recordings, 0, 0), stats
    assert stats.graph_runs == stats.calls - recordings > 0, stats
