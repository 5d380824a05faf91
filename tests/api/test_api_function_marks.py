"""Marks that change what a call becomes in the graph, and their counterparts in torch."""

import binascii
import collections
import dataclasses
import gc
import random
import struct
import weakref

import pytest
import torch
import torch._dynamo
from torch.utils.checkpoint import checkpoint

import magneto
from magneto import ExportError, GraphBreakError, _marks
from magneto._guards import extension
from magneto._torch import function_marks
from support import CountingBackend, assert_same, check, run_python

X = torch.linspace(-1, 1, 4)
INDUCTOR = pytest.param("inductor", marks=pytest.mark.slow)
both = pytest.mark.parametrize("marks", [magneto, torch._dynamo], ids=["magneto", "torch"])


@pytest.fixture(autouse=True)
def no_lasting_marks():
    before = dict(_marks.table)
    yield
    for key in _marks.table.keys() - before.keys():
        _marks.table.pop(key, None)


def targets(counter):
    return [
        [node.target for node in gm.graph.nodes if node.op.startswith("call")]
        for gm in counter.graphs
    ]


def refusal(fn, *args):
    with pytest.raises(GraphBreakError) as caught:
        magneto.compile(fn, backend="eager", fullgraph=True)(*args)
    return str(caught.value)


# assume_constant_result


@both
def test_a_constant_function_is_called_once_for_each_argument(marks):
    calls = []

    @marks.assume_constant_result
    def width(name):
        calls.append(name)
        return len(binascii.hexlify(name.encode()))

    compiled = magneto.compile(lambda x, name: x * width(name), backend="eager", fullgraph=True)
    for name in ["a", "bcd"] * 3:
        assert torch.equal(compiled(X, name), X * 2 * len(name))
    assert calls == ["a", "bcd"] and magneto.stats(compiled).graph_runs == 4


def test_each_replay_may_change_its_own_copy_of_a_constant():
    @magneto.assume_constant_result
    def start():
        return {"parts": [torch.ones(4), 2.5], "shape": torch.Size([4]), "names": {"a"}}

    def f(x):
        made = start()
        made["parts"].append(made["parts"][0].add_(x))
        made["names"].add("b")
        return made

    check(f, X, fullgraph=True)


def test_a_constant_keeps_the_identity_of_its_containers():
    log = []

    @magneto.assume_constant_result
    def fetch():
        fresh = []
        return log, fresh, fresh

    def f(x):
        shared, first, second = fetch()
        shared.append(1), first.append(2)
        return x + 1, second

    compiled = magneto.compile(f, backend="eager", fullgraph=True)
    assert [compiled(X)[1] for _ in range(3)] == [[2]] * 3
    assert log == [1] * 3 and magneto.stats(compiled).graph_runs == 2


def test_an_iterator_is_no_constant():
    numbers = magneto.assume_constant_result(lambda: iter([1, 2]))
    compiled = magneto.compile(lambda x: x.sin() + sum(numbers()), backend="eager")
    for _ in range(3):
        assert torch.equal(compiled(X), X.sin() + 3)
    assert magneto.stats(compiled).graph_runs


def test_a_constant_that_exists_outside_stays_itself():
    layer, total = torch.nn.Linear(4, 4), torch.zeros(4)
    fetch = magneto.assume_constant_result(lambda: (layer, layer.bias, total))

    def f(x):
        module, bias, running = fetch()
        running.add_(1)
        return module(x) + bias

    compiled = magneto.compile(f, backend="eager", fullgraph=True)
    for _ in range(3):
        compiled(X).sum().backward()
    assert total.tolist() == [3] * 4 and layer.bias.grad.tolist() == [6] * 4
    assert magneto.stats(compiled).graph_runs == 2


def test_a_constant_is_assumed_for_any_values_of_a_tensor_but_not_for_other_sizes():
    largest = magneto.assume_constant_result(lambda x: x.max().item())
    compiled = magneto.compile(lambda x: x + largest(x), backend="eager", fullgraph=True)
    assert [compiled(torch.full((2,), value))[0] for value in (1.0, 5.0)] == [2, 6]
    assert [compiled(torch.full((size,), float(size)))[0] for size in (3, 4, 5)] == [6, 8, 10]


def test_a_constant_belongs_to_its_object_and_its_closure_and_keeps_neither_alive():
    @dataclasses.dataclass
    class Options:
        scale: int

        @magneto.assume_constant_result
        def doubled(self):
            return self.scale * 2

    def closure(n):
        return magneto.assume_constant_result(lambda: n)

    compiled = magneto.compile(
        lambda x, options, get, n: x * options.doubled() + get() + Options(n).doubled(),
        backend="eager",
        fullgraph=True,
    )
    options, getters = [Options(1), Options(2)], [closure(10), closure(20)]
    for a, b, n in [(0, 0, 1), (1, 0, 1), (0, 1, 1), (0, 0, 2)] * 2:
        want = X * options[a].doubled() + getters[b]() + 2 * n
        assert torch.equal(compiled(X, options[a], getters[b], n), want)
    assert magneto.stats(compiled).graph_runs == 4
    references = list(map(weakref.ref, options + getters))
    del options, getters
    gc.collect()
    assert [each() for each in references] == [None] * 4


def test_what_cannot_be_a_constant_is_a_break():
    weight = torch.ones(4, requires_grad=True)
    doubled = magneto.assume_constant_result(lambda: weight * 2)
    apply = magneto.assume_constant_result(lambda function: function())
    assert "gradients" in refusal(lambda x: x * doubled(), X)
    assert "is given a new function" in refusal(lambda x: x * apply(lambda: 2), X)
    check(lambda x: x.sin() * doubled(), X, graphs=2)


def test_compiling_a_constant_function_itself_traces_it():
    compiled = magneto.compile(magneto.assume_constant_result(lambda x: x + 1), backend="eager")
    assert [compiled(torch.tensor(value)) for value in (1, 2)] == [2, 3]


# allow_in_graph and disallow_in_graph


@both
def test_an_allowed_function_is_one_node(marks):
    @marks.allow_in_graph
    def softmax(x, *, dims):
        struct.pack("i", 1)  # which would be a break
        return x.exp().sum(dims), [torch.tensor([1.0, 2.0])]

    def f(x):
        total, (pair,) = softmax(x.sin(), dims=[0])
        return total * pair * len(pair)

    assert targets(check(f, X, fullgraph=True))[0][:2] == ["sin", softmax]


@pytest.mark.parametrize("backend", ["eager", "aot_eager", INDUCTOR])
def test_an_allowed_function_may_write_draw_and_have_gradients(backend):
    @magneto.allow_in_graph
    def noisy(x, count):
        count.add_(1)
        return x * torch.rand_like(x)

    def f(x, count):
        return noisy(x, count) + count

    weight = X.clone().requires_grad_(backend == "aot_eager")
    compiled, results = magneto.compile(f, backend=backend, fullgraph=True), []
    for function in (f, compiled):
        torch.manual_seed(0)
        count = torch.zeros(4)
        outputs = [function(weight, count) for _ in range(3)]
        gradient = torch.autograd.grad(sum(outputs).sum(), weight) if weight.requires_grad else ()
        results.append([outputs, count, gradient])
    assert_same(results[1], results[0])
    assert magneto.stats(compiled).graph_runs == 2


@pytest.mark.parametrize("backend", ["eager", "aot_eager"])
def test_an_allowed_function_takes_sizes_that_vary(backend):
    doubled = magneto.allow_in_graph(lambda x, n: torch.cat([x, x]) / n)
    halves = magneto.allow_in_graph(lambda x: x.split(4))

    def f(x):
        y = doubled(x, x.shape[0])
        return y.view(y.shape[0] // 2, 2)

    for function, recordings in ((f, 2), (lambda x: torch.cat(halves(x)), 3)):
        compiled = magneto.compile(function, backend=backend, fullgraph=True)
        for size in (5, 6, 7, 10, 11):
            assert_same(compiled(x := torch.randn(size)), function(x))
        assert magneto.stats(compiled).recordings == recordings


def test_an_allowed_function_that_branches_on_values_is_right_on_a_tracing_backend():
    pick = magneto.allow_in_graph(lambda x: x.sin() if x.sum() > 0 else x.cos())
    compiled = magneto.compile(lambda x: pick(x + 1) * 2, backend="aot_eager")
    for x in (X, X - 5) * 2:
        assert_same(compiled(x), pick(x + 1) * 2)
    assert magneto.stats(compiled).graph_runs == 4


WEIGHT = torch.ones(4)
Pair = collections.namedtuple("Pair", "a b")


@pytest.mark.parametrize(
    ("function", "extra", "objection"),
    [
        (lambda x, extra: x * extra["k"], {"k": 2}, "is given a dict"),
        (lambda x, extra: x * extra.a, Pair(1, 2), "is given a Pair"),
        (lambda x, extra: (x, x.dim()), None, "returns a int"),
        (lambda x, extra: {"y": x}, None, "returns a dict"),
        (lambda x, extra: None, None, "returns no tensor"),
        (lambda x, extra: x * WEIGHT, None, "not among its arguments"),
        (lambda x, extra: WEIGHT, None, "not among its arguments"),
        (lambda x, extra: x * random.random(), None, "draws from Python's"),
        (lambda x, extra: extra.append(1) or x + 1, [], "changes a list"),
    ],
)
def test_a_call_that_no_node_can_hold_is_a_break(function, extra, objection):
    magneto.allow_in_graph(function)

    def f(x, extra):
        return function(x.sin(), extra), x.cos()

    assert targets(check(f, X, extra, graphs=2)) == [["sin"], ["cos"]]
    assert objection in refusal(f, X, extra)


def test_torchs_mark_on_a_function_that_fits_no_graph_is_traced_instead():
    scale = torch.compiler.allow_in_graph(lambda options: options["scale"])
    nonstrict = torch._dynamo.nonstrict_trace(lambda options: options["x"] * WEIGHT)
    check(lambda x: nonstrict({"x": x}) * scale({"scale": 2}), X, fullgraph=True)


def test_what_only_sets_options_of_dynamo_is_traced():
    check(torch._dynamo.dont_skip_tracing(lambda x: x.sin()), X, fullgraph=True)


@pytest.mark.parametrize(
    "use",
    [
        lambda f, x: torch.vmap(f)(x),
        lambda f, x: torch.func.grad(lambda y: f(y).sum())(x),
        lambda f, x: checkpoint(f, x.detach().requires_grad_(), use_reentrant=False),
    ],
)
def test_an_allowed_function_inside_a_transform(use):
    squared = magneto.allow_in_graph(lambda x: x * x)
    [gm] = check(lambda x: use(squared, x), X, fullgraph=True).graphs
    assert any(node.target is squared for each in gm.modules() for node in each.graph.nodes)


@both
def test_a_disallowed_operator_is_a_break_until_it_is_allowed(marks):
    counter = CountingBackend()
    compiled = magneto.compile(lambda x: torch.hypot(x.sin(), x).cos(), backend=counter)
    try:
        for change in (None, marks.disallow_in_graph, marks.allow_in_graph):
            assert change is None or change([torch.hypot]) == [torch.hypot]
            runs = counter.runs
            for _ in range(5):
                assert torch.equal(compiled(X), torch.hypot(X.sin(), X).cos())
            assert counter.runs - runs == (8 if change is marks.disallow_in_graph else 4)
    finally:
        torch._dynamo.trace_rules._disallowed_callable_ids.remove(id(torch.hypot))
        torch._dynamo.trace_rules._allowed_callable_ids.remove(id(torch.hypot))
    assert targets(counter) == [["sin", torch.hypot, "cos"], ["sin"], ["cos"]]


@pytest.mark.parametrize(
    ("marked", "call", "name"),
    [
        (torch.Tensor.tan, lambda x: x.tan(), "Tensor.tan"),
        (torch.nn.functional.softsign, lambda x: torch.nn.Softsign()(x), "softsign"),
        (torch.ops.aten.tan.default, lambda x: torch.ops.aten.tan.default(x), "aten.tan.default"),
    ],
)
def test_methods_and_operators_can_be_disallowed(marked, call, name):
    magneto.disallow_in_graph(marked)
    assert targets(check(lambda x: call(x.sin()).cos(), X, graphs=2)) == [["sin"], ["cos"]]
    assert f"{name} is marked with disallow_in_graph" in refusal(call, X)
    with pytest.raises(ExportError, match="disallow_in_graph"):
        magneto.export(call, (X,))


# substitute_in_graph


@pytest.mark.parametrize(
    ("marks", "original"), [(magneto, binascii.crc32), (torch.compiler, binascii.crc_hqx)]
)
def test_a_substitute_is_traced_in_place_of_the_original(marks, original):
    def f(x):
        return x.sin() * original(b"", 7)

    compiled, traced = magneto.compile(f, backend=(counter := CountingBackend())), []
    for _ in range(5):
        compiled(X)

    @marks.substitute_in_graph(original, skip_signature_check=True)
    def checksum(data, start):
        traced.append(data)
        return start

    assert checksum(b"a", 0) == original(b"a", 0) and not traced
    for _ in range(3):
        assert torch.equal(compiled(X), f(X))
    assert traced == [b""] * 3 and targets(counter)[-1][0] == "sin" and len(counter.graphs) == 3
    check(lambda x: x * checksum(b"", 3), X, fullgraph=True)


def test_constants_fold_through_the_original():
    @magneto.substitute_in_graph(binascii.crc32, can_constant_fold_through=True)
    def crc32(data, crc=0, /):
        raise AssertionError("not for constants")

    check(lambda x, data: x * (binascii.crc32(data) % 7), X, b"text", fullgraph=True)


def test_a_substitute_may_fall_back_on_the_original():
    @magneto.substitute_in_graph(binascii.crc32)
    def crc32(data, crc=0, /):
        return binascii.crc32(data, crc) if data else crc

    check(lambda x: x.sin() * binascii.crc32(b"a"), X, graphs=2)


def test_a_bad_substitute_is_refused():
    register = magneto.substitute_in_graph(binascii.crc32)
    with pytest.raises(
        TypeError, match=r"mismatch: crc32 takes \(data, crc=0, /\).*takes \(data\)"
    ):
        register(lambda data: 0)
    with pytest.raises(TypeError, match="must be another Python function"):
        register(len)
    register(lambda *args, **kwargs: 0)
    with pytest.raises(ValueError, match="already has a substitute"):
        register(lambda data, crc=0: 0)


# Operators that are not PT2 compliant


@pytest.fixture(scope="module")
def operators():
    with torch.library._scoped_library("marks_test", "DEF") as library:
        for schema, tags in (
            ("mixed(Tensor x) -> Tensor", ()),
            ("mixed.good(Tensor x, int n) -> Tensor", (torch.Tag.pt2_compliant_tag,)),
        ):
            library.define(schema, tags=tags)
            library.impl(
                schema.partition("(")[0], lambda x, n=1: x + n, "CompositeImplicitAutograd"
            )
        yield torch.ops.marks_test


@pytest.mark.parametrize("settings", [magneto.config, torch._dynamo.config])
def test_only_compliant_operators_are_admitted(operators, settings):
    @torch.library.custom_op("marks_test_made::double", mutates_args=())
    def double(x: torch.Tensor) -> torch.Tensor:
        return x * 2

    double.register_fake(torch.empty_like)
    mixed = operators.mixed
    with settings.patch(only_allow_pt2_compliant_ops=True):
        check(lambda x: double(mixed.good(mixed(x, 2), 3)), X, fullgraph=True)
        for op in (mixed, mixed.default):
            assert "marks_test.mixed" in refusal(lambda x, op: op(x), X, op)
        with pytest.raises(ExportError, match="not PT2 compliant"):
            magneto.export(lambda x: mixed(x), (X,))


def test_the_setting_counts_for_traces_that_exist(operators, monkeypatch):
    counter = CountingBackend()
    compiled = magneto.compile(lambda x: operators.mixed(x.sin()).cos(), backend=counter)

    def graphs_per_call():
        for _ in range(5):
            runs = counter.runs
            assert torch.equal(compiled(X), (X.sin() + 1).cos())
        return counter.runs - runs

    assert graphs_per_call() == 1
    with magneto.config.patch(only_allow_pt2_compliant_ops=True):
        assert graphs_per_call() == 2
    assert graphs_per_call() == 1
    monkeypatch.setenv("MAGNETO_ONLY_ALLOW_PT2_COMPLIANT_OPS", "1")
    assert graphs_per_call() == 2


# All marks


@pytest.mark.parametrize(
    ("mark", "expected"),
    [
        (magneto.skip, ["cos"]),
        (torch._dynamo.decorators.skip, ["cos"]),
        (magneto.assume_constant_result, ["clone", "cos"]),
        (torch.compiler.assume_constant_result, ["clone", "cos"]),
        (magneto.allow_in_graph, ["helper", "cos"]),
        (torch.compiler.allow_in_graph, ["helper", "cos"]),
        (magneto.disallow_in_graph, ["cos"]),
    ],
)
def test_a_late_mark_counts_for_its_own_function_alone(mark, expected):
    def closure():
        def helper(x):
            return x.sin()

        return helper

    marked, other, counter = closure(), closure(), CountingBackend()
    compiled = magneto.compile(lambda f, x: f(x).cos(), backend=counter)
    for function in (marked, other) * 4:
        compiled(function, X)
    mark(marked)
    for function in (marked, other) * 2:
        assert torch.equal(compiled(function, X), X.sin().cos())
    names = [[getattr(each, "__name__", each) for each in graph] for graph in targets(counter)]
    assert names == [["sin", "cos"], expected] and magneto.stats(compiled).recordings == 2


def test_replays_of_unmarked_code_do_not_ask_for_marks(monkeypatch):
    if not extension.is_usable():
        pytest.skip("needs the C extension")
    compiled = magneto.compile(torch.nn.Sequential(torch.nn.Linear(4, 4)), backend="eager")
    for _ in range(5):
        compiled(X)
    monkeypatch.setattr(function_marks, "kind_of", lambda target: pytest.fail("it asked"))
    compiled(X)
    assert magneto.stats(compiled).graph_runs == 5


def test_a_mark_goes_with_its_function():
    function = magneto.allow_in_graph(lambda x: x)
    key, reference = id(function), weakref.ref(function)
    del function
    assert reference() is None and key not in _marks.table


def test_export_and_capture_honour_marks():
    scale = magneto.assume_constant_result(lambda: (struct.calcsize("i"), torch.arange(3.0).sum()))
    doubled = magneto.allow_in_graph(lambda x: torch.cat([x, x]))
    magneto.substitute_in_graph(binascii.crc32)(lambda data, crc=0: crc)

    def f(x):
        return doubled(x) * scale()[0] + scale()[1] + binascii.crc32(b"", x.shape[0])

    program = magneto.export(f, (X,), dynamic_shapes=({0: torch.export.Dim("n")},))
    assert_same(program.module()(x := torch.randn(7)), f(x))
    assert_same(magneto.capture(f)(X)[0](X * 2), f(X * 2))


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ([torch.sin, 3], "takes a callable"),
        (torch.nn.Tanh().forward, "Mark the function in its class"),
        ([].append, "Mark the function in its class"),
        (str.split, "a method of a built-in type"),
    ],
)
def test_bad_input_marks_nothing(given, message):
    with pytest.raises(TypeError, match=message):
        magneto.disallow_in_graph(given)
    assert id(torch.sin) not in _marks.table


def test_marking_does_not_import_torch(tmp_path):
    source = """
        import sys, zlib
        import magneto

        for name in "disable skip assume_constant_result allow_in_graph disallow_in_graph".split():
            assert getattr(magneto, name)(lambda: 1)() == 1
        magneto.substitute_in_graph(zlib.crc32)(lambda data, value=0: 0)
        with magneto.disable():
            print("torch" in sys.modules)
    """
    done = run_python(source, tmp_path)
    assert done.stdout == "False\n", done.stderr


STORING = """
    import os, sys
    import torch, magneto

    FACTOR = int(os.environ["FACTOR"])

    def skipped(x): return x.sin()
    def constant(): return FACTOR
    def original(x): return x + 1
    def substitute(x): return 1 + x.clone()
    def module(x): return layer(x)
    def disabled(x): return x.exp()
    def allowed(x): return x.tan()

    def backend(gm, example_inputs):
        names.extend(node.name for node in gm.graph.nodes if node.op.startswith("call"))
        return gm.forward

    def run_all(cache):
        magneto.config.cache_dir = cache
        for f in (
            lambda x: skipped(x).cos(),
            lambda x: original(x),
            lambda x: module(x).cos(),
            lambda x: disabled(x).cos(),
            lambda x: torch.sub(x, 1).cos(),
            lambda x: allowed(x),
            lambda x: x * constant(),
        ):
            compiled, x = magneto.compile(f, backend=backend), torch.ones(2)
            assert all(torch.equal(compiled(x), f(x)) for _ in range(2))
            print(*names, magneto.stats(compiled).recordings, end=", ")
            names.clear()
        magneto.wait()
        magneto.reset()

    layer, names = torch.nn.Tanh(), []
    run_all(os.environ["PLAIN"])
    magneto.skip(skipped)
    magneto.assume_constant_result(constant)
    magneto.substitute_in_graph(original)(substitute)
    magneto.disable(layer)
    disabled = magneto.disable(disabled)
    magneto.allow_in_graph(allowed)
    magneto.disallow_in_graph(torch.sub)
    run_all(os.environ["MARKED"])
    assert "torch._dynamo" not in sys.modules
"""
PLAIN = "sin cos {0}, add {0}, tanh cos {0}, exp cos {0}, sub cos {0}, tan {0}, mul {1}, "
MARKED = "cos {0}, clone add {0}, cos {0}, cos {0}, cos {0}, allowed 1, mul 1, "


def test_stored_traces_serve_only_a_process_with_the_same_marks(tmp_path):
    a, b = str(tmp_path / "a"), str(tmp_path / "b")
    for run, (plain, marked, recordings) in enumerate([(a, b, 1), (b, a, 1), (a, b, 0)]):
        done = run_python(STORING, tmp_path, PLAIN=plain, MARKED=marked, FACTOR=str(run + 2))
        assert done.stdout == (PLAIN + MARKED).format(recordings, 1), done.stderr


@pytest.mark.slow
def test_a_mark_counts_when_dynamo_is_imported_only_after_the_recording(tmp_path):
    source = """
        import torch, magneto

        compiled = magneto.compile(lambda x: torch.sub(x.sin(), 1).cos(), backend="eager")
        for call in range(12):
            if call == 6:
                torch._dynamo.disallow_in_graph(torch.sub)
            compiled(torch.ones(2))
        print(magneto.stats(compiled).graph_runs)
    """
    done = run_python(source, tmp_path, MAGNETO_CACHE="0")
    assert done.stdout == "15\n", done.stderr
