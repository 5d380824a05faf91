import gc

import pytest
import torch
import torch.nn.functional as F
from backend_helpers import Counting, as_float, assert_same, compile_fn, described
from torch.multiprocessing.reductions import StorageWeakRef

import magneto
from magneto._backends.owned_results import with_owned_results


def replayed(fn, *inputs, backend="inductor"):
    return compile_fn(backend, fn, *inputs, mode="reduce-overhead")


@pytest.fixture
def recordings():
    """Counts the CUDA graphs recorded in a test, and checks that none was skipped."""
    from torch._dynamo.utils import counters
    from torch._inductor.cudagraph_trees import get_manager, reset_cudagraph_trees

    def count(nodes):
        return sum(1 + count(n.children.values()) for group in nodes for n in group)

    reset_cudagraph_trees()
    counters.clear()
    yield lambda: count(get_manager(0).roots.values())
    assert not counters["inductor"]["cudagraph_skips"]


@pytest.mark.parametrize("requires_grad", [False, True])
def test_copies_keep_aliases_strides_and_history(requires_grad):
    kept = []

    def fn(x):
        y = x * 2
        kept[:] = y, y[1], x[0], (x + 1)[:, ::2], (x + 2).t(), x.detach().long(), 3, y
        return kept

    x = torch.randn(2, 4, requires_grad=requires_grad)
    got = with_owned_results(fn)(x)
    assert_same(got, kept)
    assert [got[i].stride() for i in range(6)] == [kept[i].stride() for i in range(6)]
    moved = [got[i].data_ptr() != kept[i].data_ptr() for i in range(6)]
    assert moved == [True, True, False, True, True, True]
    assert got[0] is got[7]
    got[1].mul_(3)
    kept[1].mul_(3)
    assert_same(got, kept)
    if requires_grad:
        totals = [sum(y.square().sum() for y in ys[:5]) for ys in (got, kept)]
        assert_same(*(torch.autograd.grad(total, x, retain_graph=True) for total in totals))


@pytest.mark.gpu
def test_results_survive_later_calls_of_several_graphs(recordings):
    def first(x, w):
        y = (x @ w).relu()
        return y, y[0], x[1], y.argmax(1), y.sum()

    def second(y, w):
        return ((y @ w).tanh(),)

    def observe(f, g):
        seen = []
        for x in xs:
            results = f(x, w)
            seen += [*results, *g(*g(results[0], w), w)]
        return seen

    xs, w = torch.randn(8, 4, 4, device="cuda"), torch.nn.Parameter(torch.randn(4, 4).cuda())
    with torch.no_grad():
        compiled = replayed(first, xs[0], w), replayed(second, xs[0], w)
        got = observe(*compiled)
        assert_same(got, observe(first, second))
    assert recordings() == 2


@pytest.mark.gpu
def test_training_with_accumulated_and_kept_gradients(recordings):
    def loss(x, w):
        return ((x @ w).sin().square().sum(),)

    def observe(fn):
        seen, w.grad = [], None
        for x in xs:
            (a,), (b,) = fn(x, w), fn(x + 1, w)
            seen += [a, b, *torch.autograd.grad(a, w, retain_graph=True)]
            (a + b).backward()
        return [*seen, w.grad]

    xs, w = torch.randn(12, 4, 4, device="cuda"), torch.nn.Parameter(torch.randn(4, 4).cuda())
    compiled = replayed(loss, xs[0], w)
    assert_same(observe(compiled), observe(loss), rtol=1e-3, atol=1e-3)
    assert 0 < recordings() <= 6


@pytest.mark.gpu
def test_floats_draws_and_written_buffers_replay(recordings):
    def step(f, state, x):
        torch.rand_like(x)
        state.add_(F.dropout(x, 0.5), alpha=f.item())
        return (state * f.item() + torch.randn_like(x),)

    def observe(fn):
        state = torch.zeros_like(x)
        torch.manual_seed(0)
        return [*(fn(as_float(0.1 * n), state, x)[0] for n in range(6)), state]

    x, counting = torch.randn(8, device="cuda", dtype=torch.float64), Counting("inductor")
    state = described(torch.zeros_like(x), written=True, static=True)
    compiled = replayed(step, described(as_float(1.0), is_float=True), state, x, backend=counting)
    assert_same(observe(compiled), observe(step), rtol=1e-12, atol=1e-12)
    assert (counting.graphs, recordings()) == (1, 1)


@pytest.mark.gpu
def test_other_weights_and_sizes_replay_and_are_freed(recordings):
    def layer(x, n, w):
        return ((x @ w).relu(),)

    weights = [torch.nn.Parameter(torch.randn(4, 4, device="cuda")) for _ in range(2)]
    with torch.no_grad():
        example = described(torch.randn(3, 4, device="cuda"), dynamic_dims={0: 1})
        compiled = replayed(layer, example, 3, weights[0])
        for step in range(16):
            x = torch.randn(3 + step // 2 % 2, 4, device="cuda")
            arguments = x, len(x), weights[step % 2]
            assert_same(compiled(*arguments), layer(*arguments))
    assert recordings() == 4
    storages = [StorageWeakRef(weight.untyped_storage()) for weight in weights]
    del weights, arguments
    gc.collect()
    assert all(storage.expired() for storage in storages)


@pytest.mark.gpu
def test_running_the_examples_leaves_the_gpus_generator_alone():
    def backend(gm, examples):
        gm(*examples)
        return gm.forward

    state = torch.cuda.get_rng_state()
    compile_fn(backend, lambda x: (torch.rand_like(x),), torch.ones(3, device="cuda"))
    assert torch.equal(state, torch.cuda.get_rng_state())


@pytest.mark.gpu
@pytest.mark.parametrize("mode", [None, "reduce-overhead"])
def test_a_custom_backward_runs_on_every_step(mode):
    scales = []

    class Reverse(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x * 2

        @staticmethod
        def backward(ctx, gradient):
            return gradient * scales[-1]

    def loss(x, weight):
        return Reverse.apply(x @ weight).sin().sum()

    compiled = magneto.compile(loss, mode=mode, fullgraph=True)
    weight = torch.nn.Parameter(torch.randn(4, 4, device="cuda"))
    for step in range(6):
        scales.append(-1.0 - step)
        x = torch.randn(2, 4, device="cuda")
        got, want = (torch.autograd.grad(fn(x, weight), weight)[0] for fn in (compiled, loss))
        torch.testing.assert_close(got, want, rtol=1e-4, atol=1e-4)
    assert magneto.stats(compiled).graph_runs == 5
