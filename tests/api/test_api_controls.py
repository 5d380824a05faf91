"""Dynamo's controls under their usual names, and compiled code under other tracers."""

import contextlib
import copy
import pickle
import re
import threading

import pytest
import torch
from torch import nn

import magneto
from support import CountingBackend, run_python

X = torch.arange(4.0)


def wave(x):
    return x.sin() + 1


def broken(x):
    y = x.sin()
    magneto.graph_break()
    return y + 1


def counts(fn):
    stats = magneto.stats(fn)
    return stats.recordings, stats.replays, stats.native_calls


def test_optimize_compiles_functions_and_modules():
    backend, model = CountingBackend(), nn.Linear(4, 2)
    for plain in (wave, model):
        compiled = magneto.optimize(backend)(plain)
        assert all(torch.equal(compiled(X), plain(X)) for _ in range(2))
        assert counts(compiled) == (1, 1, 0)
    assert (len(backend.graphs), backend.runs) == (2, 2)


def test_optimize_takes_dynamic_and_disable():
    compiled = magneto.optimize("eager", dynamic=True)(wave)
    for size in (4, 5, 6):
        compiled(torch.ones(size))
    assert counts(compiled) == (1, 2, 0)
    assert magneto.optimize("eager", disable=True)(wave) is wave


@pytest.mark.parametrize(
    "decorator", [magneto.optimize_assert("eager"), magneto.optimize("eager", nopython=True)]
)
def test_nopython_refuses_a_break(decorator):
    with pytest.raises(magneto.GraphBreakError, match=r"graph_break\(\)\n    \^{21}\n"):
        decorator(broken)(X)


def test_optimize_is_no_block():
    with pytest.raises(RuntimeError, match="decorate that with @magneto.optimize"):
        with magneto.optimize("eager"):
            pass


@pytest.mark.parametrize(
    "arguments", [{"nopython": 1}, {"guard_fail_fn": 3}, {"guard_export_fn": "print"}]
)
def test_optimize_names_a_bad_argument(arguments):
    with pytest.raises(TypeError, match=f"^{next(iter(arguments))} must be"):
        magneto.optimize("eager", **arguments)


def test_guard_callbacks():
    exported, failed = [], []
    decorate = magneto.optimize(
        "eager", guard_export_fn=exported.append, guard_fail_fn=failed.append
    )
    compiled = decorate(wave)
    compiled(X), compiled(X)
    assert len(exported) == 1 and not failed
    assert "x is float32[4], strides (1,)" in exported[0]
    assert "x" in {guard.name for guard in exported[0]}
    compiled(X.double())
    [failure] = failed
    assert failure.reason.startswith("x.dtype changed from torch.float32 to torch.float64, read at")
    assert failure.orig_code is wave.__code__
    assert len(exported) == 2


@pytest.mark.parametrize("of_plain", [False, True])
@pytest.mark.parametrize("plain", [wave, broken, nn.Linear(4, 4)])
def test_run_uses_traces_and_records_none(plain, of_plain):
    backend = CountingBackend()
    compiled = magneto.compile(plain, backend=backend)
    frozen = magneto.run(plain if of_plain else compiled)
    assert torch.equal(frozen(X), plain(X)) and not backend.graphs
    compiled(X)
    graphs = len(backend.graphs)
    assert torch.equal(frozen(X), plain(X)) and backend.runs == graphs
    other = torch.ones(2, 4)
    assert torch.equal(frozen(other), plain(other))
    assert (len(backend.graphs), backend.runs) == (graphs, graphs)
    assert counts(frozen) == (0, 1, 2)


def test_run_survives_a_reset_and_a_pickle():
    compiled = magneto.compile(nn.Linear(4, 4), backend="eager")
    magneto.reset()
    compiled(X)
    for frozen in (pickle.loads(pickle.dumps(magneto.run(compiled))), magneto.run()(compiled)):
        for each in (frozen, copy.deepcopy(frozen)):
            each(X), each(torch.ones(2, 4))
            assert counts(each) == (0, 1, 1)


def test_run_as_a_block_holds_for_one_thread():
    compiled = magneto.compile(wave, backend="eager")
    compiled(X)
    with magneto.run():
        compiled(X), compiled(X.double())
        assert counts(compiled) == (1, 1, 1)
        thread = threading.Thread(target=compiled, args=(X.half(),))
        thread.start(), thread.join()
        assert counts(compiled) == (2, 1, 1)
    compiled(X.double())
    assert counts(compiled) == (3, 1, 1)


def test_run_finishes_natively_after_a_break_with_no_trace():
    def branching(x):
        y = x + 1
        return y.cos() if y.sum() > 0 else y.tanh()

    compiled = magneto.compile(branching, backend="eager")
    compiled(X)
    with magneto.run():
        assert torch.equal(compiled(-X - 5), branching(-X - 5))
    assert (magneto.stats(compiled).recordings, magneto.stats(compiled).graph_runs) == (1, 1)


def test_a_stance_is_a_call_a_block_or_a_decorator():
    compiled = magneto.compile(wave, backend="eager")
    compiled(X), compiled(X), compiled(X), compiled(X)
    eagerly = magneto.set_stance("force_eager")(lambda: compiled(X))
    compiled(X)
    assert counts(compiled) == (1, 4, 0)
    eagerly(), eagerly()
    with magneto.set_stance("force_eager"):
        compiled(X)
        with magneto.set_stance("default"):
            compiled(X)
    assert counts(compiled) == (1, 5, 3)
    try:
        magneto.set_stance("force_eager")
        compiled(X)
    finally:
        magneto.set_stance("default")
    compiled(X)
    assert counts(compiled) == (1, 6, 4)
    assert not magneto._stances.unusual


def test_eager_on_recompile():
    compiled = magneto.compile(wave, backend="eager")
    compiled(X)
    with magneto.set_stance("eager_on_recompile"):
        assert torch.equal(compiled(X.double()), wave(X.double()))
        compiled(X)
    assert counts(compiled) == (1, 1, 1)


def test_fail_on_recompile_says_what_changed():
    compiled = magneto.compile(wave, backend="eager")
    with magneto.set_stance("fail_on_recompile"), pytest.raises(RuntimeError, match="no trace yet"):
        compiled(X)
    compiled(X)
    with magneto.set_stance("fail_on_recompile"):
        assert torch.equal(compiled(X), wave(X))
        with pytest.raises(RuntimeError, match=r"x.shape changed from \[4\] to \[5\]"):
            compiled(torch.ones(5))
    compiled(torch.ones(5))
    assert magneto.stats(compiled).recordings == 2


@pytest.mark.parametrize("stance", ["eager_then_compile", "aot_eager_then_compile"])
@pytest.mark.parametrize("sizes", [(4, 5, 6, 7), (4, 4, 4, 4)])
def test_eager_then_compile_makes_one_graph(stance, sizes):
    backend = CountingBackend()
    compiled = magneto.compile(wave, backend=backend)
    with magneto.set_stance(stance):
        for size in sizes:
            assert torch.equal(compiled(torch.ones(size)), wave(torch.ones(size)))
    assert (len(backend.graphs), backend.runs) == (1, 2)


def test_force_backend():
    own, forced = CountingBackend(), CountingBackend()
    compiled = magneto.compile(wave, backend=own)
    compiled(X), compiled(X)
    for _ in range(2):
        with magneto.set_stance(force_backend=forced, skip_guard_eval_unsafe=True):
            assert torch.equal(compiled(X), wave(X))
    compiled(X)
    assert (len(own.graphs), own.runs, len(forced.graphs), forced.runs) == (1, 2, 1, 1)


def test_a_misspelt_stance_changes_nothing():
    with pytest.raises(ValueError, match="Did you mean 'force_eager'"):
        magneto.set_stance("force-eager")
    with pytest.raises(ValueError, match="Unknown backend"):
        magneto.set_stance("force_eager", force_backend="none")
    assert not magneto._stances.unusual


@pytest.mark.parametrize("block", [magneto.run, lambda: magneto.set_stance("force_eager")])
def test_a_block_inside_compiled_code_is_left_again(block):
    def fn(x):
        x = x.sin()
        with block():
            return x + 1

    compiled = magneto.compile(fn, backend="eager")
    for _ in range(4):
        assert torch.equal(compiled(X), wave(X))
        assert not magneto._stances.unusual
        assert magneto._stances.current() == magneto._stances.DEFAULT
    assert magneto.stats(compiled).graph_runs


def is_default():
    return not magneto._stances.unusual and magneto._stances.current() == magneto._stances.DEFAULT


BLOCKS = {
    "run": magneto.run,
    "disable": magneto.disable,
    "stance": lambda: magneto.set_stance("force_eager"),
    "patch": lambda: magneto.config.patch(disable=True),
}


@pytest.mark.parametrize("kind", BLOCKS)
def test_blocks_in_generators_may_end_in_any_order(kind):
    def paused():
        with BLOCKS[kind]():
            yield

    compiled = magneto.compile(wave, backend="eager")
    first, second = paused(), paused()
    next(first), next(second), first.close()
    compiled(X)
    assert counts(compiled) == (0, 0, 1)
    second.close()
    compiled(X)
    assert counts(compiled) == (1, 0, 1) and is_default()


@pytest.mark.parametrize("kind", BLOCKS)
def test_a_block_may_end_in_another_thread(kind):
    (block := BLOCKS[kind]()).__enter__()
    (thread := threading.Thread(target=block.__exit__, args=[None] * 3)).start()
    thread.join()
    assert is_default()


@pytest.mark.parametrize("kind", ["stance", "patch"])
def test_a_block_decorates_static_methods_and_refuses_classes(kind):
    class Holder:
        check = BLOCKS[kind]()(staticmethod(is_default))

    assert not Holder().check() and is_default()
    with pytest.raises(TypeError, match="not a class"):
        BLOCKS[kind]()(Holder)
    assert is_default()


@pytest.mark.parametrize("use", [magneto.stats, magneto.records, magneto.wait])
def test_a_control_inside_compiled_code_is_one_break(use):
    def fn(x):
        y = x.sin()
        use()
        return y + 1

    explanation = magneto.explain(fn)(X)
    assert (explanation.graph_count, explanation.graph_break_count) == (2, 1)
    assert "Magneto's own controls" in str(explanation)


@pytest.mark.parametrize(
    "pair",
    [
        lambda: (torch.no_grad()(wave), torch.no_grad()(broken)),
        lambda: (torch.sin, torch.cos),
        lambda: (nn.ReLU().__call__, nn.Tanh().__call__),
        lambda: (magneto.disable(wave), magneto.disable(broken)),
    ],
    ids=["decorated", "builtin", "module call", "disabled"],
)
def test_callables_that_only_share_a_wrapper_have_their_own_limits_and_counts(pair):
    for plain in pair():
        compiled = magneto.compile(plain, backend="eager", recompile_limit=1)
        for _ in range(3):
            assert torch.equal(compiled(X), plain(X))
        assert counts(compiled) == counts(plain) == (1, 2, 0)


def test_backend_ctx_ctor_surrounds_each_call():
    events = []

    @contextlib.contextmanager
    def context():
        events.append("enter")
        yield
        events.append("exit")

    def backend(gm, example_inputs):
        events.append("compile")
        return lambda *args: (events.append("run"), gm(*args))[1]

    backend.backend_ctx_ctor = context
    compiled = magneto.compile(wave, backend=backend)
    compiled(X), compiled(X)
    assert events == ["enter", "compile", "exit", "enter", "run", "exit"]


def test_is_supported():
    assert magneto.is_supported() is True


@pytest.mark.parametrize("variable", ["MAGNETO_DISABLE", "TORCHDYNAMO_DISABLE"])
def test_a_variable_disables_everything(variable, monkeypatch):
    monkeypatch.setenv(variable, "1")
    assert magneto.compile(wave) is wave
    assert magneto.optimize("eager")(wave) is wave
    monkeypatch.setenv(variable, "0")
    assert magneto.compile(wave, backend="eager") is not wave


def test_the_setting_disables_what_is_compiled_already():
    compiled = magneto.compile(wave, backend="eager")
    for _ in range(5):
        compiled(X)
    with magneto.config.patch(disable=True):
        assert torch.equal(compiled(X), wave(X))
    compiled(X)
    assert counts(compiled) == (1, 5, 1)
    assert not magneto._stances.unusual


class Outer(nn.Module):
    def __init__(self, inner, function):
        super().__init__()
        self.inner, self.function = inner, function

    def forward(self, x):
        return self.function(self.inner(x)) * 2


class Inner(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(4, 4)

    def forward(self, x):
        return self.linear(x).relu()


def pairs():
    """Each compiled callable has a trace already, and so has the plain one that it stands for."""

    def local(x, scale=2):
        return x.cos() * scale

    inner, leaf = Inner(), nn.Linear(4, 4)
    jit = magneto.compile(backend="eager")
    made = {
        "function": (jit(wave), wave),
        "local function": (jit(local), local),
        "module": (jit(inner), inner),
        "child": (Outer(jit(inner), jit(wave)), Outer(inner, wave)),
        "leaf child": (Outer(jit(leaf), jit(wave)), Outer(leaf, wave)),
    }
    for compiled, _ in made.values():
        compiled(X), compiled(X)
    return made


KINDS = ["function", "local function", "module", "child", "leaf child"]


@pytest.mark.parametrize("kind", KINDS)
def test_under_symbolic_trace(kind):
    compiled, plain = pairs()[kind]
    before = magneto.stats().recordings
    assert torch.fx.symbolic_trace(compiled).code == torch.fx.symbolic_trace(plain).code
    assert magneto.stats().recordings == before


@pytest.mark.filterwarnings("ignore:.*torch.jit.* is deprecated")
@pytest.mark.parametrize("kind", KINDS)
def test_under_jit_trace(kind):
    compiled, plain = pairs()[kind]
    before = magneto.stats().recordings
    got, want = (torch.jit._trace.trace(each, X, check_trace=False) for each in (compiled, plain))
    kinds = [re.findall(r"aten::\w+", str(each.inlined_graph)) for each in (got, want)]
    assert kinds[0] == kinds[1] != []
    assert torch.equal(got(X + 1), plain(X + 1))
    assert magneto.stats().recordings == before


@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.parametrize("kind", KINDS[2:])
def test_under_torch_export(kind, strict, request):
    if strict and "child" in kind and torch.__version__ < "2.12":
        reason = "Dynamo takes an instance's attribute that has a __get__ for one of its class"
        request.applymarker(pytest.mark.xfail(reason=reason))
    compiled, plain = pairs()[kind]
    before = magneto.stats().recordings
    got, want = (torch.export.export(each, (X,), strict=strict) for each in (compiled, plain))
    assert [n.target for n in got.graph.nodes] == [n.target for n in want.graph.nodes]
    assert list(got.state_dict) == list(want.state_dict)
    assert torch.equal(got.module()(X + 1), plain(X + 1))
    assert magneto.stats().recordings == before


def test_the_controls_import_no_torch(tmp_path):
    source = """
        import sys
        import magneto

        with magneto.set_stance("force_eager"), magneto.run(), magneto.config.patch(strict=True):
            print(magneto.is_supported(), magneto.records(), "torch" in sys.modules)
    """
    done = run_python(source, tmp_path)
    assert done.stdout == "True [] False\n", done.stderr
