import dataclasses
import functools

import pytest
import torch
from backend_helpers import assert_same, compile_fn, graph_of, run_script

from magneto._backends import list_backends, lookup_backend, register_backend, registry, resolve


def double(x):
    return (x * 2,)


@pytest.fixture
def own_registry(monkeypatch):
    monkeypatch.setattr(registry, "_backends", dict(registry._backends))


def test_registering_by_call_and_by_decorator(own_registry):
    @register_backend
    def first(gm, example_inputs):
        return gm.forward

    @register_backend(name="renamed", tags=("debug",))
    def second(gm, example_inputs):
        return gm.forward

    assert lookup_backend("first") is first
    assert lookup_backend("renamed") is second
    assert {"first", "renamed", "eager", "inductor", "aot_ts"} <= set(list_backends())
    with pytest.raises(ValueError, match="already a backend named 'first'"):
        register_backend(second, name="first")
    with pytest.raises(TypeError, match="needs a name"):
        register_backend(functools.partial(first))
    with pytest.raises(TypeError, match="must be callable"):
        register_backend("name")


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        (("inducter", None, None), ValueError, "aot_eager.*inductor"),
        ((3, None, None), TypeError, "name or a callable"),
        (("inductor", "fast", None), ValueError, "reduce-overhead"),
        (("inductor", 1, None), TypeError, "mode must be a string"),
        (("inductor", None, {"max_autotun": True}), ValueError, "Close matches: max_autotune"),
        (("inductor", None, {"cudagraphs": True}), ValueError, "triton.cudagraphs"),
        (("inductor", None, {"max_autotune": "yes"}), TypeError, "takes bool, not str"),
        (("inductor", None, ["max_autotune"]), TypeError, "must be a dict"),
        (("eager", "default", {}), ValueError, "not both"),
    ],
)
def test_bad_settings_name_the_choices(arguments, error, message):
    with pytest.raises(error, match=message):
        resolve(*arguments)


def test_keys_are_equal_for_equal_settings():
    @dataclasses.dataclass
    class Unhashable:
        def __call__(self, gm, example_inputs, options=None):
            return gm.forward

    backend = Unhashable()
    settings = [
        ("inductor", None, None),
        ("inductor", "reduce-overhead", None),
        ("aot_eager", None, None),
        ("aot_ts", None, None),
        (backend, None, None),
        (backend, None, {"sizes": [1, {"a": 2}]}),
        (backend, None, {"sizes": [1, {"a": 3}]}),
    ]
    assert len({resolve(*setting).key for setting in settings * 2}) == len(settings)
    assert resolve("inductor", "default", None).key == resolve("inductor", None, {}).key
    assert resolve(backend, None, None).name == "Unhashable"


def test_mode_and_options_are_passed_only_when_given():
    seen = []

    def backend(gm, example_inputs, **kwargs):
        seen.append(kwargs)
        return gm.forward

    for settings in ({}, {"mode": "default"}, {"mode": "mine"}, {"options": {"a": 1}}):
        compile_fn(backend, double, torch.ones(2), **settings)
    assert seen == [{}, {}, {"mode": "mine"}, {"options": {"a": 1}}]


def test_a_backend_must_return_a_callable():
    with pytest.raises(TypeError, match="returned NoneType"):
        compile_fn(lambda gm, example_inputs: None, double, torch.ones(2))


@pytest.mark.parametrize("name", ["eager", "aot_eager", "aot_eager_decomp_partition"])
def test_lookup_works_on_a_plain_graph(name):
    def scale(x, n):
        return (x * n,)

    x = torch.randn(3)
    compiled = lookup_backend(name)(graph_of(scale), [x, 3])
    for n in (3, 0, -4):
        assert_same(compiled(x, n), scale(x, n))


def test_a_users_aot_autograd_gets_forward_and_backward():
    from functorch.compile import make_boxed_func
    from torch._dynamo.backends.common import aot_autograd

    graphs = []

    def compiler(gm, example_inputs):
        graphs.append(gm)
        return make_boxed_func(gm.forward)

    x = torch.randn(3, requires_grad=True)
    compile_fn(aot_autograd(fw_compiler=compiler), double, x)(x)[0].sum().backward()
    assert len(graphs) == 2
    assert x.grad.tolist() == [2, 2, 2]


def test_static_graphs_import_no_compiler():
    printed = run_script("""
        resolve("inductor", None, None)
        x = torch.ones(2, requires_grad=True) * 2
        for backend in ("eager", lambda gm, examples: gm.forward):
            inputs = described(x, written=True), described(as_float(1.0), is_float=True)
            compile_fn(backend, lambda x, f: (x.mul_(f.item()),), *inputs)(x, as_float(2.0))
        print([m for m in ("torch._dynamo", "torch._inductor", "sympy") if m in sys.modules])
    """)
    assert printed == "[]"
