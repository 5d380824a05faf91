import pytest
import torch
from backend_helpers import Counting, assert_same, call, compile_fn, described, graph_of

from magneto._backends import lookup_backend, variants
from magneto._errors import MagnetoWarning, forget_warnings

both = pytest.mark.parametrize(
    "backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)]
)


def rows(x, n):
    return x.reshape(n * 4) * 2 + call(x, torch.arange, n * 4), n + 1


def compile_rows(backend, x, fn=rows):
    return compile_fn(backend, fn, described(x, dynamic_dims={0: 1}), len(x))


def check_rows(compiled, *tensors, fn=rows):
    for x in tensors:
        assert_same(compiled(x, len(x)), graph_of(fn)(x, len(x)))


@pytest.mark.parametrize("first", [0, 1, 3])
@pytest.mark.parametrize("wraps", [False, True])
def test_a_backend_without_guards_is_called_once(first, wraps):
    calls = []

    def backend(gm, examples):
        calls.append(gm(*examples)[1])
        assert torch._guards.TracingContext.get().fake_mode.shape_env is not None
        assert all("example_value" in n.meta for n in gm.graph.find_nodes(op="placeholder"))
        assert isinstance(examples[1], torch.SymInt) == (first > 1)
        forward = gm.forward
        return (lambda *args: forward(*args)) if wraps else forward

    compiled = compile_rows(backend, torch.randn(first, 4))
    check_rows(compiled, *(torch.randn(n, 4) for n in (0, 1, 2, 9)), torch.randn(4, 5).t())
    assert calls == [first + 1]


@both
def test_variants_for_small_sizes_and_other_strides(backend):
    counting = Counting(backend)
    compiled = compile_rows(counting, torch.randn(3, 4))
    check_rows(compiled, *(torch.randn(n, 4) for n in (3, 2, 9)))
    assert counting.graphs == 1
    check_rows(compiled, *(torch.randn(n, 4) for n in (1, 0, 1, 5)))
    assert counting.graphs == 3
    check_rows(compiled, *(torch.randn(n, width)[:, 1:5] for n, width in ((3, 6), (5, 9), (2, 7))))
    assert (counting.graphs, counting.runs) == (4, 10)


def test_ints_may_be_negative_zero_or_one():
    def shift(x, n):
        return x + n, x[n:]

    counting, x = Counting("aot_eager"), torch.randn(6)
    compiled = compile_fn(counting, shift, x, 2)
    for n in (2, 3, 1, 0, -1, -2, 9, -9):
        assert_same(compiled(x, n), shift(x, n))
    assert counting.runs == 8
    assert counting.graphs < 8


def specialising(seen):
    def backend(gm, examples):
        size = int(examples[1])
        seen.append(size)
        return lambda x, n: gm(x, size)

    return backend


def test_a_backends_own_guards_hold_up_to_the_cap():
    seen = []
    compiled = compile_rows(specialising(seen), torch.randn(2, 4))
    check_rows(compiled, *(torch.randn(n, 4) for n in [*range(2, 20), 3]))
    assert seen == list(range(2, 2 + variants.MAX_VARIANTS))


def test_a_failed_variant_warns_and_runs_the_graph(monkeypatch):
    monkeypatch.setenv("MAGNETO_STRICT", "0")
    forget_warnings()
    seen = []

    def backend(gm, examples):
        if seen:
            raise OSError("no room")
        return specialising(seen)(gm, examples)

    compiled = compile_rows(backend, torch.randn(2, 4))
    with pytest.warns(MagnetoWarning, match="no room"):
        check_rows(compiled, torch.randn(3, 4))


def test_guards_of_the_backward_are_honoured():
    from functorch.compile import make_boxed_func
    from torch._dynamo.backends.common import aot_autograd

    is_small = []

    def backward(gm, examples):
        size = next(e.shape[0] for e in examples if isinstance(e, torch.Tensor) and e.dim())
        is_small.append(bool(size < 5))
        return make_boxed_func(gm.forward)

    backend = aot_autograd(fw_compiler=lambda gm, _: make_boxed_func(gm), bw_compiler=backward)
    x = torch.randn(3, requires_grad=True)
    compiled = compile_rows(backend, x, lambda x, n: (x.sin(),))
    for n in (4, 7, 8):
        compiled(torch.randn(n, requires_grad=True), n)
    assert is_small == [True, False]


def test_a_users_own_call_of_aot_autograd_sees_the_symbols():
    graphs = []

    def backend(gm, examples):
        graphs.append(gm)
        return torch._dynamo.lookup_backend("aot_eager")(gm, examples)

    compiled = compile_rows(backend, torch.randn(3, 4))
    check_rows(compiled, *(torch.randn(n, 4) for n in (3, 7, 1)))
    assert len(graphs) == 2


def test_a_backend_may_put_off_compiling():
    def backend(gm, examples):
        compiled = []

        def run(*args):
            if not compiled:
                compiled.append(lookup_backend("aot_eager")(gm, examples))
            return compiled[0](*args)

        return run

    compiled = compile_rows(backend, torch.randn(3, 4))
    check_rows(compiled, *(torch.randn(n, 4) for n in (3, 7, 1)))


def test_written_aliases_with_changing_sizes():
    def bump(a, b, n):
        a.add_(1)
        return (a + b,)

    def views(base):
        return base[:-1], base[1:], len(base) - 1

    a, b, n = views(torch.zeros(5))
    inputs = described(a, written=True, dynamic_dims={0: 2}), described(b, dynamic_dims={0: 2}), n
    compiled = compile_fn("aot_eager", bump, *inputs)
    for size in (5, 8):
        mine, theirs = torch.zeros(size), torch.zeros(size)
        assert_same([*compiled(*views(mine)), mine], [*bump(*views(theirs)), theirs])


def test_a_written_non_leaf_with_changing_sizes_has_eagers_gradient():
    def scale(x, n):
        return (x.mul_(3).sin(),)

    hidden = torch.randn(3, requires_grad=True) * 1
    compiled = compile_fn(
        "aot_eager", scale, described(hidden, written=True, dynamic_dims={0: 1}), 3
    )
    x = torch.randn(5, requires_grad=True)
    assert_same(*(torch.autograd.grad(fn(x * 1, 5)[0].sum(), x) for fn in (compiled, scale)))
