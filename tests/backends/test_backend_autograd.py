"""What both of the backends that are built on AOTAutograd must get right."""

from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from backend_helpers import Counting, assert_same, call, compile_fn, described, graph_of
from torch.autograd import forward_ad

import magneto
from magneto._backends import NeedsConcreteValues, resolve
from magneto._torch import aot

both = pytest.mark.parametrize(
    "backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)]
)


def loss(x, w):
    return ((x * w).sin().exp().sum(), x.cos())


@both
def test_backward_twice_interleaved_and_of_second_order(backend):
    w = torch.nn.Parameter(torch.randn(4))
    first, second = w * 2, w.exp()
    compiled = compile_fn(Counting(backend), loss, first, w)

    def observe(fn):
        a, b = fn(first, w)[0], fn(second, w)[0]
        seen = [*(torch.autograd.grad(y, w, retain_graph=True)[0] for y in (a, b, a))]
        (slope,) = torch.autograd.grad(b, w, create_graph=True)
        return [*seen, slope, *torch.autograd.grad(slope.square().sum(), w, retain_graph=True)]

    result = compiled(first, w)[0]
    assert result.grad_fn.next_functions[0][0].name() == "CompiledFunctionBackward"
    assert_same(observe(compiled), observe(loss), rtol=1e-4, atol=1e-4)


@both
@pytest.mark.parametrize("requires_grad", [False, True])
def test_random_numbers_are_eagers_and_unused_draws_count(backend, requires_grad):
    def noisy(x):
        torch.rand_like(x)
        first, second = torch.randn_like(x), torch.rand_like(x)
        F.dropout(x, 0.5).sum()
        result = F.dropout(x, 0.5) * second + first
        call(x, torch.randn, 5)
        return (result,)

    x = torch.randn(8, requires_grad=requires_grad)
    seen = []
    for fn in (compile_fn(backend, noisy, x), graph_of(noisy)):
        torch.manual_seed(0)
        seen.append([*fn(x), torch.rand(2)])
    assert_same(*seen)


@both
def test_the_alias_pattern_is_part_of_the_compile(backend):
    def bump(a, b):
        a.add_(1)
        return (a + b,)

    def split(base, offset):
        return base[:4], (torch.zeros(4) if offset is None else base[offset : offset + 4])

    for offset in (None, 1, 2, 4):
        mine, theirs = torch.arange(8.0), torch.arange(8.0)
        a, b = split(mine, offset)
        compiled = compile_fn(backend, bump, described(a, written=True), b)
        assert_same([*compiled(a, b), mine], [*bump(*split(theirs, offset)), theirs])


@both
def test_aliases_may_move_to_a_larger_storage_or_within_it(backend):
    def bump(a, b):
        a.add_(1)
        return a + b, b[1]

    def columns(base, start):
        grid = base[start : start + 12].view(3, 4)
        return grid[:, :2], grid[:, 1:3]

    with torch.inference_mode():
        a, b = columns(torch.zeros(12), 0)
        compiled = compile_fn(backend, bump, described(a, written=True), b)
        for size, start in ((12, 0), (20, 0), (20, 3)):
            seen = []
            for fn in (compiled, bump):
                base = torch.arange(float(size))
                results = fn(*columns(base, start))
                results[1].neg_()
                seen.append([*results, base])
            assert_same(*seen)


@both
def test_regions_and_inference_mode(backend):
    def regions(x, w):
        call(x, torch._C._set_grad_enabled, False)
        frozen = x @ w
        call(x, torch._C._set_grad_enabled, True)
        mode = call(x, torch.amp._enter_autocast, "cpu", torch.bfloat16, True, True)
        narrow = x @ w
        call(x, torch.amp._exit_autocast, mode)
        return frozen, narrow

    x, w = torch.randn(2, 2), torch.nn.Parameter(torch.randn(2, 2))
    got = compile_fn(backend, regions, x, w)(x, w)
    assert_same(got, graph_of(regions)(x, w))
    assert [result.requires_grad for result in got] == [False, True]

    with torch.inference_mode():
        state = torch.zeros(2, 2)
        inputs = described(state, written=True, dynamic_dims={0: 2}), w, 2
        compile_fn(backend, lambda s, w, n: (s.add_(w[0]),), *inputs)(state, w, 2)
        assert_same(state, [w[0], w[0]])


@pytest.mark.parametrize("backend", ["aot_eager", "inductor", "aot_eager_decomp_partition"])
@pytest.mark.parametrize(
    "state",
    [lambda: torch.autograd.graph.saved_tensors_hooks(id, id), forward_ad.dual_level],
    ids=["hooks", "forward_ad"],
)
def test_hooks_and_forward_ad_get_the_plain_graph(backend, state):
    gm, x = graph_of(loss), torch.ones(2, requires_grad=True)
    with state():
        assert resolve(backend).compile(gm, [described(x), described(x)]) == gm.forward


@both
def test_value_dependent_sizes_compile(backend):
    def select(x):
        return x[x > 0].sum(), x.nonzero(), x * x.argmax().item()

    compiled = compile_fn(backend, select, torch.tensor([1.0, -1, 2]))
    for values in ([1.0, -1, 2], [0.0, 0, 0], [0.0, 3, 0]):
        assert_same(compiled(torch.tensor(values)), select(torch.tensor(values)))


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
@pytest.mark.parametrize(
    "fn",
    [
        lambda x: (x[x > 0].chunk(2)[0],),
        lambda x: (F.dropout(x, x.mean().item()),),
        lambda x: (x * torch.equal(x, x + 1),),
    ],
)
def test_a_need_for_values_is_told_apart(backend, fn):
    with pytest.raises(NeedsConcreteValues):
        compile_fn(backend, fn, torch.full((4,), 0.5))


def test_other_failures_are_raised_as_they_are():
    with pytest.raises(RuntimeError, match="invalid for input"):
        compile_fn("aot_eager", lambda x: (x.view(7),), torch.ones(4))


def test_graphs_that_aot_autograd_refuses_run_as_they_are():
    def masked_write(x):
        x[x > 0] *= 2
        return x + 1

    def stale_piece(x):
        x = x * 1
        piece = x.unbind()[0]
        x.mul_(2)
        return x, piece

    cases = [
        (masked_write, lambda: torch.ones(1, 3).expand(2, 3)),
        (stale_piece, lambda: torch.ones(2, 3, requires_grad=True)),
    ]
    for fn, make in cases:
        compiled = magneto.compile(fn, backend="aot_eager")
        for _ in range(2):
            assert torch.equal(compiled(make())[0], fn(make())[0])
        assert magneto.stats(compiled).graph_runs == 1


@pytest.mark.parametrize(
    "view", [torch.t, lambda x: x[0], lambda x: x.mT, lambda x: x.split(1)[0].flatten()]
)
@pytest.mark.parametrize("source", [lambda x: x, torch.sin])
def test_a_view_made_with_grad_off_passes_no_gradient(view, source):
    def fn(x):
        whole = source(x)
        with torch.no_grad():
            return whole, view(whole)

    compiled = magneto.compile(fn, backend="aot_eager")
    for callee in (fn, compiled, compiled):
        x = torch.ones(2, 2, requires_grad=True)
        result = callee(x)[1]
        assert result.grad_fn is None
        assert torch.autograd.grad((result * 2).sum(), x, allow_unused=True) == (None,)
    assert magneto.stats(compiled).graph_runs == 1


def test_a_view_of_what_was_computed_with_grad_off_is_compiled():
    @torch.no_grad()
    def fn(x):
        return x.t().sin()[0], x.detach().t()

    compiled, x = magneto.compile(fn, backend="aot_eager"), torch.ones(2, 2, requires_grad=True)
    with mock.patch.object(aot, "compile_aot_eager", wraps=aot.compile_aot_eager) as compiler:
        compiled(x)
    assert compiler.call_count == 1


@pytest.mark.parametrize("backend", ["eager", "aot_eager"])
def test_a_new_leaf_that_is_only_returned(backend):
    compiled = magneto.compile(lambda x: x.detach().requires_grad_(), backend=backend)
    for x in torch.randn(3, 2):
        leaf = compiled(x)
        assert leaf.is_leaf and leaf.requires_grad and leaf.data_ptr() == x.data_ptr()
    assert magneto.stats(compiled).graph_runs == 2


@both
def test_a_margin_loss_of_several_labels(backend):
    def margins(x, labels):
        loss = torch.nn.functional.multilabel_margin_loss
        pairs = (x, labels), (x[0], labels[0])
        return tuple(
            loss(*pair, reduction=way) for pair in pairs for way in ("none", "mean", "sum")
        )

    def observe(fn):
        losses = fn(x, labels)
        return [*losses, *torch.autograd.grad(sum(each.square().sum() for each in losses), x)]

    x = torch.randn(3, 4, requires_grad=True)
    labels = torch.tensor([[2, 0, -1, 1], [-1, 0, 0, 0], [3, 3, 1, 0]])
    assert_same(observe(compile_fn(Counting(backend), margins, x, labels)), observe(margins))


def test_the_gradient_of_a_product_that_is_infinite():
    def product(x):
        return (x.prod(),)

    x = torch.tensor([torch.inf, 3.0, 2.0], requires_grad=True)
    compiled = compile_fn(Counting("aot_eager"), product, x)
    got, want = (torch.autograd.grad(fn(x), x)[0][0] for fn in (compiled, product))
    assert got == 6 and want.isnan()
