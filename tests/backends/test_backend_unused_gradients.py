"""Weights that the loss does not depend on get no gradient, as in eager."""

import pytest
import torch

import magneto
from support import assert_same


def two_heads(x, trunk, first, second):
    hidden = (x @ trunk).relu()
    return hidden @ first, (hidden @ second).tanh()


def written_through_a_view(x, trunk, first, second):
    hidden = x @ trunk
    hidden[0].add_(second[0])
    return hidden * 2, first.sin()


def assigned(x, trunk, first, second):
    hidden = x @ trunk
    hidden[0] = second[0]
    return hidden * 2, first.sin()


def augmented(x, trunk, first, second):
    hidden = x @ trunk
    row = hidden[0]
    row += second[0]
    return hidden * 2, first.sin()


def written_in_place(x, trunk, first, second):
    return (x @ trunk).sin(), (x @ second).sin().mul_(2)


def detached_or_measured(x, trunk, first, second):
    hidden = x @ second
    return x @ trunk * hidden.detach() * first.sum(0).size(0), hidden @ first


@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)])
@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize(
    "fn",
    [
        two_heads,
        written_through_a_view,
        assigned,
        augmented,
        written_in_place,
        detached_or_measured,
    ],
)
def test_only_the_weights_of_used_results_get_gradients(fn, dynamic, backend):
    x, weights = torch.randn(2, 3), [torch.nn.Parameter(torch.randn(3, 3)) for _ in range(3)]

    def gradients(call, used):
        results = call(x, *weights)
        loss = sum(results[index].sum() for index in used)
        return torch.autograd.grad(loss, weights, allow_unused=True)

    compiled = magneto.compile(fn, backend=backend, dynamic=dynamic, fullgraph=True)
    uses = [(0,), (0,), (0, 1), (1,)]
    for used in uses:
        assert_same(gradients(compiled, used), gradients(fn, used), loose=True)
    assert magneto.stats(compiled).graph_runs == len(uses) - 1


def test_a_weight_that_only_feeds_a_written_input():
    def fn(state, first, second):
        state.add_(second.sin())
        return first.sin().sum()

    compiled = magneto.compile(fn, backend="aot_eager", fullgraph=True)
    weights = [torch.nn.Parameter(torch.randn(3)) for _ in range(2)]
    for _ in range(3):
        loss = compiled(state := torch.zeros(3), *weights)
        for root, used in ((loss, 0), (state.sum(), 1)):
            found = torch.autograd.grad(root, weights, retain_graph=True, allow_unused=True)
            assert_same(found[used], weights[used].detach().cos())
            assert found[1 - used] is None
    assert magneto.stats(compiled).graph_runs == 2
