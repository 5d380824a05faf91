"""Dropout and its like draw eager's numbers, also where torch's compilers would not."""

from functools import partial

import pytest
import torch
from around_helpers import aot_backends, compare, every_backend, taken_gradients
from step_helpers import DEVICES, assert_one_graph, state_of
from step_helpers import compare as compare_steps
from torch import nn
from torch.nn import functional as F

import magneto
from support import check

KINDS = {
    "lstm": nn.LSTM,
    "projected": partial(nn.LSTM, proj_size=2, bidirectional=True, batch_first=True),
    "gru": partial(nn.GRU, bidirectional=True),
    "relu": partial(nn.RNN, nonlinearity="relu", bias=False, batch_first=True),
}


@pytest.mark.filterwarnings("ignore:LSTM with projections")
@pytest.mark.parametrize("kind", KINDS)
@every_backend
def test_dropout_between_recurrent_layers(backend, kind):
    def step(model):
        output, state = model(torch.randn(2, 3, 4))
        output.square().sum().backward()
        return output, output.stride(), state, taken_gradients(model)

    compare(lambda: KINDS[kind](4, 5, 3, dropout=0.4), step, backend)


@pytest.mark.parametrize("device", DEVICES)
def test_a_whole_recurrent_step_and_then_evaluation(device):
    def program(jit):
        model = nn.LSTM(4, 5, 2, dropout=0.4, batch_first=True).to(device)
        opt = torch.optim.SGD(model.parameters(), 0.1)

        def step(x):
            loss = model(x)[0].square().mean()
            if model.training:
                loss.backward()
                opt.step()
                opt.zero_grad()
            return loss.detach()

        step, losses = jit(step), []
        for index in range(6):
            model.train(index < 4)
            losses.append(step(torch.randn(3, 2, 4).to(device)))
        return losses, state_of(model)

    assert_one_graph(compare_steps(program, "aot_eager"), recordings=2)


@pytest.mark.parametrize("function", [torch.gru, torch.ops.aten.gru, torch.ops.aten.gru.input])
def test_a_recurrent_operator_that_is_called_directly(function):
    def recur(x, weights):
        options = {"dropout": 0.4, "train": True, "bidirectional": False, "batch_first": False}
        return function(x, torch.zeros(2, 2, 5), weights, True, 2, **options)

    weights = [each.detach() for each in nn.GRU(4, 5, 2).parameters()]
    check(recur, torch.randn(3, 2, 4), weights, backend="aot_eager", fullgraph=True)


DRAWS = {
    "permuted": lambda x: F.dropout(x.permute(1, 2, 0), 0.3),
    "permuted in place": lambda x: F.dropout((x * 2).permute(1, 2, 0), 0.3, inplace=True),
    "permuted alpha": lambda x: F.alpha_dropout(x.permute(2, 0, 1), 0.3, True),
    "permuted mask": lambda x: x.mT * torch.empty_like(x.mT).bernoulli_(),
    "everything": lambda x: F.dropout(x, 1.0) + F.dropout(x, 0.5),
    "gaps": lambda x: x[:, ::2] * torch.empty_like(x)[:, ::2].normal_(),
}


@pytest.mark.parametrize("draw", DRAWS)
@aot_backends
def test_unusual_layouts_and_rates(backend, draw):
    def program(jit):
        compiled, seen = jit(DRAWS[draw]), []
        for rows in (3, 3, 5, 7):
            result = compiled(x := torch.randn(rows, 4, 6, requires_grad=True))
            result.square().sum().backward()
            seen.append((result, x.grad))
        return seen

    assert_one_graph(compare_steps(program, backend), recordings=2)


@pytest.mark.parametrize("p, training", [(0.0, True), (0.5, False)])
@every_backend
def test_dropout_that_drops_nothing_gives_its_input(backend, p, training):
    def spread(x):
        row = (y := x @ x.T)[0]
        kept = F.dropout(y, p, training)
        kept.add_(1)
        return y.detach(), row, row * 2, kept

    def outcome(function):
        x = torch.arange(6.0).view(2, 3).requires_grad_()
        detached, row, doubled, kept = function(x)
        (row.sum() + doubled.sum() + kept.sum()).backward()
        return row, doubled, kept, x.grad, detached.data_ptr() == row.data_ptr() == kept.data_ptr()

    compiled = magneto.compile(spread, backend=backend, fullgraph=True)
    for _ in range(2):
        torch.testing.assert_close(outcome(compiled), outcome(spread))
    assert magneto.stats(compiled).graph_runs == 1
