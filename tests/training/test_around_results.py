"""Hooks, `retain_grad` and `autograd.grad` on results that the graph itself goes on to use."""

import gc
import weakref

import pytest
import torch
import torch.nn.functional as F
from around_helpers import aot_backends, compare, every_backend, leaf, taken_gradients
from torch import nn
from torch.autograd import grad

import magneto


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList(nn.Linear(4, 4) for _ in range(3))
        self.norm, self.head = nn.BatchNorm1d(4), nn.Linear(4, 4)
        self.head.weight = self.blocks[0].weight

    def forward(self, x):
        states = []
        for block in self.blocks:
            states.append(x := x + F.dropout(self.norm(block(x)), 0.2).tanh())
        return self.head(x + states[0]).square().mean(), states


def observes(loss, states, model):
    seen = []
    for at, state in enumerate(states):
        state.register_hook(lambda gradient, at=at: seen.append((at, gradient)))
    del states[:], state
    loss.backward()
    return seen


def clips(loss, states, model):
    for state in states[:2]:
        state.register_hook(lambda gradient: gradient.clamp(-0.1, 0.1))
    (loss + states[1].sum() + states[2].mean()).backward()


def retains(loss, states, model):
    for state in states:
        state.retain_grad()
    loss.backward(retain_graph=True)
    states[1].sum().backward()
    return [state.grad for state in states]


def asks(loss, states, model):
    alone = grad(loss, states[1], retain_graph=True)
    mixed = grad(loss, [states[0], model.head.bias, model.head.weight], retain_graph=True)
    between = grad(states[1].sum(), states[::2], retain_graph=True, allow_unused=True)
    loss.backward(inputs=[states[2], model.norm.weight])
    return alone, mixed, between, states[2].grad


def penalises(loss, states, model):
    (slope,) = grad(loss, states[1], create_graph=True)
    (loss + slope.square().sum()).backward()


def hooks_the_node(loss, states, model):
    states[0].grad_fn.register_prehook(lambda gradients: (-gradients[0],))
    loss.backward()


@every_backend
def test_a_result_gets_the_gradient_from_other_results_of_its_graph(backend):
    uses = [observes, clips, retains, asks, penalises, hooks_the_node]

    def step(model):
        return [
            (
                use(*model(x := leaf(5, 4)), model),
                x.grad,
                taken_gradients(model),
                model.state_dict(),
            )
            for use in uses
        ]

    compare(Net, step, backend, steps=2)


@aot_backends
def test_results_that_nobody_watches_have_the_compiled_backward(backend, reruns):
    def step(model):
        loss, states = model(leaf(5, 4))
        loss.register_hook(lambda gradient: gradient * 2)
        states[0].register_hook(print).remove()
        found = grad(loss, model.head.weight, retain_graph=True)
        (loss + states[1].sum()).backward()
        return found, taken_gradients(model)

    compare(Net, step, backend)
    assert reruns.call_count == 0


@every_backend
def test_grad_cam(backend):
    kept = {}

    def make():
        layers = nn.Conv2d(1, 2, 3), nn.ReLU(inplace=True), nn.Flatten(), nn.Linear(8, 3)
        for at in (0, 2):
            layers[at].register_forward_hook(lambda _, args, y, at=at: kept.update({at: y}))
        return nn.Sequential(*layers)

    def step(model):
        score = model(torch.randn(2, 1, 4, 4))[:, 1].sum()
        maps = [grad(score, kept[at], retain_graph=True) for at in (0, 2)]
        kept[2].register_hook(lambda gradient: gradient.relu())
        kept[0].retain_grad()
        (score + kept[2].square().sum()).backward()
        return maps, kept.pop(0).grad, kept.clear(), taken_gradients(model)

    compare(make, step, backend)


def view_of_the_input(x):
    flat = x.flatten()
    return flat, flat.sin().sum() + x.sum()


def view_of_a_hidden_tensor(x):
    y = x.exp()
    row = y[0]
    return row, (row * y).sum(), y[1]


def twice(x):
    y = x.exp()
    return y, y.sin().sum(), y.contiguous()


def piece(x):
    first, second = x.exp().unbind()
    return first, (first * second).sum(), second


@aot_backends
@pytest.mark.parametrize("fn", [view_of_the_input, view_of_a_hidden_tensor, twice, piece])
def test_a_watched_result_that_shares_memory(fn, backend):
    def step(call):
        watched, loss, *others = call(x := leaf(2, 2))
        alone = grad(loss, watched, retain_graph=True)
        watched.register_hook(lambda gradient: gradient.square())
        sum(each.sum() for each in (loss, watched, *others)).backward()
        return alone, x.grad

    compare(lambda: fn, step, backend)


@aot_backends
def test_results_can_be_written_and_stay_aliases(backend):
    def fn(x):
        y = x * 2
        return y, y[0], y.sum()

    def step(call):
        y, row, total = call(x := leaf(2, 2))
        row.mul_(x[1])
        y.add_(x)
        (y.square().sum() + row.sum() + total.mul_(3)).backward()
        return y, row, row._base is y, x.grad

    compare(lambda: fn, step, backend)


def test_a_hook_on_an_unused_result_is_not_called():
    def step(call):
        used, unused = call(x := leaf(2))
        unused.register_hook(lambda gradient: 1 / 0)
        used.sum().backward()
        return x.grad

    compare(lambda: lambda x: (x.sin(), x.cos()), step, "aot_eager")


def test_a_custom_backward_runs_once_though_results_are_watched():
    calls = []

    class Counted(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x * 2

        @staticmethod
        def backward(ctx, gradient):
            calls.append(gradient)
            return gradient.sign()

    def fn(x):
        hidden = x.sin()
        return hidden, Counted.apply(hidden).square().sum()

    def step(call):
        calls.clear()
        hidden, loss = call(x := leaf(2))
        hidden.retain_grad()
        loss.backward()
        return calls, hidden.grad, x.grad

    compare(lambda: fn, step, "aot_eager")


@pytest.mark.parametrize("ending", ["dropped", "backward", "watched"])
def test_nothing_is_left_for_the_collector(ending):
    compiled = magneto.compile(Net(), backend="aot_eager")
    compiled(leaf(5, 4))
    gc.disable()
    try:
        loss, states = compiled(x := leaf(5, 4))
        if ending == "watched":
            grad(loss, states[0])
        elif ending == "backward":
            loss.backward()
        held = [weakref.ref(each) for each in (x, loss, *states)]
        del x, loss, states
        assert [each() for each in held] == [None] * 5
    finally:
        gc.enable()


def test_a_watched_result_raises_if_the_graph_cannot_run_again():
    compiled = magneto.compile(lambda x, b: (y := x + b, y.sin().sum()), backend="aot_eager")
    for _ in range(2):
        hidden, loss = compiled(leaf(2), shift := torch.ones(2))
    shift.zero_()
    with pytest.raises(RuntimeError, match="a result that it also uses.*inplace operation"):
        grad(loss, hidden)


@pytest.mark.gpu
@pytest.mark.parametrize("mode", ["default", "reduce-overhead"])
def test_watched_results_on_a_gpu(mode):
    def step(model):
        return [
            (use(*model(torch.randn(5, 4, device="cuda")), model), taken_gradients(model))
            for use in (clips, asks, lambda loss, states, model: loss.backward())
        ]

    compare(lambda: Net().cuda(), step, "inductor", mode=mode)


@aot_backends
@pytest.mark.parametrize("calls", [1, 2])
def test_the_backward_has_the_old_values_of_a_buffer_that_the_forward_overwrites(calls, backend):
    def make():
        layer = torch.nn.utils.parametrizations.spectral_norm(torch.nn.Linear(4, 6))
        torch.nn.init.normal_(layer.parametrizations.weight.original)  # so the buffers still move
        return layer

    def step(model):
        sum(model(torch.randn(5, 4)).square().sum() for _ in range(calls)).backward()
        return taken_gradients(model), model.state_dict()

    compare(make, step, backend)


class Queue(nn.Module):
    def __init__(self, read):
        super().__init__()
        self.layer, self.read = nn.Linear(4, 4), read
        self.register_buffer("keys", torch.randn(4, 8))

    def forward(self, x):
        return self.read(self.layer(x), self.keys)


def refilling_before_the_backward(model):
    loss = model(torch.randn(4, 4)).square().sum()
    model.keys.normal_()
    loss.backward()
    return taken_gradients(model)


CLONING = {
    "product": lambda x, keys: torch.einsum("nc,ck->nk", x, keys.clone().detach()),
    "elementwise": lambda x, keys: x * torch.clone(keys.detach())[:, :4].exp(),
    "piece": lambda x, keys: x * keys.T[::2].clone(),
}


@aot_backends
@pytest.mark.parametrize("name", CLONING)
def test_an_input_that_is_cloned_may_be_written_before_the_backward(name, backend):
    compare(lambda: Queue(CLONING[name]), refilling_before_the_backward, backend)


def test_the_backward_may_need_an_input_where_eager_has_saved_a_result():
    model = Queue(lambda x, keys: x.repeat(1, 2) * keys.exp())
    refilling_before_the_backward(model)
    compiled = magneto.compile(model, backend="aot_eager")
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        for _ in range(2):
            refilling_before_the_backward(compiled)
