"""Compiled autograd and forward-mode AD give eager's gradients."""

import itertools

import pytest
import torch
from around_helpers import compare, every_backend, leaf, taken_gradients
from torch import nn
from torch.autograd import forward_ad

import magneto


class Halved(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x * 2

    @staticmethod
    def backward(ctx, gradient):
        return gradient / 2


class Net(nn.Module):
    def __init__(self, inner=lambda x: x):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Tanh(), nn.Dropout())
        self.head, self.spare, self.inner = nn.Linear(4, 1), nn.Linear(4, 1), inner

    def forward(self, x):
        hidden = self.body(x)
        return self.head(self.inner(hidden * 2)).square().mean(), hidden, self.spare(hidden)


def hooked(x):
    x.register_hook(lambda gradient: gradient.clamp(max=0))
    return x


def is_compiled(model):
    return hasattr(model, "_orig_mod")


@pytest.fixture
def compiled_autograd():
    from torch._dynamo import compiled_autograd

    yield compiled_autograd
    compiled_autograd.reset()
    torch._dynamo.reset()


def combinations():
    for each in itertools.product(
        [magneto, torch],
        ["plain", "watched", "custom", "hooked"],
        ["eager", "aot_eager", "inductor"],
    ):
        marks = [] if each == (magneto, "watched", "aot_eager") else [pytest.mark.slow]
        yield pytest.param(*each, marks=marks)


@pytest.mark.parametrize("front_end, case, backend", list(combinations()))
def test_compiled_autograd(compiled_autograd, front_end, case, backend):
    made = []

    def compiler(gm):
        made.append(front_end.compile(gm, backend="eager"))
        return made[-1]

    def step(model):
        loss, hidden, _ = model(x := leaf(5, 3))
        if case == "watched":
            hidden.register_hook(lambda gradient: gradient.clamp(min=0))
        if is_compiled(model):
            with compiled_autograd._enable(compiler):
                loss.backward()
        else:
            loss.backward()
        return x.grad, taken_gradients(model)

    inner = {"custom": [Halved.apply], "hooked": [hooked]}.get(case, [])
    compare(lambda: Net(*inner), step, backend, steps=4)
    assert made and (front_end is torch or magneto.stats(made[-1]).replays > 0)


@pytest.mark.slow
@every_backend
def test_compiled_autograd_switched_on_in_torchs_config(compiled_autograd, backend):
    from torch._dynamo.utils import counters

    def step(model):
        loss = model(x := leaf(5, 3))[0]
        with torch._dynamo.config.patch(compiled_autograd=is_compiled(model)):
            torch.compile(lambda: loss.backward(), backend="eager")()
        return x.grad, taken_gradients(model)

    before = counters["compiled_autograd"]["captures"]
    compare(Net, step, backend)
    assert counters["compiled_autograd"]["captures"] > before


@every_backend
def test_a_whole_step_under_compiled_autograd(compiled_autograd, backend):
    def fn(x):
        x.sin().square().sum().backward()

    def step(call):
        with compiled_autograd._enable(lambda gm: gm):
            call(x := leaf(3))
        return x.grad

    compare(lambda: fn, step, backend)


@every_backend
def test_dual_tensors_made_outside(backend):
    def step(model):
        x = leaf(5, 3)
        with forward_ad.dual_level():
            loss, hidden, _ = model(forward_ad.make_dual(x, torch.randn(5, 3)))
            slopes = [forward_ad.unpack_dual(each).tangent for each in (loss, hidden)]
            assert forward_ad.unpack_dual(model(x)[0]).tangent is None
        (slopes[0] + model(x)[0]).backward()
        return slopes, x.grad, taken_gradients(model)

    compare(Net, step, backend, recordings=2, graphs=2)


@every_backend
def test_dual_tensors_made_inside(backend):
    def fn(x, weight):
        with forward_ad.dual_level():
            y = (forward_ad.make_dual(x, torch.ones_like(x)) @ weight).tanh()
            return tuple(forward_ad.unpack_dual(y))

    def step(call):
        y, slope = call(x := leaf(2, 3), weight := leaf(3, 3))
        (y * slope).sum().backward()
        return y, slope, x.grad, weight.grad

    compare(lambda: fn, step, backend, graphs=None, fullgraph=False)
