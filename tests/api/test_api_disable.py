"""`disable` and `skip`, and their counterparts in torch."""

import contextlib
import copy
import functools
import inspect
import pickle
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch._dynamo.decorators import skip as dynamo_skip

import magneto
from magneto import GraphBreakError, _stances
from support import CountingBackend, check

X = torch.linspace(-1, 1, 4)
DISABLES = [magneto.disable, torch.compiler.disable]
SKIPS = [
    magneto.skip,
    dynamo_skip,
    magneto.disable(recursive=False),
    torch.compiler.disable(recursive=False),
]


def operations(counter):
    """The names of each graph's calls."""
    return [
        " ".join(node.name for node in gm.graph.nodes if node.op.startswith("call"))
        for gm in counter.graphs
    ]


@magneto.disable
def documented(x, scale=2):
    """Scales."""
    return x * scale


@pytest.mark.parametrize("disable", DISABLES)
def test_a_disabled_function_runs_natively_with_all_that_it_calls(disable):
    seen = []

    def helper(x):
        seen.append(magneto.is_compiling())
        return x.tan()

    off = disable(lambda x: helper(x) + 1)
    assert operations(check(lambda x: off(x.sin()).cos(), X, graphs=2)) == ["sin", "cos"]
    assert seen == [False] * 4


@pytest.mark.parametrize("disable", DISABLES)
def test_fullgraph_names_the_function_and_the_reason(disable):
    @disable(reason="it {logs}")
    def report(x):
        return x

    with pytest.raises(GraphBreakError, match=r"report is disabled \(it \{logs\}\)"):
        magneto.compile(lambda x: report(x), backend="eager", fullgraph=True)(X)


@pytest.mark.parametrize("disable", DISABLES)
def test_the_trace_for_a_disabled_function_serves_no_other(disable):
    def tan(x):
        return x.tan()

    counter = CountingBackend()
    compiled = magneto.compile(lambda f, x: f(x.sin()), backend=counter)
    for function in (disable(tan), tan) * 2:
        assert torch.equal(compiled(function, X), X.sin().tan())
    assert operations(counter) == ["sin", "sin tan"]
    assert magneto.stats(compiled).recordings == 2


def test_a_wrapper_can_be_made_in_compiled_code():
    def f(x):
        return magneto.disable(lambda y: y.tan())(x.sin()).cos()

    assert operations(check(f, X, graphs=2)) == ["sin", "cos"]


def test_a_compiled_function_under_a_disabled_one_still_compiles():
    counter = CountingBackend()
    inner = magneto.compile(lambda x: x.tan(), backend=counter)
    off = magneto.disable(lambda x: inner(x) + 1)
    check(lambda x: off(x.sin()), X)
    assert operations(counter) == ["tan"] and counter.runs == 3


@pytest.mark.parametrize("disable", [*DISABLES, *SKIPS[2:]])
def test_compiling_a_disabled_function_undoes_the_mark(disable):
    assert operations(check(disable(lambda x: x.sin()), X, fullgraph=True)) == ["sin"]


def test_disabling_a_compiled_function_undoes_the_compile():
    compiled = magneto.compile(lambda x: x.sin(), backend="eager")
    assert torch.equal(magneto.disable(compiled)(X), X.sin())
    assert magneto.stats(compiled).calls == 0


def test_a_disabled_function_looks_and_pickles_like_the_original():
    assert (documented.__name__, documented.__doc__) == ("documented", "Scales.")
    assert str(inspect.signature(documented)) == "(x, scale=2)"
    assert pickle.loads(pickle.dumps(documented)) is documented


def test_methods_of_every_kind():
    class Tools:
        shift = 3

        @magneto.disable
        def plain(self, x):
            return x + self.shift

        @magneto.disable
        @classmethod
        def of_class(cls, x):
            return x * cls.shift

        @magneto.disable
        @staticmethod
        def static(x):
            return -x

    tools = Tools()
    counter = check(lambda x: tools.static(tools.of_class(tools.plain(x.sin()))).cos(), X, graphs=2)
    assert operations(counter) == ["sin", "cos"]


@pytest.mark.parametrize("disable", DISABLES)
def test_a_disabled_class(disable):
    @disable
    class Layer(torch.nn.Linear):
        pass

    layer = Layer(4, 4)
    assert operations(check(lambda x: layer(x.sin()).cos(), X, graphs=2)) == ["sin", "cos"]


def test_a_disabled_class_still_cooperates_with_other_bases():
    class Base:
        def __init__(self):
            self.calls = ["base"]

    class Mixin(Base):
        def __init__(self):
            super().__init__()
            self.calls.append("mixin")

    @magneto.disable
    class Off(Base):
        pass

    class Both(Off, Mixin):
        pass

    assert Both().calls == ["base", "mixin"] and not callable(Off())


@pytest.mark.parametrize("disable", DISABLES)
def test_a_disabled_module_runs_natively_with_its_hooks(disable):
    model = torch.nn.Sequential(torch.nn.Tanh(), torch.nn.Linear(4, 4), torch.nn.Sigmoid())
    model[1].register_forward_hook(lambda module, args, result: result * 2)
    model[1] = disable(model[1])
    assert operations(check(model, X, graphs=2)) == ["tanh", "sigmoid"]


def test_a_module_keeps_its_state_and_its_mark_when_copied():
    model = torch.nn.Sequential(torch.nn.Tanh(), magneto.disable(torch.nn.Linear(4, 4)))
    assert list(model.state_dict()) == ["1.weight", "1.bias"]
    for twin in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert operations(check(twin, X)) == ["tanh"]
    assert operations(check(model[1], X, fullgraph=True)) == ["linear"]


def test_a_module_can_be_disabled_after_it_was_traced():
    model = torch.nn.Sequential(torch.nn.Tanh(), torch.nn.Linear(4, 4))
    compiled = magneto.compile(model, backend=(counter := CountingBackend()))
    for call in range(12):
        if call == 6:
            magneto.disable(model[1])
        assert torch.equal(compiled(X), model(X))
    assert operations(counter) == ["tanh linear", "tanh"] and counter.runs == 10


@pytest.mark.parametrize("skip", SKIPS)
def test_a_skipped_function_has_its_callees_traced(skip):
    layer, seen = torch.nn.Tanh(), set()

    def helper(x):
        return x.exp()

    @skip
    def middle(x):
        seen.update((magneto.is_compiling(), torch.compiler.is_compiling()))
        y = helper(torch.nn.functional.relu(2 - x))
        return sum([each * 3 for each in (y, layer(y / 2))])

    counter = check(lambda x: middle(x.sin()).cos(), X, graphs=4)
    assert operations(counter) == ["sin", "exp", "tanh", "cos"]
    assert seen == {False}
    with pytest.raises(GraphBreakError, match="middle is skipped"):
        magneto.compile(lambda x: middle(x), backend="eager", fullgraph=True)(X)


def test_compiling_a_skipped_function_traces_only_its_callees():
    def helper(x):
        return x.exp()

    assert operations(check(magneto.skip(lambda x: helper(x + 1) * 2), X)) == ["exp"]


@pytest.mark.parametrize("whole_class", [False, True])
def test_a_module_that_is_disabled_alone_has_its_children_traced(whole_class):
    class Block(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.child = torch.nn.Tanh()

        def forward(self, x):
            return self.child(x + 1) * 2

    block = Block()
    magneto.disable(Block if whole_class else block, recursive=False)
    assert operations(check(lambda x: block(x).cos(), X, graphs=2)) == ["tanh", "cos"]


def test_a_skipped_generator_runs_natively():
    @magneto.skip
    def parts(x):
        yield x + 1

    assert operations(check(lambda x: next(parts(x.sin())).cos(), X, graphs=2)) == ["sin", "cos"]


def test_a_wrapper_of_a_disabled_function_is_traced():
    doubled = functools.wraps(documented)(lambda x: documented(x).tan())
    counter = check(lambda x: doubled(x), X)
    assert operations(counter) == ["tan"]


def test_in_a_block_compiled_callables_run_uncompiled():
    compiled = magneto.compile(lambda x: x.sin(), backend="eager")
    block = magneto.disable()
    with block, block:
        assert torch.equal(compiled(X), X.sin())
    assert magneto.stats(compiled).recordings == 0
    compiled(X)
    assert magneto.stats(compiled).recordings == 1


@contextlib.contextmanager
def uncompiled():
    with magneto.disable():
        yield


@pytest.mark.parametrize("block", [magneto.disable, uncompiled])
def test_compiled_code_resumes_after_a_block(block):
    seen = []

    def f(x):
        y = x.sin()
        for step in range(2):
            with block():
                seen.append(magneto.is_compiling())
                y = sum([y.tan() * k for k in range(step + 2)])
            y = y.exp()
        return y.cos()

    assert operations(check(f, X / 9, graphs=3)) == ["sin", "exp", "exp cos"]
    assert seen == [False] * 8 and not _stances.unusual


def test_errors_and_returns_leave_a_block():
    def inner(x, fails):
        with magneto.disable():
            if fails:
                raise KeyError("missing")
            return x.tan()

    def f(x):
        try:
            with magneto.disable():
                x = x + 1
                x.view(7)
        except RuntimeError as error:
            x = inner(x.sin(), False) * len(str(error))
        try:
            inner(x, True)
        except KeyError:
            return x.cos()

    assert operations(check(f, X, graphs=3)) == ["sin", "mul", "cos"]
    with pytest.raises(KeyError, match="missing") as caught:
        magneto.compile(inner, backend="eager")(X, True)
    assert [entry.name for entry in caught.traceback].count("inner") == 1
    assert not _stances.unusual


def test_cpython_takes_over_a_block_that_loops_long_or_reads_its_frame():
    def looping(x):
        with magneto.disable():
            for _ in range(100):
                x = x * 1.01
        return x

    def reading(x):
        with magneto.disable():
            return locals()["x"] + 1

    counter = check(lambda x: reading(looping(x.sin()).exp()).cos(), X, graphs=3)
    assert operations(counter) == ["sin", "exp", "cos"]


def test_a_block_may_call_super_and_make_closures():
    class Layer(torch.nn.Linear):
        def forward(self, x):
            with magneto.disable(), torch.no_grad():
                y = super().forward(x)
                y = (lambda: y + self.bias)()
            return y * self.bias

    assert operations(check(Layer(4, 4), X)) == ["mul"]


def test_a_block_covers_only_its_own_thread():
    compiled = magneto.compile(lambda x: x.sin(), backend="eager")
    with magneto.disable(), ThreadPoolExecutor(1) as pool:
        list(pool.map(compiled, [X, X]))
    assert magneto.stats(compiled).graph_runs == 1


def test_an_interrupt_closes_a_block():
    def interrupt():
        raise KeyboardInterrupt

    def f(x):
        with magneto.disable():
            interrupt()

    with pytest.raises(KeyboardInterrupt):
        magneto.compile(f, backend="eager")(X)
    assert not _stances.unusual


def test_fullgraph_names_a_block():
    def f(x):
        with magneto.disable(reason="for now"):
            return x + 1

    expected = r"(?s)`with magneto.disable\(\)` block runs natively \(for now\).*with magneto"
    with pytest.raises(GraphBreakError, match=expected):
        magneto.compile(f, backend="eager", fullgraph=True)(X)
    assert not _stances.unusual


def test_export_and_capture_trace_what_is_disabled():
    layer = magneto.disable(torch.nn.Tanh())
    shifted = magneto.skip(lambda x: x + 1)

    def f(x):
        with magneto.disable():
            return layer(shifted(documented(x)))

    assert torch.equal(magneto.export(f, (X,)).module()(X * 2), f(X * 2))
    assert not _stances.unusual


@pytest.mark.parametrize(
    ("use", "error", "message"),
    [
        (lambda: magneto.disable(3), TypeError, "takes a callable"),
        (lambda: magneto.disable(property(len)), TypeError, "below @property"),
        (lambda: magneto.disable(len, "no"), TypeError, "recursive must be True or False"),
        (lambda: magneto.disable(reason=1), TypeError, "reason must be a string"),
        (lambda: magneto.disable(dict), TypeError, "cannot change the class dict"),
        (lambda: magneto.disable(recursive=False).__enter__(), ValueError, "into a function"),
        (lambda: magneto.skip(torch.nn.Tanh()), TypeError, "not a module"),
    ],
)
def test_bad_input(use, error, message):
    with pytest.raises(error, match=message):
        use()
