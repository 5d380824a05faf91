"""Sizes and numbers that change between calls, and sizes that depend on values."""

import pytest
import torch
import transformers
from torch import nn

import magneto
from support import CountingBackend, assert_same

BACKENDS = ["eager", "aot_eager", pytest.param("inductor", marks=pytest.mark.slow)]


def serve(fn, calls, backend="eager", **settings):
    """Gives the number of graphs and of recordings."""
    counter = CountingBackend(backend)
    compiled = magneto.compile(fn, backend=counter, **settings)
    for args in calls:
        assert_same(compiled(*args), fn(*args), loose=True)
    assert counter.runs
    return len(counter.graphs), magneto.stats(compiled).recordings


def batches(*shapes):
    return [(torch.randn(shape),) for shape in shapes]


@pytest.mark.parametrize(("dynamic", "graphs"), [(None, 2), (True, 1), (False, 4)])
def test_each_policy(dynamic, graphs):
    calls = batches((3, 4), (5, 4), (7, 4), (9, 4), (9, 4))
    assert serve(nn.Linear(4, 2), calls, dynamic=dynamic) == (graphs, graphs)


def test_only_what_changed_is_generalised_and_parameters_never_are():
    counter = CountingBackend()
    compiled = magneto.compile(nn.Linear(4, 2), backend=counter)
    for n in (3, 5):
        compiled(torch.randn(n, 4))
    described = [
        n.meta["magneto_input"] for n in counter.graphs[1].graph.find_nodes(op="placeholder")
    ]
    assert [list(each.dynamic_dims) for each in described] == [[], [0], [], []]


def test_size_one_needs_no_graph_of_its_own_where_it_is_the_same():
    def fn(x):
        y = (x + x.mean(0)).transpose(0, 1).reshape(x.shape[1], -1)
        return y / y.shape[1], y.shape

    assert serve(fn, batches((3, 4), (1, 4), (5, 1), (1, 1)), dynamic=True) == (1, 1)


def test_size_one_gets_its_own_where_it_differs():
    def fn(x, y):
        return (x + y).shape, x[2:].shape, x.squeeze().dim(), x * 2

    sizes = [(4, 4), (1, 4), (4, 1), (1, 1), (0, 1), (5, 5), (5, 5)]
    serve(fn, [(torch.randn(a), torch.randn(b)) for a, b in sizes], dynamic=True)


@pytest.mark.parametrize("backend", BACKENDS)
def test_strides_may_vary_with_sizes(backend):
    wide = torch.randn(8, 16)
    calls = [(wide[:n, :m],) for n, m in [(2, 3), (3, 4), (4, 5), (5, 6)]] + [(wide.t(),)]
    assert serve(lambda x: x.reshape(-1).cumsum(0) * x.shape[1], calls, backend)[1] == 2


@pytest.mark.parametrize("backend", BACKENDS)
def test_floats_are_inputs_in_double_precision(backend):
    x = torch.ones(3, dtype=torch.float64)
    calls = [(x, 1 + k * 1e-12) for k in range(1, 7)]
    assert serve(lambda x, t: (x * t - 1) * 1e12 + t / 2, calls, backend) == (2, 2)


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_backend_guard_in_the_backward_is_honoured(backend):
    weight = torch.randn(2, requires_grad=True)

    def fn(x):
        return (x * weight).sin()

    compiled = magneto.compile(fn, backend=backend, dynamic=True)
    for rows in (5, 9, 5000, 1):
        x = torch.randn(rows, 2)
        got, want = (torch.autograd.grad(f(x).sum(), weight) for f in (compiled, fn))
        torch.testing.assert_close(got, want, rtol=1e-3, atol=1e-3)
    assert magneto.stats(compiled).recordings == 1


def masked(x):
    kept = x[x > 0]
    return kept * kept.shape[0], kept.shape


def found(x):
    where = x.gt(0).nonzero()
    return x.new_ones(where.size(0), where.size(1)).sum(0), where.numel()


def distinct(x):
    return x.round().unique().sum()


def sized_by_item(x):
    n = (x > 0).sum().item()
    torch._check(n >= 0)
    torch._check(n <= x.shape[0])
    return torch.zeros(n) + 1, x[:n].sum()


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("fn", [masked, found, distinct, sized_by_item])
def test_sizes_from_values_stay_in_the_graph(fn, backend):
    calls = [(torch.arange(8.0) - k,) for k in (3, 5, 6, 9, -1)]
    assert serve(fn, calls, backend, fullgraph=True) == (1, 1)


@pytest.mark.parametrize("backend", BACKENDS)
def test_check_is_a_run_time_assertion(backend):
    def fn(x):
        n = x.sum().item()
        torch._check(n < 10, lambda: f"{n} is too many")
        return x * 2

    compiled = magneto.compile(fn, backend=backend, fullgraph=True)
    for _ in range(2):
        assert compiled(torch.tensor([1, 2])).tolist() == [2, 4]
    with pytest.raises(RuntimeError, match="12 is too many"):
        compiled(torch.tensor([6, 6]))
    assert magneto.stats(compiled).graph_runs == magneto.stats(compiled).recordings == 1


def test_a_branch_on_a_size_from_values_is_a_break():
    def fn(x):
        kept = x[x > 0]
        return kept.sum() if len(kept) > 2 else kept.new_zeros(())

    serve(fn, [(torch.arange(8.0) - k,) for k in (3, 6, 2, 7, 1)])
    with pytest.raises(magneto.GraphBreakError):
        magneto.compile(fn, backend="eager", fullgraph=True)(torch.ones(3))


def test_logging_a_loss_never_recompiles():
    log = []
    compiled = magneto.compile(lambda x: log.append(x.sum().item()), backend="eager")
    for k in range(6):
        compiled(torch.full((2,), float(k)))
    assert log == [0, 2, 4, 6, 8, 10]
    assert (magneto.stats(compiled).recordings, magneto.stats(compiled).graph_runs) == (1, 5)


def tiny_llama():
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 2, "vocab_size": 99}
    config = transformers.LlamaConfig(num_attention_heads=4, num_key_value_heads=2, **sizes)
    torch.manual_seed(0)
    return transformers.LlamaForCausalLM(config).eval()


def generate_each(generate, model, lengths, batch=1, **options):
    for length in lengths:
        ids = torch.randint(5, 99, (batch, length))
        mask = torch.ones_like(ids)
        mask[1:, 0] = 0
        settings = {"max_new_tokens": 4, "min_new_tokens": 4, "pad_token_id": 0, **options}
        want = model.generate(ids, attention_mask=mask, **settings)
        assert torch.equal(generate(ids, attention_mask=mask, **settings), want)


@pytest.mark.parametrize(
    "options", [{}, {"batch": 3}, {"num_beams": 2}, {"cache_implementation": "static"}], ids=str
)
def test_generation_settles_on_four_graphs(options):
    model, counter = tiny_llama(), CountingBackend()
    compiled = magneto.compile(model, backend=counter)
    generate_each(compiled.generate, model, (5, 9, 3, 12, 7), **options)
    assert len(counter.graphs) <= 4
    assert magneto.stats(compiled).recordings <= 4 < counter.runs


def test_compiled_generate_stops_recording():
    model = tiny_llama()
    compiled = magneto.compile(model.generate, backend="eager")
    generate_each(compiled, model, (5, 9, 3, 12))
    settled = magneto.stats(compiled)
    generate_each(compiled, model, (7, 15, 4))
    now = magneto.stats(compiled)
    assert (now.graphs, now.recordings) == (settled.graphs, settled.recordings)
    assert now.graph_runs >= settled.graph_runs + 12


@pytest.mark.parametrize("dynamic", [None, True])
def test_an_item_as_an_index_stays_in_the_graph(dynamic):
    def fn(x, chosen):
        y = x.cumsum(0)
        return y[chosen.item()], y[None, ..., chosen.item() - 1]

    compiled = magneto.compile(fn, backend="aot_eager", dynamic=dynamic, fullgraph=True)
    for chosen in (1, 2, -1):
        args = torch.randn(4, 3), torch.tensor(chosen)
        assert_same(compiled(*args), fn(*args))
    assert (magneto.stats(compiled).recordings, magneto.stats(compiled).graph_runs) == (1, 2)


def test_a_result_that_is_its_operand_for_some_strides():
    def tagged(x):
        x.tag = 1
        return x

    def has_tag(x):
        return x + hasattr(x.contiguous(), "tag")

    def is_same(x):
        return x + (x.contiguous() is x)

    def set_tag(x):
        x.contiguous().other = 2
        return x + getattr(x, "other", 0)

    makers = [lambda: torch.ones(3, 4).t(), lambda: torch.ones(2, 5)] * 2
    makers += [lambda make=make: tagged(make()) for make in makers]
    for fn in (has_tag, is_same, set_tag):
        compiled = magneto.compile(fn, backend="eager", dynamic=True)
        for make in makers:
            assert_same(compiled(make()), fn(make()))
        assert magneto.stats(compiled).graph_runs >= 4
