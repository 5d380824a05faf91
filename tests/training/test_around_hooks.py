"""Hooks that compiled code registers: on its tensors, and for the backward hooks of modules."""

import pytest
import torch
from around_helpers import aot_backends, compare, every_backend, leaf, taken_gradients
from torch import nn
from torch.autograd import grad

import magneto

seen = []


def clip(gradient):
    seen.append(gradient)
    return gradient.clamp(-0.5, 0.5)


def taken():
    found = seen[:]
    seen.clear()
    return found


def before_a_use(x):
    y = x.exp()
    y.register_hook(clip)
    return y * y


def after_a_use(x):
    y = x.exp()
    z = y.sin()
    y.register_hook(clip)
    y.register_hook(hook=lambda gradient: gradient * 3 + 1)
    return z * y


def before_a_write(x):
    y = x * 2
    y.register_hook(clip)
    return y.mul_(3).sin()


def on_a_view(x):
    y = x.exp()
    row = y[0]
    row.register_hook(clip)
    return row * y


def on_the_result(x):
    y = x.exp()
    y.register_hook(seen.append)
    return y


def with_a_closure(x):
    y = x.exp()
    mask = y > 1
    y.register_hook(lambda gradient: gradient * mask)
    return y.sin()


def removed(x):
    y = x.exp()
    with y.register_hook(clip):
        z = y.sin()
    return z


def on_a_dead_end(x):
    x.cos().register_hook(clip)
    return x.sin()


def on_returned_view_of_the_input(x):
    row = x[0]
    row.register_hook(clip)
    x.sin()
    return row


@every_backend
@pytest.mark.parametrize(
    "fn",
    [
        before_a_use,
        after_a_use,
        before_a_write,
        on_a_view,
        on_the_result,
        with_a_closure,
        removed,
        on_a_dead_end,
        on_returned_view_of_the_input,
    ],
)
def test_a_hook_on_an_intermediate(fn, backend, reruns):
    def step(call):
        x, other = leaf(2, 3), leaf(2, 3)
        loss = call(x).square().sum()
        call(other).sum().backward()
        loss.backward(retain_graph=True)
        loss.backward()
        return taken(), x.grad, other.grad

    compare(lambda: fn, step, backend)
    assert reruns.call_count == 0


@every_backend
def test_a_handle_that_is_returned(backend):
    def fn(x):
        y = x.exp()
        return y.register_hook(clip), y.sin().sum()

    def step(call):
        handle, loss = call(x := leaf(3))
        assert isinstance(handle, torch.utils.hooks.RemovableHandle)
        assert hasattr(handle, "id") == (call is fn)
        loss.backward(retain_graph=True)
        handle.remove()
        loss.backward()
        return taken(), x.grad

    compare(lambda: fn, step, backend)


def hooked_results(x):
    y = x.exp()
    y.register_hook(clip)
    z = y * x
    z.register_hook(clip)
    (w := z.sin()).register_hook(clip)
    return y, z, w.square().sum()


@every_backend
def test_hooks_inside_come_before_those_outside_and_run_once(backend):
    def step(call):
        y, z, loss = call(x := leaf(3))
        y.register_hook(lambda gradient: gradient + 1)
        z.retain_grad()
        (loss + y.sum()).backward(retain_graph=True)
        return grad(loss, z), taken(), x.grad, z.grad

    compare(lambda: hooked_results, step, backend)


@aot_backends
def test_hooks_that_the_backward_does_not_reach_do_not_run(backend):
    def fn(x, w):
        y, z = x.exp(), x * w
        y.register_hook(clip)
        z.register_hook(clip)
        return y.sin().sum(), z.sin().sum()

    def step(call):
        first, second = call(x := leaf(3), w := leaf(3))
        first.backward(retain_graph=True)
        return grad(first + second, w), taken(), x.grad, w.grad

    compare(lambda: fn, step, backend)


@every_backend
def test_retain_grad(backend, reruns):
    def fn(x):
        y = x * 2
        y.retain_grad()
        y.mul_(3)
        z = y.sin()
        loss = (z * y).sum()
        z.retain_grad()
        loss.retain_grad()
        return y, z, loss

    def step(call):
        y, z, loss = call(x := leaf(3))
        (loss + y.sum()).backward(retain_graph=True)
        first = [each.grad.clone() for each in (y, z, loss)]
        loss.backward()
        return first, y.retains_grad, [each.grad for each in (x, y, z, loss)]

    compare(lambda: fn, step, backend)
    assert reruns.call_count == 0


@pytest.mark.parametrize("watched", [0, 1])
def test_retain_grad_beside_a_watched_result(watched):
    def fn(x):
        y = x.exp()
        z = y.sin()
        y.retain_grad()
        z.retain_grad()
        return y, z, (y * z).sum()

    def step(call):
        results = call(x := leaf(3))
        results[watched].register_hook(clip)
        results[2].backward()
        return taken(), x.grad, results[0].grad, results[1].grad

    compare(lambda: fn, step, "aot_eager")


class Pair(nn.Linear):
    def forward(self, x, scale, shift, flag=True):
        return super().forward(x) * scale + shift, "text", x.sum(), x > 0


class Hooked(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.pair, self.last = nn.Linear(3, 3), Pair(3, 3), nn.Tanh()
        for name, module in self.named_modules():
            module.register_full_backward_hook(lambda _, a, b, n=name: seen.append((n, a, b)))
        self.pair.register_full_backward_pre_hook(lambda _, out: (out[0] * 2, *out[1:]))
        self.last.register_full_backward_hook(lambda _, given, out: (given[0].clamp(min=0),))

    def forward(self, x):
        return self.last(self.pair(self.first(x), 2.0, torch.ones(3))[0])


@every_backend
@pytest.mark.filterwarnings("ignore:Full backward hook is firing")
@pytest.mark.parametrize("requires_grad", [False, True])
def test_backward_hooks_of_modules(backend, requires_grad, reruns):
    def step(model):
        x = torch.randn(2, 3, requires_grad=requires_grad)
        model(x).square().sum().backward()
        with torch.no_grad():
            model(x)
        return taken(), x.grad, taken_gradients(model)

    compare(Hooked, step, backend, steps=4, recordings=2, graphs=2)
    assert reruns.call_count == 0


@every_backend
@pytest.mark.filterwarnings("ignore:Full backward hook is firing")
def test_known_difference_a_modules_hook_gives_zeros_for_none(backend):
    model = nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 3))
    model[1].register_full_backward_hook(lambda *args: (None,))
    compiled = magneto.compile(model, backend=backend, fullgraph=True)
    x, found = torch.randn(2, 3), []
    for call in (model, compiled, compiled):
        model.zero_grad()
        call(x).sum().backward()
        found.append([layer.weight.grad for layer in model])
    (first, second), recorded, replayed = found
    assert first is None
    torch.testing.assert_close(recorded, [None, second])
    stopped = None if backend == "eager" else torch.zeros(3, 3)
    torch.testing.assert_close(replayed, [stopped, second])
    assert (magneto.stats(compiled).recordings, magneto.stats(compiled).graph_runs) == (1, 1)


def test_module_hooks_with_sizes_that_vary():
    sizes = iter([2, 3, 4] * 2)

    def step(model):
        model(leaf(next(sizes), 3)).sum().backward()
        return taken(), taken_gradients(model)

    compare(Hooked, step, "aot_eager", dynamic=True)


@every_backend
def test_a_backward_in_the_same_call_runs_the_hooks(backend):
    def fn(x):
        y = x.exp()
        y.register_hook(clip)
        y.retain_grad()
        y.square().sum().backward()
        return y.grad

    step = lambda call: (call(x := leaf(3)), taken(), x.grad)
    compare(lambda: fn, step, backend, fullgraph=False)


def test_a_hook_on_an_input_is_a_break():
    def fn(x):
        x.register_hook(clip)
        return x.exp()

    step = lambda call: (call(x := leaf(3)).sum().backward(), taken(), x.grad)
    compiled = compare(lambda: fn, step, "aot_eager", fullgraph=False)
    assert magneto.stats(compiled).graph_breaks == 1


@pytest.mark.parametrize(
    "hook, error",
    [(lambda g: g[:1], "changed the size"), (lambda g: g.double(), "changed the type")],
)
def test_a_hook_that_gives_a_wrong_gradient_raises(hook, error):
    def fn(x):
        (y := x.exp()).register_hook(hook)
        return y.sum()

    compiled = magneto.compile(fn, backend="aot_eager", fullgraph=True)
    for call in (fn, compiled, compiled):
        with pytest.raises(RuntimeError, match=error):
            call(leaf(2)).backward()


@pytest.mark.slow
def test_a_hook_in_a_repeated_region():
    @magneto.nested_compile_region
    def block(x):
        x.register_hook(clip)
        return x.sin() * 2

    def fn(x):
        y = x.exp()
        return block(block(y)) * y

    compare(lambda: fn, lambda call: (grad(call(x := leaf(3)).sum(), x), taken()), "inductor")
