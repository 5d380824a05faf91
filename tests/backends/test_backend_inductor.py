import pytest
import torch
import torch.nn.functional as F
from backend_helpers import assert_same, compile_fn, described, run_script

from magneto._torch.openmp_errors import catch_in_parallel_regions


def test_inductor_runs_a_graph():
    def layer(x, w):
        return (F.linear(x, w).relu(),)

    x, w = torch.randn(2, 4), torch.nn.Parameter(torch.randn(4, 4))
    with torch.no_grad():
        assert_same(compile_fn("inductor", layer, x, w)(x, w), layer(x, w))


@pytest.mark.slow
@pytest.mark.parametrize(
    "settings",
    [
        {"mode": "reduce-overhead"},
        {"mode": "max-autotune"},
        {"options": {"freezing": True}},
        {"options": {"pre_grad_fusion_options": {"normalization_pass": {}, "batch_relu": {}}}},
    ],
    ids=str,
)
def test_modes_and_options_leave_weights_as_inputs(settings):
    def layer(x, w):
        halves = (x * w).split(2, 1)
        return (torch.cat([halves[1], halves[0]], 0).relu(),)

    x, w, other = torch.randn(2, 4), *(torch.nn.Parameter(torch.randn(4)) for _ in range(2))
    with torch.no_grad():
        assert_same(compile_fn("inductor", layer, x, w, **settings)(x, other), layer(x, other))


@pytest.mark.slow
def test_compile_fx_as_the_backend():
    from torch._inductor.compile_fx import compile_fx

    x = described(torch.randn(3), dynamic_dims={0: 1})
    compiled = compile_fn(compile_fx, lambda x, n: (x * n,), x, 3)
    assert compiled(torch.ones(5), 5)[0].tolist() == [5] * 5


@pytest.mark.slow
def test_a_new_process_hits_both_caches_and_gets_the_guards():
    script = """
        from torch._dynamo.utils import counters

        def fn(x, n, f):
            mode = call(x, torch.amp._enter_autocast, "cpu", torch.bfloat16, True, True)
            y = x.sin().mul(f.item()).sum()
            call(x, torch.amp._exit_autocast, mode)
            return (y,)

        x, f, backend = torch.ones(6, requires_grad=True), as_float(2.0), Counting("inductor")
        inputs = described(x, dynamic_dims={0: 1}), 6, described(f, is_float=True)
        compiled = compile_fn(backend, fn, *inputs)
        hits = [counters["aot_autograd"]["autograd_cache_hit"]]
        hits += [counters["inductor"]["fxgraph_cache_hit"]]
        x = torch.ones(5000, requires_grad=True)
        assert_same(compiled(x, 5000, f), graph_of(fn)(x, 5000, f), rtol=1e-4, atol=0)
        graphs = backend.graphs
        counters.clear()
        plain = described(x.data, dynamic_dims={0: 1})
        compile_fn("inductor", lambda x, n: (x.cos(),), plain, 5000)
        print(*hits, counters["aot_autograd"]["autograd_cache_hit"], graphs)
    """
    cold_graphs = run_script(script).split()[-1]
    assert run_script(script) == f"1 2 1 {cold_graphs}"


@pytest.mark.slow
def test_a_bad_index_raises_with_several_threads():
    printed = run_script("""
        torch.set_num_threads(2)
        table, good = torch.randn(50, 256), torch.randint(50, (4, 512))
        bad = good.clone()
        bad[3, 400] = 50

        def embed(table, index):
            rows = torch.nn.functional.embedding(index, table)
            return rows.softmax(-1), rows.sum(), table[0][index].exp()

        compiled = compile_fn("inductor", embed, table, good)
        try:
            compiled(table, bad)
        except RuntimeError as error:
            print("index out of bounds" in str(error))
        assert_same(compiled(table, good), embed(table, good), rtol=1e-3, atol=1e-3)
    """)
    assert printed == "True"


def test_only_parallel_regions_that_can_throw_are_changed():
    kernel = "\n".join(
        [
            *("#pragma omp parallel", "{", "#pragma omp for collapse(2)"),
            *("for(i)", "{", "for(j)", "{", "WORK;", "}", "}", "}"),
        ]
    )
    assert catch_in_parallel_regions(kernel) == kernel
    lines = catch_in_parallel_regions(kernel.replace("WORK", "TORCH_CHECK(ok)")).splitlines()
    check = lines.index("TORCH_CHECK(ok);")
    assert lines[check - 1].endswith("try {")
    assert lines[check + 1].startswith("} catch")
    assert "rethrow_exception" in lines[-1]


@pytest.mark.slow
def test_a_missing_compiler_is_an_ordinary_error(tmp_path):
    script = """
        try:
            compile_fn("inductor", lambda x: (x.sin(),), torch.ones(3))
        except Exception as error:
            print("C++ compiler" in str(error))
    """
    environment = {"CXX": str(tmp_path / "absent"), "TORCHINDUCTOR_CACHE_DIR": str(tmp_path)}
    assert run_script(script, **environment) == "True"


def test_results_have_eagers_strides_where_inductor_rewrites_the_operation():
    def joined(x, rows):
        turned, last = (x + 1).transpose(1, 2), x.contiguous(memory_format=torch.channels_last)
        empty = x.new_empty(0)
        lists = [empty, turned], [turned], [last], [empty, last], [last, last], [last, empty, -last]
        others = last.index_select(1, rows), last.roll(1, 1), last.roll(1), turned.roll(2, -1)
        shuffled = (F.channel_shuffle(last, groups) for groups in (1, 2))
        return *(torch.cat(each, -2) for each in lists), *others, *shuffled

    args = torch.randn(2, 8, 3, 5), torch.arange(2)
    got, want = compile_fn("inductor", joined, *args)(*args), joined(*args)
    assert_same(got, want)
    assert [each.stride() for each in got] == [each.stride() for each in want]
