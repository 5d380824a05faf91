"""`torch.func` inside compiled code: one graph, with eager's results."""

import functools

import pytest
import torch
from torch import nn
from torch.func import (
    functional_call,
    grad,
    grad_and_value,
    hessian,
    jacfwd,
    jacrev,
    jvp,
    stack_module_state,
    vjp,
    vmap,
)
from torch.nn import functional as F

import magneto
from support import CountingBackend, assert_same, check

INDUCTOR = pytest.param("inductor", marks=pytest.mark.slow)
BACKENDS = ["eager", "aot_eager", INDUCTOR]
SLOW_BACKENDS = ["eager", pytest.param("aot_eager", marks=pytest.mark.slow), INDUCTOR]
WEIGHT = torch.linspace(-1, 1, 9).view(3, 3)
NET = nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 2))
ENSEMBLE = stack_module_state([nn.Linear(3, 4) for _ in range(3)])[0]


def layer(row):
    return (row @ WEIGHT).tanh()


def energy(row):
    return (layer(row) * row).sum()


def net_loss(parameters, row, label):
    return F.cross_entropy(functional_call(NET, parameters, (row[None],)), label[None])


def per_sample_gradients(x):
    parameters = {name: value.detach() for name, value in NET.named_parameters()}
    return vmap(grad(net_loss), in_dims=(None, 0, 0))(parameters, x, (x[:, 0] > 0).long())


def pull_back_twice(x):
    y, pull, aux = vjp(lambda a, b: (layer(a) * b, a.sum()), x, x.cos(), has_aux=True)
    return y, aux, pull(torch.ones_like(y)), pull(y)


def writes_in_place(x):
    def bump(row):
        row.mul_(2)
        row[0] = 1.0
        return row.sum()

    return vmap(bump)(x), x


def writes_to_a_primal(x):
    return jvp(lambda a: a.mul_(2).sin(), (x[0],), (x[1].clone(),)), x


def without_grad(x):
    with torch.no_grad():
        return grad(lambda w: (x @ w).sin().sum())(NET[0].weight.T)


def under_autocast(x):
    with torch.autocast("cpu", torch.bfloat16):
        return vmap(lambda row: row[None] @ WEIGHT)(x)


def with_default_device(x):
    with torch.device("cpu"):
        return grad(lambda a: (a * torch.ones(3)).sin().sum())(x)


COMMON = {
    "vmap": lambda x: vmap(layer)(x) + 1,
    "grad": lambda x: grad(energy)(x[0]),
    "jvp": lambda x: jvp(layer, (x,), (x.cos(),)),
    "per_sample_gradients": per_sample_gradients,
    "hessian": lambda x: hessian(energy)(x[0]),
    "vjp": pull_back_twice,
    "different_draws": lambda x: vmap(
        lambda r: F.dropout(r) + torch.randn(3), randomness="different"
    )(x),
}
OTHERS = {
    "dims": lambda x: vmap(torch.mul, in_dims=(-1, None), out_dims=1)(x, x[:, 0]),
    "unbatched_result": lambda x: vmap(lambda r: (r.sum(), WEIGHT * 2, 3), out_dims=(0, 0, None))(
        x
    ),
    "pytrees": lambda x: vmap(lambda d, *, k: {"y": [d["a"] * d["b"][0] * k]})(
        {"a": x, "b": [x]}, k=2
    ),
    "nested_vmap": lambda x: vmap(lambda a: vmap(lambda b: a @ b)(x))(x),
    "chunks": lambda x: vmap(layer, chunk_size=3)(x),
    "same_draws": lambda x: vmap(lambda r: r + torch.rand(3), randomness="same")(x),
    "module": lambda x: vmap(NET)(x),
    "partial": lambda x: vmap(functools.partial(torch.add, alpha=2))(x, x),
    "grad_and_value": lambda x: grad_and_value(lambda a, b: (energy(a * b), b), (0, 1), True)(
        x, x + 1
    ),
    "unused_argument": lambda x: grad(lambda a, b: energy(a), argnums=1)(x, x),
    "grad_of_grad": lambda x: grad(grad(lambda a: a.sin() * x.sum()))(x[0, 0]),
    "grad_of_vmap": lambda x: grad(lambda a: vmap(energy)(a).sum())(x),
    "jvp_of_grad": lambda x: jvp(grad(energy), (x[0],), (x[1],)),
    "jvp_of_jvp": lambda x: jvp(lambda a: jvp(layer, (a,), (x,))[1], (x,), (x,)),
    "jacrev": lambda x: jacrev(lambda a, b: (layer(a) * b, a.sum()), (0, 1))(x[0], x[1]),
    "jacrev_in_chunks": lambda x: jacrev(layer, chunk_size=2)(x[0]),
    "jacfwd": lambda x: jacfwd(lambda a: (layer(a), a * 2), has_aux=True)(x[0]),
    "batch_of_jacobians": lambda x: vmap(jacrev(layer))(x),
    "ensemble": lambda x: vmap(lambda p: functional_call(NET[0], p, x))(ENSEMBLE),
    "functional_call": lambda x: functional_call(NET, {"0.bias": x.sum(1)}, x),
    "writes_in_place": writes_in_place,
    "writes_to_a_primal": writes_to_a_primal,
    "without_grad": without_grad,
    "under_autocast": under_autocast,
    "with_default_device": with_default_device,
    "unused_index": lambda x: vmap(lambda r, i: (r.gather(0, i), r * 2))(x, (x > 0).long())[1],
}


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("name", COMMON)
def test_a_transform_is_part_of_the_graph(name, backend):
    check(COMMON[name], torch.randn(4, 3), backend=backend, fullgraph=True)


@pytest.mark.parametrize("backend", SLOW_BACKENDS)
@pytest.mark.parametrize("name", OTHERS)
def test_options_and_compositions(name, backend):
    check(OTHERS[name], torch.randn(4, 3), backend=backend, fullgraph=True)


@pytest.mark.parametrize("transform", [vmap, grad, jacrev, jacfwd])
def test_a_transformed_function_is_compiled_directly(transform):
    check(transform(energy), torch.randn(2, 3), fullgraph=True)


def test_a_transform_of_a_compiled_function():
    inner = magneto.compile(energy, backend="eager")
    check(vmap(inner), torch.randn(2, 3), fullgraph=True)
    check(lambda x: grad(inner)(x), torch.randn(2, 3), fullgraph=True)


@pytest.mark.parametrize("backend", SLOW_BACKENDS)
@pytest.mark.parametrize("name", ["per_sample_gradients", "hessian", "jvp", "vjp"])
def test_all_sizes_may_be_dynamic(name, backend):
    check(COMMON[name], torch.randn(4, 3), backend=backend, fullgraph=True, dynamic=True)


def test_a_transformed_function_that_is_returned_keeps_its_name():
    compiled = magneto.compile(lambda: vmap(layer), backend="eager", fullgraph=True)
    x = torch.randn(2, 3)
    for _ in range(2):
        assert compiled().__name__ == "layer"
        assert_same(compiled()(x), layer(x))
    assert magneto.stats(compiled).recordings == 1


@pytest.mark.parametrize("backend", SLOW_BACKENDS)
@pytest.mark.parametrize(
    "function",
    [
        per_sample_gradients,
        lambda x: vmap(lambda r: r.softmax(0).diag().reshape(r.shape[0] ** 2))(x).view(len(x), -1),
        lambda x: grad(lambda a: a.T.logcumsumexp(1).sum() / a.T.mT.shape[0])(x).flatten(),
    ],
    ids=["per_sample", "vmap", "grad"],
)
def test_the_batch_size_may_vary(function, backend):
    counter = CountingBackend(backend)
    compiled = magneto.compile(function, backend=counter, fullgraph=True)
    for size in (4, 5, 7, 2):
        x = torch.randn(size, 3)
        assert_same(compiled(x), function(x), loose=True)
    assert (magneto.stats(compiled).recordings, counter.runs) == (2, 2)


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_float_may_vary(backend):
    def step(x, rate):
        return x - rate * vmap(grad(lambda row: energy(row * rate)))(x)

    counter = CountingBackend(backend)
    compiled = magneto.compile(step, backend=counter, fullgraph=True)
    x = torch.randn(4, 3)
    for rate in (0.1, 0.2, 0.3, 0.4):
        assert_same(compiled(x, rate), step(x, rate), loose=True)
    assert (magneto.stats(compiled).recordings, counter.runs) == (2, 2)


def meta_loss(x):
    parameters = dict(NET.named_parameters())
    slopes = grad(net_loss)(parameters, x[0], torch.tensor(1))
    adapted = {name: value - 0.1 * slopes[name] for name, value in parameters.items()}
    return functional_call(NET, adapted, x).square().sum()


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(
    "function",
    [
        meta_loss,
        lambda x: vmap(jacrev(NET))(x).square().sum(),
        lambda x: jvp(NET, (x,), (x,))[1].square().sum(),
    ],
    ids=["grad", "jacrev", "jvp"],
)
def test_backward_goes_through_a_transform(function, backend):
    counter = CountingBackend(backend)
    compiled = magneto.compile(function, backend=counter, fullgraph=True)
    for _ in range(3):
        x = torch.randn(4, 3, requires_grad=True)
        wanted = [x, NET[0].weight, NET[0].bias, NET[2].weight]
        got, want = (torch.autograd.grad(f(x), wanted) for f in (compiled, function))
        assert_same(got, want, loose=True)
    assert (magneto.stats(compiled).recordings, counter.runs) == (1, 2)
