"""`nested_compile_region`: what is recorded, what is outlined, and what Inductor makes of it."""

import pytest
import torch
import torch.nn.functional as F
from torch._inductor.graph import GraphLowering

import magneto
from magneto._backends import regions, torch_compilers
from magneto._torch.fake_inputs import FakeScope
from support import check

MARKS = [magneto.nested_compile_region, torch.compiler.nested_compile_region]
either_mark = pytest.mark.parametrize("mark", MARKS, ids=["magneto", "torch"])


def regions_of(gm):
    return [node.meta.get("region") for node in gm.graph.nodes if node.op.startswith("call")]


@either_mark
def test_each_outermost_marked_call_is_numbered_in_a_flat_graph(mark):
    inner = mark(lambda x: x.cos())

    @mark()
    def outer(x, log, *, function=2):
        log.append(function)
        return inner(x.sin()) * function

    def program(x, log):
        x = x + 1
        for _ in range(2):
            x = outer(x, log, function=3)
        return inner(x.relu())

    [gm] = check(program, torch.randn(3), [], fullgraph=True).graphs
    assert regions_of(gm) == [None, 0, 0, 0, 1, 1, 1, None, 2]


@either_mark
def test_a_function_can_be_marked_inside_compiled_code(mark):
    def program(x):
        wave = mark(lambda x: x.sin().cos())
        return wave(wave(x))

    [gm] = check(program, torch.randn(3), fullgraph=True).graphs
    assert regions_of(gm) == [0, 0, 1, 1]


@either_mark
def test_a_break_inside_a_marked_call(mark):
    @mark
    def halves(x):
        x = x.sin()
        magneto.graph_break()
        return x.cos()

    counter = check(lambda x: halves(halves(x).relu()), torch.randn(3), graphs=3)
    assert [regions_of(gm) for gm in counter.graphs] == [[0], [0, None, 1], [0]]


@either_mark
def test_a_marked_function_is_guarded_like_any_other(mark):
    class Scale(torch.nn.Module):
        act = torch.sin

        @mark
        def forward(self, x):
            return self.act(x)

    model, x = Scale(), torch.randn(3)
    compiled = magneto.compile(model, backend="eager", fullgraph=True)
    for model.act in (torch.sin, torch.sin, torch.cos, torch.cos):
        assert torch.equal(compiled(x), model.act(x))
    assert magneto.stats(compiled).recordings == 2


@pytest.mark.parametrize("wrong", [3, torch.nn.Linear])
def test_only_a_function_can_be_marked(wrong):
    with pytest.raises(TypeError, match="marks a function"):
        magneto.nested_compile_region(wrong)


region = magneto.nested_compile_region
layer = region(lambda x, w: (x @ w).tanh() + x)
noisy = region(lambda x, w: F.dropout(x @ w, 0.5) + F.dropout(x, 0.2))
scaled = region(lambda x, factor: x.sin() * factor)
pair = region(lambda x, w: (x.sin(), x @ w))


def arguments(rows=4, grad=False):
    return [torch.randn(shape, requires_grad=grad) for shape in [(rows, 8), (8, 8), (8, 8)]]


def subgraph_calls(gm):
    calls = gm.graph.find_nodes(op="call_function", target=torch.ops.higher_order.invoke_subgraph)
    return [int(call.args[1].removeprefix("region_")) for call in calls]


def run_subgraph(subgraph, name, *operands):
    """Outside a trace, the operator would run it twice."""
    return subgraph(*operands)


def outlined_calls(program, args):
    """Which subgraph each call is of. The outlined graph is run, and compared with `program`."""
    found = []

    def backend(gm, examples):
        scope, before = FakeScope.existing(examples) or FakeScope(), gm.code
        with scope.activate():
            outlined = regions.outline(gm, [scope.fake(example) for example in examples])
        gm.recompile()
        assert gm.code == before
        if outlined is None:
            return gm.forward
        outlined.graph.lint()
        found.extend(subgraph_calls(outlined))
        for node in outlined.graph.nodes:
            if node.target is torch.ops.higher_order.invoke_subgraph:
                node.target = run_subgraph
        outlined.recompile()
        return outlined.forward

    check(program, *args, backend=backend, fullgraph=True)
    return found


def twice(function):
    marked = region(function)
    return lambda x, a, b: (marked(a * 2), marked(b * 2))


def without_grad(x):
    y = x.sin()
    with torch.no_grad():
        z = y.cos()
    return y * z


def in_and_out_of_no_grad(x, a, b):
    with torch.no_grad():
        y = layer(layer(x, a), b)
    return layer(layer(x * y, a), b)


def partly_autocast(x, a, b):
    with torch.autocast("cpu", torch.float16):
        y = layer(layer(x, a), b)
    return layer(y, a)


def written_later(x, a, b):
    x = x * 2
    for _ in range(2):
        x += scaled(x + 1, 2) + bumped(x)
    return x


def selected_between(x, a, b):
    x = layer(layer(x, a), b)
    return layer(layer(x[x[:, 0] > 0], a), b)


bumped = region(lambda x: (x + 1).cos())

INFERENCE = {
    "same work": (lambda x, a, b: layer(layer(layer(x, a), b).relu(), a), [0, 0, 0]),
    "one call": (lambda x, a, b: layer(x, a), []),
    "constants": (lambda x, a, b: [scaled(x, n) for n in (2, 3, 2.0, 3, 2)], [0, 1, 1, 0]),
    "signed zeros": (lambda x, a, b: [1 / scaled(x, n) for n in (0.0, -0.0)], []),
    "sizes": (lambda x, a, b: [scaled(t, 2) for t in (a, x, b)], [0, 0]),
    "strides": (lambda x, a, b: [scaled(t, 2) for t in (a, b.t())], []),
    "dtypes": (lambda x, a, b: [scaled(t, 2) for t in (a, b.double())], []),
    "rows of one tensor": (lambda x, a, b: [scaled(row, 2) for row in x.unbind()], [0] * 4),
    "one operand twice": (lambda x, a, b: (layer(a, b), layer(a, a)), []),
    "results used": (lambda x, a, b: (pair(x, a)[0], pair(x, b)[1]), []),
    "autocast": (partly_autocast, [0, 0]),
    "own write": (twice(lambda x: x.sin().relu_()), [0, 0]),
    "write to an input": (twice(lambda x: x.t().relu_().sin()), []),
    "view of an input": (twice(lambda x: (x.sin(), x[0])), []),
    "two views": (twice(lambda x: x.sin().chunk(2)), []),
    "reshaped in place": (twice(lambda x: x.sin().t_()), []),
    "draws": (lambda x, a, b: noisy(noisy(x, a), b), []),
    "size from values": (twice(lambda x: x[x > 0].sum()), []),
    "size from values outside": (selected_between, [0, 0]),
    "input written later": (written_later, [0, 1, 0, 1]),
}
TRAINING = {
    "same work": (lambda x, a, b: layer(layer(x, a), b), [0, 0]),
    "requires_grad": (lambda x, a, b: layer(layer(layer(x.detach(), a), b), a), [0, 0]),
    "grad mode outside": (in_and_out_of_no_grad, [0, 0, 1, 1]),
    "grad mode inside": (twice(without_grad), []),
    "draws": (lambda x, a, b: noisy(noisy(x, a), b), [0, 0]),
    "dropped draws": (lambda x, a, b: (noisy(x, a), noisy(x, b), x + 1)[2], []),
    "result without gradient": (twice(lambda x: (x.sin(), x.detach().cos())), [0, 0]),
    "result cut off": (lambda x, a, b: [sum(pair(x, w)[1:]).detach() for w in (a, b)], []),
    "input written later": (written_later, [0, 0]),
}


@pytest.mark.parametrize("case", INFERENCE)
def test_which_calls_share_a_subgraph(case):
    program, want = INFERENCE[case]
    assert outlined_calls(program, arguments()) == want


@pytest.mark.parametrize("case", TRAINING)
def test_which_calls_share_a_subgraph_in_training(case):
    program, want = TRAINING[case]
    assert outlined_calls(program, arguments(grad=True)) == want


@pytest.fixture
def lowered(monkeypatch):
    """The names of the subgraphs that Inductor generates code for."""
    names, original = [], GraphLowering.codegen

    def codegen(self):
        if self.name is not None and hasattr(self, "parent"):
            names.append(self.name)
        return original(self)

    monkeypatch.setattr(GraphLowering, "codegen", codegen)
    with (
        torch._inductor.config.patch(fx_graph_cache=False),
        torch._functorch.config.patch(enable_autograd_cache=False),
    ):
        yield names


def check_inductor(program, mode=torch.no_grad, rows=(4,), **tolerances):
    """Compares results, their strides, gradients and the next draw with eager's."""

    def observe(call, count):
        torch.manual_seed(count)
        args = arguments(count, grad=True)
        if len(rows) > 1:
            magneto.mark_dynamic(args[0], 0)
        with mode():
            result = call(*args)
        if result.requires_grad:
            result.backward(torch.randn_like(result))
        return result, result.stride(), [arg.grad for arg in args], torch.rand(1)

    runs = []

    def backend(gm, examples):
        compiled = magneto.lookup_backend("inductor")(gm, examples)
        return lambda *args: runs.append(1) or compiled(*args)

    compiled = magneto.compile(program, backend=backend, fullgraph=True)
    for count in (rows[0], *rows):
        got, want = observe(compiled, count), observe(program, count)
        torch.testing.assert_close(got, want, **(tolerances or {"rtol": 1e-4, "atol": 1e-4}))
    assert len(runs) >= len(rows) and magneto.stats(compiled).recordings == 1


def stack(x, a, b):
    for weight in (a, b, a, b):
        x = layer(x, weight)
    return x


def test_inductor_compiles_a_region_once(lowered):
    check_inductor(stack)
    assert len(lowered) == 1


@pytest.mark.slow
def test_inductor_compiles_one_forward_and_one_backward(lowered):
    check_inductor(stack, torch.enable_grad)
    assert len(lowered) == 2


@pytest.mark.slow
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode, torch.enable_grad])
def test_dynamic_sizes(lowered, mode):
    @region
    def regroup(x, w):
        rows = x.shape[0]
        return x.reshape(rows * 2, 4).softmax(0).reshape(rows, 8) @ w / rows

    def program(x, a, b):
        return regroup(regroup(regroup(torch.cat([x, x]), a), b), a)

    check_inductor(program, mode, rows=(3, 5, 6))
    assert len(lowered) == (2 if mode is torch.enable_grad else 1)


sliced = region(lambda x, w: (x @ w).sin()[1:, 2:])
squashed = region(lambda x, w: (x @ w).tanh())
joined = region(lambda x, y: torch.cat([x, y]).sin() @ x.t())


def saved_then_overwritten(x, a, b):
    x = x * 2
    y, z = squashed(x, a), x.clone()
    z[torch.arange(2)] = y[:2]
    last = squashed(z, b).clone()
    last[torch.arange(2)] = 1.0
    return last * 2


def draws_all_round(x, a, b):
    first, second = noisy(x, a), noisy(x, a)
    return F.dropout(second - noisy(F.dropout(first, 0.3), b), 0.4) + torch.rand(4, 8)


HAZARDS = {
    "result at an offset": lambda x, a, b: sliced(x, a) * 2 + sliced(x, b),
    "gradient at an offset": lambda x, a, b: joined(a.cos(), b.cos()) + joined(b.sin(), a.sin()),
    "saved, then free for reuse": lambda x, a, b: squashed((squashed(x * 2, a) + 1) @ a, b) * 3 @ b,
    "saved, then overwritten": saved_then_overwritten,
    "order of draws": draws_all_round,
    "grad modes": in_and_out_of_no_grad,
}


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:invoke_subgraph traced multiple backward")
@pytest.mark.parametrize("case", HAZARDS)
def test_training_matches_eager(lowered, case):
    check_inductor(HAZARDS[case], torch.enable_grad)
    assert lowered


@pytest.mark.slow
def test_training_under_autocast(lowered):
    check_inductor(partly_autocast, torch.enable_grad, rtol=2e-2, atol=2e-2)
    assert lowered


def test_the_flat_graph_is_compiled_if_the_outlined_one_fails(monkeypatch):
    compiled = []

    def refuse_subgraphs(gm, fakes, settings):
        compiled.append(subgraph_calls(gm))
        if compiled[-1]:
            torch.set_grad_enabled(True)
            raise NotImplementedError("no subgraphs")
        assert not torch.is_grad_enabled()
        return gm.forward

    monkeypatch.setattr(torch_compilers, "compile_inductor", refuse_subgraphs)
    monkeypatch.setenv("MAGNETO_STRICT", "0")
    with pytest.warns(magneto.MagnetoWarning, match="nested_compile_region.*no subgraphs"):
        check_inductor(stack)
    assert compiled == [[0] * 4, []]
