"""Gradients of gradients, through graphs that draw, write and return views."""

import pytest
import torch
from around_helpers import aot_backends, compare, every_backend, leaf, taken_gradients
from torch import nn
from torch.autograd import grad

import magneto
from magneto._backends import reruns as rerun_module


def critic(wrap=lambda layer: layer):
    return nn.Sequential(
        wrap(nn.Linear(4, 6)),
        nn.BatchNorm1d(6),
        nn.LeakyReLU(0.2, inplace=True),
        nn.Dropout(0.3),
        wrap(nn.Linear(6, 6)),
        nn.Tanh(),
        nn.Linear(6, 1),
    )


def penalised_step(model):
    """Later calls change the statistics and the generator before the penalty is taken."""
    mixed = leaf(5, 4)
    score = model(mixed)
    loss = model(leaf(5, 4)).mean() - model(leaf(5, 4)).mean()
    (slope,) = grad(score.sum(), mixed, create_graph=True)
    (loss + (slope.norm(dim=1) - 1).square().mean()).backward()
    return slope, taken_gradients(model), model.state_dict()


@every_backend
@pytest.mark.parametrize(
    "make", [critic, lambda: critic(nn.utils.parametrizations.spectral_norm)], ids=["plain", "sn"]
)
def test_a_gradient_penalty_with_dropout_and_batch_norm(make, backend):
    compare(make, penalised_step, backend)


@aot_backends
def test_an_ordinary_step_runs_nothing_again(backend, reruns):
    def step(model):
        loss = model(leaf(5, 4)).square().sum()
        loss.backward(retain_graph=True)
        found = grad(loss, list(model.parameters())[-2:])
        return found, taken_gradients(model), model.state_dict()

    compare(critic, step, backend)
    assert reruns.call_count == 0


@aot_backends
def test_a_compiled_call_leaves_the_backward_of_an_earlier_one_whole(backend):
    def step(model):
        loss = model(leaf(5, 4)).sum()
        with torch.no_grad():
            for _ in range(2):
                model(torch.randn(5, 4))
        (loss + model(leaf(5, 4)).sum()).backward()
        return taken_gradients(model), model.state_dict(), model[1].running_mean._version

    compare(critic, step, backend, recordings=2, graphs=2)


def pieces(x):
    whole = x.exp() * x
    return whole[0], whole[1:].t()


def whole_and_part(x):
    whole = x.exp() * x
    return whole, whole[1], x[0]


def written(x):
    return x.mul_(x.clone().sin()).cos(), x


def only_written(x):
    x[0].sigmoid_()
    return (x,)


@aot_backends
@pytest.mark.parametrize("fn", [pieces, whole_and_part, written, only_written])
@pytest.mark.parametrize("given", [lambda x: x * 2, lambda x: (x * 2)[1:]], ids=["whole", "view"])
def test_views_and_written_inputs_to_the_third_order(fn, given, backend):
    def step(call):
        x = leaf(3, 2)
        found = [sum(result.sin().sum() for result in call(given(x * 0.2)))]
        for _ in range(3):
            found += grad(found[-1].square().sum(), x, create_graph=True)
        return found

    compare(lambda: fn, step, backend)


def test_under_autocast_and_with_sizes_that_vary():
    sizes = iter([3, 4, 5, 6] * 2)

    def step(model):
        x = leaf(next(sizes), 4)
        with torch.autocast("cpu", torch.bfloat16):
            score = model(x)
        grad(score.sum(), x, create_graph=True)[0].square().sum().backward()
        return taken_gradients(model)

    compare(critic, step, "aot_eager", steps=4, dynamic=True)


def refuses(compiled, args, cause, meanwhile=lambda: None):
    x = torch.ones(2, requires_grad=True)
    loss = [compiled(x, *args) for _ in range(2)][1]
    meanwhile()
    (slope,) = grad(loss, x, create_graph=True)
    torch.testing.assert_close(slope, x.exp())
    with pytest.raises(RuntimeError, match=f"double backward.*{cause}"):
        slope.sum().backward()


def test_double_backward_raises_if_the_graph_cannot_run_again(monkeypatch):
    shift = torch.zeros(2)
    compiled = magneto.compile(lambda x, shift: (x + shift).exp().sum(), backend="aot_eager")
    refuses(compiled, [shift], "modified by an inplace operation", lambda: shift.add_(1))

    monkeypatch.setattr(rerun_module, "MAX_COPIED_BYTES", 4)
    compiled = magneto.compile(lambda x, log: (x + log.zero_()).exp().sum(), backend="aot_eager")
    refuses(compiled, [shift], "writes to inputs of more than")


@pytest.mark.slow
def test_double_backward_raises_with_inductors_own_random_numbers():
    compiled = magneto.compile(
        lambda x: (x + torch.rand(2).floor()).exp().sum(), options={"fallback_random": False}
    )
    refuses(compiled, [], "fallback_random")


@pytest.mark.gpu
@pytest.mark.parametrize("mode", ["default", "reduce-overhead"])
def test_a_gradient_penalty_on_a_gpu(mode):
    def step(model):
        mixed = torch.randn(5, 4, device="cuda", requires_grad=True)
        (slope,) = grad(model(mixed).sum(), mixed, create_graph=True)
        slope.square().sum().backward()
        return taken_gradients(model), model.state_dict(), torch.rand(1, device="cuda")

    compare(lambda: critic().cuda(), step, "inductor", steps=5, mode=mode)
