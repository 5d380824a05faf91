"""`torch.compile` and its relatives, while Magneto is installed."""

import copy
import functools
import inspect
import os
import pickle
import sys

import pytest
import torch
import torch._dynamo
from torch import nn
from torch._higher_order_ops import utils as operator_utils
from torch._higher_order_ops.scan import scan
from torch.nn.attention.flex_attention import flex_attention

import magneto
from support import CountingBackend, assert_same, run_python

X = torch.arange(4.0)


def replaced():
    controls = [(home.reset, home.set_stance) for home in (torch.compiler, torch._dynamo)]
    return torch.compile, controls, list(sys.meta_path)


@pytest.fixture
def installed():
    with magneto.install():
        yield


@pytest.fixture
def without_dynamo(installed, monkeypatch):
    def refuse(*args, **kwargs):
        raise AssertionError("Dynamo was asked to capture")

    monkeypatch.setattr(torch._dynamo, "optimize", refuse)


def assert_served(compiled, plain, *args):
    before = magneto.stats()
    for _ in range(3):
        assert_same(compiled(*args), plain(*args))
    after = magneto.stats()
    assert (after.recordings - before.recordings, after.graph_runs - before.graph_runs) == (1, 2)


def is_served():
    compiled = torch.compile(lambda x: x + 1, backend="eager")
    return not hasattr(compiled, "_torchdynamo_orig_callable")


def wave(x):
    return x.sin() + 1


def test_blocks_nest_and_leave_what_was_there():
    before = replaced()
    with pytest.raises(KeyError), magneto.install():
        inside = replaced()
        with magneto.install():
            assert is_served()
        assert is_served() and replaced() == inside
        assert inspect.signature(torch.compile) == inspect.signature(before[0])
        raise KeyError
    assert replaced() == before and not is_served()


def test_one_uninstall_undoes_any_number_of_installs():
    before = replaced()
    magneto.uninstall()
    magneto.install(), magneto.install()
    compiled = torch.compile(wave, backend="eager")
    magneto.uninstall()
    assert replaced() == before
    assert_served(compiled, wave, X)


def test_a_librarys_wrapper_around_ours_is_kept(monkeypatch):
    monkeypatch.setattr(torch, "compile", torch.compile)
    with magneto.install():
        wrapper = torch.compile = functools.partial(torch.compile)
        assert is_served()
    assert torch.compile is wrapper and not is_served()


def test_every_way_to_call_it(without_dynamo):
    for make in (
        lambda: torch.compile(wave, backend="eager"),
        lambda: torch.compile(model=wave, backend="eager", fullgraph=1, dynamic=0, disable=None),
        lambda: torch.compile(backend="eager")(wave),
        lambda: torch.compile(None, backend="eager", options={"anything": 1})(wave),
        lambda: torch.compiler.compile(wave, backend="eager", mode="reduce-overhead"),
    ):
        magneto.reset()
        assert_served(make(), wave, X)


def test_every_argument_of_this_torch(without_dynamo):
    parameters = inspect.signature(torch.compile).parameters
    chosen = {"model": wave, "backend": "eager", "name": "a", "recompile_limit": 2}
    arguments = {name: chosen.get(name, each.default) for name, each in parameters.items()}
    assert_served(torch.compile(**arguments), wave, X)


def test_bad_arguments_are_named(without_dynamo):
    with pytest.raises(TypeError, match="torch.compile.*unexpected keyword argument 'fulgraph'"):
        torch.compile(wave, fulgraph=True)
    with pytest.raises(ValueError, match="Unknown backend 'absent'"):
        torch.compile(backend="absent")
    with pytest.raises(magneto.GraphBreakError):
        torch.compile(lambda x: magneto.graph_break(), backend="eager", fullgraph=True)(X)


def test_switching_it_off(without_dynamo):
    assert torch.compile(wave, disable=True) is wave
    with torch._dynamo.config.patch(disable=True):
        assert torch.compile(wave) is wave


def test_a_registered_backend_gets_the_options_that_are_its_own(without_dynamo):
    heard = []

    @torch._dynamo.register_backend(name="hears_options")
    def backend(gm, examples, options):
        heard.append(options)
        return gm.forward

    options = {"guard_filter_fn": lambda guards: [False] * len(guards), "level": 3}
    assert_served(torch.compile(wave, backend="hears_options", options=options), wave, X)
    assert heard == [{"level": 3}] and len(options) == 2


@pytest.mark.skipif(not hasattr(torch.compiler, "set_default_backend"), reason="an older torch")
def test_the_default_backend(without_dynamo):
    torch.compiler.set_default_backend(backend := CountingBackend())
    try:
        assert_served(torch.compile(wave), wave, X)
    finally:
        torch.compiler.set_default_backend(None)
    assert backend.runs == 2


@pytest.mark.parametrize("kind", [nn.Linear, nn.GRUCell])
def test_a_module_compiled_in_place(without_dynamo, kind):
    model, calls = kind(4, 2), []
    plain = copy.deepcopy(model)
    model.compile(backend="eager", fullgraph=True)
    for other in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert_same(other(X), plain(X))
        nn.init.zeros_(next(other.parameters()))
        assert not torch.equal(other(X), plain(X))
    model.register_forward_hook(lambda *_: calls.append(1))
    assert_served(model, plain, X)
    assert len(calls) == 3 and magneto.stats(model).graph_runs == 2


def test_a_call_inside_compiled_code_is_no_break(without_dynamo):
    def outer(x):
        return torch.compile(wave)(x) + torch.compile(dynamic=True)(wave)(x)

    assert_served(torch.compile(outer, backend="eager", fullgraph=True), lambda x: 2 * wave(x), X)


@pytest.mark.parametrize("reset", ["compiler", "_dynamo"])
def test_reset(without_dynamo, reset):
    compiled = torch.compile(wave, backend="eager")
    assert_served(compiled, wave, X)
    getattr(torch, reset).reset()
    assert_served(compiled, wave, X)


@pytest.mark.parametrize("home", ["compiler", "_dynamo"])
def test_set_stance_as_a_call_a_block_and_a_decorator(without_dynamo, home):
    set_stance, compiled = getattr(torch, home).set_stance, torch.compile(wave, backend="eager")
    eagerly = set_stance("force_eager")(lambda x: compiled(x))
    with set_stance("fail_on_recompile"):
        assert_same(eagerly(X), wave(X))
        with pytest.raises(RuntimeError, match="fail_on_recompile"):
            compiled(X)
    assert magneto.stats().recordings == 0
    set_stance(force_backend=(backend := CountingBackend()))
    try:
        assert_served(compiled, wave, X)
    finally:
        set_stance("default")
    assert_served(compiled, wave, X)
    assert backend.runs == 2


def cond(x, weight):
    return torch.cond(x.sum() > 0, lambda: x * weight, lambda: x - weight)


def while_loop(x, weight):
    start = torch.tensor(0), x
    return torch.while_loop(lambda i, x: i < 2, lambda i, x: (i + 1, x * weight), start)[1]


def running_sum(x, weight):
    return scan(lambda total, row: (total + row * weight, row + 1), x.clone(), x.repeat(2, 1))[0]


def attention(x, weight):
    query = x.repeat(1, 1, 4, 4)
    with torch.no_grad():
        result = flex_attention(query, query, query, lambda score, b, h, q, k: score * weight[k])
    return result * weight[0]


@pytest.mark.filterwarnings("ignore:flex_attention called without")
@pytest.mark.parametrize(
    "fn",
    [
        cond,
        attention,
        *(pytest.param(f, marks=pytest.mark.slow) for f in (while_loop, running_sum)),
    ],
)
def test_operators_that_call_it_themselves(fn, monkeypatch):
    def observe(call):
        weight = torch.linspace(1, 2, 4, requires_grad=True)
        result = call(X, weight)
        return result, torch.autograd.grad(result.sum(), weight)

    want = observe(fn)
    with magneto.install():
        assert_same(observe(fn), want)
        with monkeypatch.context() as older_torch:
            older_torch.delattr(operator_utils, "_in_hop_compile", raising=False)
            assert_same(observe(fn), want)
        assert magneto.stats().calls == 0
        compiled = torch.compile(fn, backend="eager")
        for _ in range(3):
            assert_same(observe(compiled), want)
    assert magneto.stats(compiled).recordings == 1 and magneto.stats(compiled).graph_runs >= 2


def test_torch_is_patched_when_the_program_imports_it(tmp_path):
    source = """
        import importlib.util, sys
        import magneto

        magneto.install()
        assert importlib.util.find_spec("torch").loader.get_filename()
        assert "torch" not in sys.modules
        from torch import compile, ones
        import torch

        compile(torch.sin, mode="reduce-overhead")
        wave = compile(lambda x: x.sin() + 1, backend="eager")
        wave(ones(2)), wave(ones(2))
        print(magneto.stats().graph_runs, type(torch.__loader__).__name__)
        torch.compiler.reset()
        print(magneto.stats().graph_runs, "torch._dynamo" in sys.modules)
        wave(ones(2))
        torch._dynamo.reset()
        magneto.uninstall()
        ours = [f for f in (torch.compile, torch._dynamo.reset) if hasattr(f, "__wrapped__")]
        print(magneto.stats().calls, ours, [f for f in sys.meta_path if "magneto" in str(f)])
    """
    done = run_python(source, tmp_path)
    assert done.stdout == "1 SourceFileLoader\n0 False\n0 [] []\n", done.stderr


def language_model(transformers):
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=32, num_hidden_layers=1, **sizes)
    return transformers.LlamaForCausalLM(config)


@pytest.mark.parametrize("is_wrapped", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_generate_with_a_static_cache(without_dynamo, is_wrapped):
    transformers = pytest.importorskip("transformers")
    model, backend = language_model(transformers).eval(), CountingBackend()
    prompt = torch.randint(3, 32, (2, 5))
    lengths = {"min_new_tokens": 6, "max_new_tokens": 6}
    want = model.generate(prompt, **lengths)
    settings = transformers.CompileConfig(backend=backend, mode=None, fullgraph=True)
    settings._compile_all_devices = True  # by itself, it compiles only on a GPU
    if is_wrapped:
        model = torch.compile(model, backend="eager")
    for _ in range(2):
        got = model.generate(
            prompt, cache_implementation="static", compile_config=settings, **lengths
        )
        assert torch.equal(got, want)
    assert magneto.stats().recordings == 1 + is_wrapped
    assert magneto.stats().graph_runs == 9 + is_wrapped


@pytest.mark.parametrize("by_region", ["0", pytest.param("1", marks=pytest.mark.slow)])
def test_trainer_with_torch_compile(without_dynamo, tmp_path, monkeypatch, by_region):
    state = pytest.importorskip("accelerate.state").AcceleratorState
    transformers = pytest.importorskip("transformers")
    monkeypatch.setattr("os.environ", dict(os.environ))  # Trainer sets variables
    monkeypatch.setenv("ACCELERATE_DYNAMO_USE_REGIONAL_COMPILATION", by_region)
    tokens = torch.randint(32, (16, 8))

    def train(**settings):
        settings |= {"use_cpu": True, "report_to": [], "disable_tqdm": True, "max_steps": 4}
        trainer = transformers.Trainer(
            language_model(transformers),
            transformers.TrainingArguments(tmp_path, learning_rate=0.01, **settings),
            train_dataset=[{"input_ids": row, "labels": row} for row in tokens],
        )
        try:
            trainer.train()
            trainer.save_model()
        finally:
            state._reset_state(reset_partial_state=True)
        return transformers.LlamaForCausalLM.from_pretrained(tmp_path).state_dict()

    want = train()
    assert_same(train(torch_compile=True, torch_compile_backend="eager"), want)
    counts = magneto.stats()
    assert counts.graph_runs == 3 * counts.recordings > 0 and not counts.native_calls
