"""Graphs that switch inference mode, under the backends built on AOTAutograd."""

import pytest
import torch

import magneto
from support import assert_same, check

BACKENDS = ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)]


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("dynamic", [False, True])
def test_a_graph_that_is_one_block_gives_inference_tensors(backend, dynamic):
    @torch.inference_mode()
    def fn(x, weight):
        return x[0] * weight.t()[1]

    args = torch.randn(3, 4), torch.randn(4, 3, requires_grad=True)
    check(fn, *args, backend=backend, dynamic=dynamic)
    compiled = magneto.compile(fn, backend=backend, dynamic=dynamic)
    assert [compiled(*args).is_inference() for _ in range(2)] == [True, True]


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_block_inside_a_graph_that_trains(backend):
    def fn(x, weight):
        before = x * weight
        with torch.inference_mode():
            target = (x[0] * weight[1]).sum()
        return (before + target.clone()).sum()

    compiled = magneto.compile(fn, backend=backend, fullgraph=True)
    x, weight = torch.randn(3, 4), torch.randn(3, 4, requires_grad=True)
    for _ in range(3):
        got, want = compiled(x, weight), fn(x, weight)
        assert_same(got, want, loose=True)
        assert_same(*(torch.autograd.grad(each, weight) for each in (got, want)), loose=True)
    assert magneto.stats(compiled).graph_runs == 2


def test_a_block_writes_to_an_inference_tensor():
    def fn(x, total):
        y = x * 2
        with torch.inference_mode():
            total[0] += y.sum()
        return y + 1

    with torch.inference_mode():
        total = torch.zeros(2)
    compiled = magneto.compile(fn, backend="aot_eager", fullgraph=True)
    for _ in range(3):
        compiled(torch.ones(2), total)
    assert total.tolist() == [12.0, 0.0]
    assert magneto.stats(compiled).graph_runs == 2


def test_a_block_inside_a_graph_gives_inference_tensors():
    def fn(x):
        y = x * 2
        with torch.inference_mode():
            return y + 1

    compiled = magneto.compile(fn, backend="aot_eager")
    assert [compiled(torch.ones(2)).is_inference() for _ in range(2)] == [True, True]
