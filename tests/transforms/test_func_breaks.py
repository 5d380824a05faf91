"""What cannot be captured inside a transform makes all of that transform run natively."""

import time
import warnings

import pytest
import torch
from torch._C._functorch import peek_interpreter_stack
from torch.autograd import forward_ad
from torch.func import functionalize, grad, jvp, linearize, vjp, vmap

import magneto
from support import CountingBackend, assert_same, check, seed

pytestmark = pytest.mark.filterwarnings("error::magneto.MagnetoWarning")


class StraightThrough(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(x):
        return x.round()

    @staticmethod
    def setup_context(ctx, inputs, output):
        pass

    @staticmethod
    def backward(ctx, gradient):
        return gradient


def assert_no_level_is_open():
    assert peek_interpreter_stack() is None
    assert forward_ad._current_level == -1
    assert torch.is_grad_enabled()
    with torch.autograd.graph.save_on_cpu():  # which a transform forbids while it runs
        pass


def sleepy(x):
    y = x.sin()
    time.sleep(0)
    return y.sum()


def hooked(x):
    y = x * 2
    y.register_hook(lambda gradient: gradient * 3)
    return y.sum()


def drawing(x):
    return x + torch.rand(3, generator=torch.Generator().manual_seed(1))


def in_inference_mode(x):
    with torch.inference_mode():
        return jvp(torch.sin, (x,), (x,))[0]


def catching(x):
    try:
        return x.sum().item() * x
    except RuntimeError:
        return -x


BREAKING = {
    "unknown_call": lambda x: vmap(grad(sleepy))(x),
    "in_jvp": lambda x: jvp(sleepy, (x,), (x,))[1],
    "branch": lambda x: grad(lambda a: a.sin().sum() if a.sum() > 0 else a.cos().sum())(x),
    "custom_function": lambda x: vmap(grad(lambda a: StraightThrough.apply(a).square().sum()))(x),
    "hook": grad(hooked),
    "inner_autograd": grad(
        lambda a: torch.autograd.grad(a.sin().sum(), a, create_graph=True)[0].sum()
    ),
    "generator": vmap(drawing, randomness="different"),
    "same_draws_in_chunks": vmap(torch.rand_like, randomness="same", chunk_size=2),
    "reshaping_in_place": vmap(lambda a: a.unsqueeze_(0)),
    "cond": vmap(lambda a: torch.cond(a.shape[0] > 1, torch.sin, torch.cos, (a,))),
    "functionalize": functionalize(lambda a: a.clone().add_(1)),
    "inference_mode": in_inference_mode,
    "caught_error": vmap(catching),
}


@pytest.mark.parametrize("name", BREAKING)
def test_the_code_around_the_transform_stays_compiled(name):
    def function(x):
        return BREAKING[name](x * 2) + 1

    check(function, torch.randn(4, 3), graphs=2, recordings=2)
    assert_no_level_is_open()


def test_linearize_runs_natively():
    with warnings.catch_warnings(action="ignore", category=UserWarning):
        function = magneto.compile(lambda x: linearize(torch.sin, x * 2)[1](x), backend="eager")
        for x in torch.randn(3, 4):
            assert_same(function(x), (x * 2).cos() * x)
    assert magneto.stats(function).graph_runs > 0


def test_fullgraph_names_the_cause_inside():
    compiled = magneto.compile(lambda x: vmap(grad(sleepy))(x), backend="eager", fullgraph=True)
    for _ in range(2):
        with pytest.raises(magneto.GraphBreakError, match=r"(?s)torch.func.*time.sleep\(0\)"):
            compiled(torch.randn(2, 3))
        assert_no_level_is_open()


def test_one_transformed_function_that_breaks_does_not_affect_others():
    x = torch.randn(2, 3)

    def calm(row):
        return row.sin()

    counter = CountingBackend()
    for function, runs in ((vmap(sleepy), 0), (vmap(calm), 2), (sleepy, 6)):
        compiled = magneto.compile(function, backend=counter)
        for _ in range(3):
            assert_same(compiled(x), function(x))
        assert counter.runs == runs


def test_effects_inside_a_transform_happen_once_for_each_call(capsys):
    calls = []

    def noisy(row):
        calls.append(row.shape)
        print("called")
        return row * 2

    compiled = magneto.compile(lambda x: vmap(noisy)(x), backend="eager", fullgraph=True)
    for _ in range(3):
        compiled(torch.randn(2, 3))
    assert (calls, capsys.readouterr().out) == ([(3,)] * 3, "called\n" * 3)
    assert magneto.stats(compiled).graph_runs == 2


@pytest.mark.parametrize("backend", ["eager", "aot_eager"])
def test_a_wrapped_tensor_that_is_kept_comes_from_a_native_call(backend):
    kept = []

    def loss(a):
        kept.append(a.sin())
        return kept[-1].sum()

    def function(x):
        return grad(loss)(x * 2) + 1

    compiled = magneto.compile(function, backend=backend)
    for x in torch.randn(4, 3):
        assert_same(compiled(x), (x * 2).cos() + 1)
        assert_same(kept.pop().detach(), (x * 2).sin())
    assert (magneto.stats(compiled).recordings, magneto.stats(compiled).graph_runs) == (2, 4)
    with pytest.raises(magneto.GraphBreakError, match=r"(?s)is kept.*grad\(loss\)"):
        magneto.compile(function, backend=backend, fullgraph=True)(torch.randn(3))


def test_a_pullback_is_used_after_a_break():
    def function(x):
        y, pull = vjp(torch.sin, x * 2)
        magneto.graph_break()
        return pull(y + 1)[0] * 3

    check(function, torch.randn(3), graphs=3, recordings=2)


def test_a_pullback_is_returned():
    compiled = magneto.compile(lambda x: vjp(torch.sin, x * 2)[1], backend="eager")
    for x in torch.randn(4, 3):
        assert_same(compiled(x)(x)[0], (x * 2).cos() * x)
    assert magneto.stats(compiled).graph_runs == 2


@pytest.mark.parametrize("backend", ["eager", "aot_eager"])
@pytest.mark.parametrize("uses_it", [True, False])
def test_a_graph_that_raises_closes_its_levels(backend, uses_it):
    def pick(row, index):
        row.gather(0, index)
        return jvp(lambda a: a.index_select(0, index), (row,), (row,))[1] if uses_it else row + 1

    compiled = magneto.compile(lambda *a: vmap(pick)(*a), backend=backend, fullgraph=True)
    x, good = torch.randn(2, 3), torch.tensor([[0], [2]])
    for _ in range(2):
        assert_same(compiled(x, good), vmap(pick)(x, good))
    with pytest.raises((RuntimeError, IndexError), match="out of"):
        compiled(x, good + 5)
    assert_no_level_is_open()
    assert_same(compiled(x, good), vmap(pick)(x, good))
    assert (magneto.stats(compiled).recordings, magneto.stats(compiled).graph_runs) == (1, 2)


@pytest.mark.parametrize("fullgraph", [False, True])
@pytest.mark.parametrize(
    "function",
    [
        lambda x: vmap(torch.add)(x, x.T),
        lambda x: vmap(torch.rand_like)(x),
        lambda x: vmap(lambda row: row.view(7))(x),
        lambda x: vmap(torch.sin, out_dims=5)(x),
        lambda x: grad(torch.sin)(x),
        lambda x: grad(torch.sum)(x.long()),
        lambda x: jvp(torch.sin, (x,), (x[0],)),
    ],
)
def test_misuse_raises_torchs_own_error(function, fullgraph):
    x = torch.randn(2, 3)
    with pytest.raises(Exception) as wanted:
        function(x)
    compiled = magneto.compile(function, backend="eager", fullgraph=fullgraph)
    for _ in range(2):
        with pytest.raises(wanted.type) as got:
            compiled(x)
        assert str(got.value) == str(wanted.value)
        assert_no_level_is_open()


def test_a_backend_that_fails_in_a_transform_leaves_no_level_open(monkeypatch):
    monkeypatch.delenv("MAGNETO_STRICT")

    def failing(gm, examples):
        return gm(*(example[:, :1] for example in examples))

    def function(x):
        return vmap(lambda row: row.view(3, 1) + torch.rand(1), randomness="same")(x)

    compiled, x = magneto.compile(function, backend=failing), torch.randn(2, 3)
    with pytest.warns(magneto.MagnetoWarning, match="failed"):
        compiled(x)
    assert_no_level_is_open()
    assert_same((seed(), compiled(x)), (seed(), function(x)))


def test_forward_ad_outside_a_transform_is_still_right():
    def function(x):
        with forward_ad.dual_level():
            return forward_ad.unpack_dual(forward_ad.make_dual(x * 2, x).sin()).tangent

    check(function, torch.randn(3), graphs=None)
