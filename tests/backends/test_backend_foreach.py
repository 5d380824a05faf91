"""Foreach operations whose scalars are in a tensor, as optimizers make them when compiled."""

import copy

import pytest
import torch

import magneto
from support import assert_same, check


@pytest.mark.parametrize("name", ["addcdiv", "addcdiv_", "addcmul", "addcmul_"])
def test_a_tensor_of_scalars(name):
    operation = getattr(torch, f"_foreach_{name}")

    def update(tensors, scalars):
        return operation(tensors, [t.cos() for t in tensors], [t.exp() for t in tensors], -scalars)

    check(update, [torch.randn(3), torch.randn(2, 2)], torch.randn(2), backend="aot_eager")


@pytest.mark.parametrize(
    ("backend", "device"),
    [("aot_eager", "cpu"), pytest.param("inductor", "cuda", marks=pytest.mark.gpu)],
)
def test_a_foreach_optimizer(backend, device):
    def train(model, wrap):
        optimizer = torch.optim.AdamW(model.parameters(), foreach=True)
        step = wrap(optimizer.step)
        for _ in range(5):
            model(torch.ones(4, device=device)).square().sum().backward()
            step()
        return list(model.parameters())

    model = torch.nn.Linear(4, 4, device=device)
    wanted = train(copy.deepcopy(model), lambda step: step)
    assert_same(train(model, magneto.compile(backend=backend)), wanted, loose=True)
    assert magneto.stats().graph_runs >= 3
