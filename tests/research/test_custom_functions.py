"""A custom function's forward joins the graph, and its backward stays the program's own Python."""

import gc
import weakref

import pytest
import torch
from torch import nn
from torch.autograd import Function

import magneto
from support import CountingBackend, assert_same, seed

BACKENDS = ["eager", "aot_eager", pytest.param("inductor", marks=pytest.mark.slow)]
every_backend = pytest.mark.parametrize("backend", BACKENDS)


def function(forward, backward):
    namespace = {"forward": staticmethod(forward), "backward": staticmethod(backward)}
    return type("Custom", (Function,), namespace).apply


def compare(fn, backend, step=None, sizes=(3, 3, 3), recordings=1, fullgraph=True):
    def gradient(call, x, index):
        y = call(x)
        return y, torch.autograd.grad(y.square().sum(), x)

    def observe(call):
        seed()
        draws = (torch.randn(size, 2, requires_grad=True) for size in sizes)
        return [(step or gradient)(call, x, index) for index, x in enumerate(draws)]

    counter = CountingBackend(backend)
    compiled = magneto.compile(fn, backend=counter, fullgraph=fullgraph)
    assert_same(observe(compiled), observe(fn), loose=True)
    assert magneto.stats(compiled).recordings == recordings
    assert counter.runs >= len(sizes) - recordings > 0


@every_backend
def test_backward_reads_and_writes_python_state_when_it_runs(backend):
    state = {"gain": 0.0, "seen": []}

    def backward(ctx, grad):
        state["seen"].append(grad.sum().item())
        return grad * state["gain"]

    def step(call, x, index):
        state["seen"].clear()
        y = call(x)
        state["gain"] = index + 2.0
        return torch.autograd.grad(y.sum(), x), list(state["seen"])

    scale = function(lambda ctx, x: x.view_as(x), backward)
    compare(lambda x: scale(x.sin()) * 3, backend, step)


@every_backend
def test_each_call_has_its_own_context(backend):
    def forward(ctx, x, gain):
        ctx.gain, ctx.signs, ctx.parts = gain, x.sign(), [x.cos(), {"top": x.max().item()}]
        return x * 2

    def backward(ctx, grad):
        return grad * ctx.gain * ctx.signs * ctx.parts[0] + ctx.parts[1]["top"], None

    def step(call, x, index):
        return torch.autograd.grad((call(x, index + 0.5) * call(x * 2, index + 0.7)).sum(), x)

    custom = function(forward, backward)
    compare(lambda x, gain: custom(x + 1, gain), backend, step)


@every_backend
def test_sizes_may_vary(backend):
    def forward(ctx, x):
        ctx.shape = x.shape
        return x.sum(0)

    total = function(forward, lambda ctx, grad: grad.expand(ctx.shape) / ctx.shape[0])
    compare(lambda x: total(x.exp()).view(-1) * len(x), backend, sizes=(3, 4, 5, 6), recordings=2)


@every_backend
def test_second_derivative_goes_through_a_saved_result(backend):
    def forward(ctx, x):
        ctx.save_for_backward(result := x.exp())
        return result

    def step(call, x, index):
        (slope,) = torch.autograd.grad(call(x).sum(), x, create_graph=True)
        return slope, torch.autograd.grad(slope.square().sum(), x)

    exp = function(forward, lambda ctx, grad: grad * ctx.saved_tensors[0] * 2)
    compare(lambda x: exp(x * 0.5) + 1, backend, step)


@every_backend
def test_backward_may_use_autograd_and_write_to_its_gradient(backend):
    layer = nn.Linear(2, 2)

    def forward(ctx, x, weight):
        ctx.save_for_backward(x, weight)
        return layer(x)

    def backward(ctx, grad):
        x, weight = ctx.saved_tensors
        assert x.requires_grad
        grad[0] = 0
        with torch.enable_grad():
            x = x.detach().requires_grad_()
            return torch.autograd.grad(layer(x), (x, weight), grad)

    def step(call, x, index):
        return torch.autograd.grad(call(x).square().sum(), (x, layer.weight))

    again = function(forward, backward)
    compare(lambda x: again(x.tanh(), layer.weight) * 2, backend, step)


@every_backend
@pytest.mark.parametrize("result", [lambda x: x, lambda x: x.view_as(x), lambda x: x.t()[0]])
def test_an_alias_of_an_input_keeps_its_own_backward(backend, result):
    def backward(ctx, grad):
        return torch.ones(3, 2) * -grad.sum()

    compare(function(lambda ctx, x: result(x), backward), backend)


@every_backend
def test_results_that_are_not_tensors(backend):
    parts = function(lambda ctx, x: (3, x * 2, None), lambda ctx, a, grad, b: (grad * 5, None))

    def fn(x):
        count, doubled, _ = parts(x)
        return doubled * count

    compare(fn, backend)


@every_backend
def test_a_break_in_forward(backend):
    def forward(ctx, x):
        ctx.signs = x.sign()
        magneto.graph_break()
        ctx.save_for_backward(x)
        return x.abs()

    custom = function(forward, lambda ctx, grad: grad * ctx.signs + ctx.saved_tensors[0])
    compare(lambda x: custom(x * 2) * 3, backend, fullgraph=False)


@every_backend
def test_history_made_in_forward_survives(backend):
    def forward(ctx, x):
        with torch.enable_grad():
            ctx.x = x.detach().requires_grad_()
            ctx.y = ctx.x.sin()
        return ctx.y.detach()

    custom = function(forward, lambda ctx, grad: torch.autograd.grad(ctx.y, ctx.x, grad))
    compare(lambda x: custom(x * 2) * 3, backend, fullgraph=False)


@every_backend
@pytest.mark.parametrize("wrap", [lambda x: x, lambda x: [x]], ids=["bare", "in a list"])
def test_a_context_is_freed_without_a_backward(backend, wrap):
    class Marker:
        pass

    def forward(ctx, x, marker):
        ctx.kept, ctx.marker = wrap(x), marker
        return x * 2

    custom = function(forward, lambda ctx, grad: (grad, None))
    compiled = magneto.compile(lambda x, marker: custom(x.sin(), marker).cos(), backend=backend)
    for _ in range(3):
        marker = Marker()
        compiled(torch.ones(2, requires_grad=True), marker)
    marker = weakref.ref(marker)
    gc.collect()
    assert marker() is None


@every_backend
def test_a_wrong_number_of_gradients_is_an_error(backend):
    custom = function(lambda ctx, x, y: x * y, lambda ctx, grad: grad)
    compiled = magneto.compile(lambda x: custom(x, 2), backend=backend, fullgraph=True)
    for _ in range(2):
        with pytest.raises(RuntimeError, match="CustomBackward returned an incorrect number"):
            compiled(torch.ones(2, requires_grad=True)).sum().backward()


def gradient_of_second_input(backward, backend):
    compiled = magneto.compile(function(lambda ctx, x, y: x * y, backward), backend=backend)
    for _ in range(2):
        x, y = (torch.ones(2, requires_grad=True) for _ in range(2))
        compiled(x, y).sum().backward()
    assert magneto.stats(compiled).graph_runs == 1
    return y.grad


@every_backend
def test_none_is_no_gradient(backend):
    def sometimes(ctx, grad):
        return grad, grad if grad.any() else None

    assert gradient_of_second_input(lambda ctx, grad: (grad, None), backend) is None
    assert_same(gradient_of_second_input(sometimes, backend), torch.ones(2))


def test_known_difference_a_compiled_backward_gives_zeros_for_a_computed_none():
    def backward(ctx, grad):
        return grad, getattr(ctx, "missing", None)

    assert gradient_of_second_input(backward, "eager") is None
    assert_same(gradient_of_second_input(backward, "aot_eager"), torch.zeros(2))


def test_known_difference_the_context_is_a_plain_object_and_the_node_has_one_name():
    seen = []
    custom = function(lambda ctx, x: seen.append(ctx) or x * 2, lambda ctx, grad: grad)
    compiled = magneto.compile(custom, backend="eager", fullgraph=True)
    for _ in range(2):
        result = compiled(torch.ones(2, requires_grad=True))
        assert result.grad_fn.name() == "CustomFunctionBackward"
        assert not isinstance(seen[-1], torch.autograd.function.FunctionCtx)
    assert magneto.stats(compiled).graph_runs == 1
