"""An `autograd.Function` under a `backward()` that is in the same graph."""

import pytest
import torch
from step_helpers import DEVICES, assert_one_graph, batch, compare, state_of
from torch import nn

import magneto

log = []


class Rounded(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x.round()

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx, grad):
        (x,) = ctx.saved_tensors
        grad[x.abs() > 1] = 0
        return grad


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, strength):
        ctx.strength = strength
        return x.view_as(x)

    @staticmethod
    def backward(ctx, grad):
        return -ctx.strength * grad, None


class Largest(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, bias):
        values, ctx.indices = x.max(1, keepdim=True)
        ctx.shape = x.shape
        ctx.mark_non_differentiable(copy := ctx.indices.clone())
        return values + bias, copy

    @staticmethod
    def backward(ctx, grad, _):
        spread = grad.new_zeros(ctx.shape).scatter(1, ctx.indices, grad.sum(1, keepdim=True))
        return spread, grad.sum(0) if ctx.needs_input_grad[1] else None


class Logged(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x * 2

    @staticmethod
    def backward(ctx, grad):
        log.append(len(log))
        return grad * len(log)


def training(sizes=(8,) * 6, device="cpu"):
    def program(jit):
        first, second = nn.Linear(4, 6).to(device), nn.Linear(6, 2).to(device)
        first, second = first.double(), second.double()
        opt = torch.optim.SGD([*first.parameters(), *second.parameters()], 0.1)

        def step(x, strength):
            hidden = Reversed.apply(Rounded.apply(first(x)) * 1.5, strength)
            best, where = Largest.apply(second(hidden), second.bias)
            (loss := best.sin().sum()).backward()
            opt.step()
            opt.zero_grad()
            return loss, where

        step = jit(step)
        seen = [step(batch(device, n)[0].double(), 1 / (1 + at)) for at, n in enumerate(sizes)]
        return seen, state_of(first, second)

    return program


@pytest.mark.parametrize("backend", ["eager", "aot_eager"])
@pytest.mark.parametrize("sizes", [(8,) * 12, range(3, 15)])
def test_backwards_are_traced_into_the_step(backend, sizes):
    assert_one_graph(compare(training(sizes), backend), recordings=2)


@pytest.mark.parametrize("device", DEVICES)
def test_inductor_compiles_them(device):
    assert_one_graph(compare(training(device=device), "inductor"), recordings=2)


def test_a_gradient_that_is_a_tensor_from_outside_is_copied():
    class Fixed(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, slope):
            ctx.slope = slope
            return x.sum()

        @staticmethod
        def backward(ctx, grad):
            return ctx.slope, None

    def program(jit):
        step, seen = jit(lambda x, slope: Fixed.apply(x, slope).backward()), []
        for _ in range(3):
            step(x := torch.ones(2, requires_grad=True), slope := torch.randn(2))
            seen.append((x.grad.zero_(), slope))
        return seen

    assert_one_graph(compare(program))


@pytest.mark.parametrize("backend", ["eager", "aot_eager"])
def test_a_backward_with_effects_is_a_break(backend):
    def step(x):
        log.append("before")
        Logged.apply(x).sum().backward()
        return len(log)

    def program(jit):
        log.clear()
        compiled, x = jit(step), torch.ones(2, requires_grad=True)
        return [compiled(x) for _ in range(4)], x.grad, list(log)

    stats = compare(program, backend, fullgraph=False)
    assert stats.graph_breaks
    assert stats.graph_runs == 2
    with pytest.raises(magneto.GraphBreakError, match=r"(?s)custom autograd.Function.*log.append"):
        magneto.compile(step, backend=backend, fullgraph=True)(torch.ones(2, requires_grad=True))
