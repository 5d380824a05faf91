"""`compile` on everything that is not a module instance, and the controls around it."""

import copy
import dataclasses
import functools
import inspect
import pickle

import pytest
import torch
from torch import nn

import magneto
from support import CountingBackend, assert_same, check

X = torch.arange(4.0)


def scaled(x: torch.Tensor, by: float = 2.0, *, shift=1) -> torch.Tensor:
    """Scales and shifts."""
    return x * by + shift


@magneto.compile(backend="eager")
def decorated(x):
    return x.sin()


class Scaler:
    def __init__(self, by):
        self.by = by

    def __call__(self, x):
        return x * self.by

    def shifted(self, x, shift=1):
        return x * self.by + shift


def assert_replays(compiled, want, *args, **kwargs):
    magneto.reset()
    for _ in range(3):
        assert_same(compiled(*args, **kwargs), want)
    stats = magneto.stats(compiled)
    assert (stats.calls, stats.recordings, stats.replays) == (3, 1, 2)
    assert stats.graph_runs >= 2


@pytest.mark.parametrize(
    "fn",
    [
        scaled,
        lambda x: x + 1,
        Scaler(3),
        Scaler(3).shifted,
        functools.partial(scaled, by=5.0),
        torch.sin,
        torch.Tensor.cos,
        torch.nn.functional.softsign,
    ],
    ids=["function", "lambda", "object", "method", "partial", "builtin", "descriptor", "torch"],
)
def test_every_kind_of_callable(fn):
    check(fn, X, fullgraph=True)


def test_keyword_arguments_may_have_any_name():
    def fn(self, fn, args, kwargs):
        return self + fn * args - kwargs

    names = {"self": X, "fn": X, "args": X, "kwargs": X}
    check(fn, kwargs=names)
    check(functools.partial(fn), kwargs=names)


def test_bare_decorator_and_empty_call():
    for compiled in (magneto.compile(scaled), magneto.compile()(scaled)):
        assert compiled.__wrapped__ is scaled
        assert magneto.stats(compiled).calls == 0


@pytest.mark.parametrize("fn", [scaled, lambda x, y=2: x, Scaler.shifted])
def test_metadata_is_the_functions(fn):
    compiled = magneto.compile(fn, backend="eager")
    for name in ("__name__", "__qualname__", "__doc__", "__module__", "__annotations__"):
        assert getattr(compiled, name) == getattr(fn, name)
    assert inspect.signature(compiled) == inspect.signature(fn)
    assert inspect.isfunction(compiled)
    compiled.note = "mine"
    assert compiled.note == "mine" and not hasattr(fn, "note")


@pytest.mark.parametrize("fn", [Scaler(2), Scaler(2).shifted, functools.partial(scaled, by=3)])
def test_signature_of_other_callables(fn):
    assert inspect.signature(magneto.compile(fn, backend="eager")) == inspect.signature(fn)


def test_methods_in_a_class_body():
    jit = magneto.compile(backend="eager")

    class Host:
        by = 3
        borrowed = jit(scaled)
        held = jit(Scaler(7))

        @jit
        def method(self, x):
            return x * self.by

        @jit
        @staticmethod
        def static(x):
            return x * 4

        @jit
        @classmethod
        def of_class(cls, x):
            return x * cls.by

        @classmethod
        @jit
        def inside(cls, x):
            return x + cls.by

    host = Host()
    assert_replays(host.method, X * 3, X)
    assert_replays(Host.method, X * 3, host, X)
    assert_replays(host.static, X * 4, X)
    assert_replays(host.of_class, X * 3, X)
    assert_replays(Host.inside, X + 3, X)
    assert_replays(host.held, X * 7, X)
    assert host.borrowed.__self__ is host


def test_callable_object_keeps_its_attributes():
    scaler = Scaler(2)
    compiled = magneto.compile(scaler, backend="eager")
    assert_replays(compiled, X * 2, X)
    compiled.by = 5
    assert scaler.by == compiled.by == 5
    assert_same(compiled(X), X * 5)


def test_module_class_compiles_its_instances():
    @magneto.compile(backend="eager")
    class Net(nn.Module):
        def __init__(self):
            super(Net, self).__init__()

        def forward(self, x):
            return x.relu()

    net = Net()
    assert type(net) is Net
    for _ in range(3):
        assert_same(net(X), X.relu())
    assert (magneto.stats(Net).recordings, magneto.stats(Net).replays) == (1, 2)


def test_plain_class_compiles_its_construction():
    class Moments:
        def __init__(self, x):
            self.mean, self.spread = x.mean(), x.std()

    check(Moments, X)
    compiled = magneto.compile(Moments, backend="eager")

    class Derived(compiled):
        pass

    assert isinstance(compiled(X), compiled)
    assert issubclass(Derived, compiled) and Derived.__bases__ == (Moments,)


@pytest.mark.parametrize("fn", [scaled, lambda x: x + 1, Scaler(2), Scaler(2).shifted, nn.ReLU()])
def test_compiling_twice_does_not_nest(fn):
    first, second = CountingBackend(), CountingBackend()
    inner = magneto.compile(fn, backend=first)
    assert_replays(magneto.compile(inner, backend=second), fn(X), X)
    assert (len(first.graphs), len(second.graphs), magneto.stats(inner).calls) == (0, 1, 0)
    assert magneto.compile(inner, disable=True) == fn
    assert magneto.compile(fn, disable=True) is fn


@pytest.mark.parametrize("fn", [scaled, lambda x: x + 1, Scaler(2)])
def test_a_users_wrapper_is_not_taken_for_the_compiled_function(fn):
    inner = magneto.compile(fn, backend="eager")

    @functools.wraps(inner)
    def negated(x):
        return -inner(x)

    check(negated, X, fullgraph=True)


def test_functions_pickle_and_copy():
    renamed = magneto.compile(scaled, backend="eager")
    assert pickle.loads(pickle.dumps(decorated)) is decorated
    assert_replays(pickle.loads(pickle.dumps(renamed)), scaled(X), X)
    for compiled in (decorated, renamed):
        assert copy.copy(compiled) is compiled
        assert copy.deepcopy(compiled) is compiled


def test_function_rebound_to_its_own_name_pickles_by_name(monkeypatch):
    monkeypatch.setitem(globals(), "scaled", magneto.compile(scaled, backend="eager"))
    assert pickle.loads(pickle.dumps(scaled)) is scaled


def test_copies_of_a_callable_object_have_their_own_state():
    compiled = magneto.compile(Scaler(2), backend="eager")
    copies = [copy.copy(compiled), copy.deepcopy(compiled), pickle.loads(pickle.dumps(compiled))]
    compiled.by = 9
    for each in copies:
        assert_replays(each, X * 2, X)


def test_stats_and_reset_of_one_function_leave_the_rest():
    def sine(x):
        return x.sin()

    one, other = magneto.compile(sine, backend="eager"), magneto.compile(scaled, backend="eager")
    for _ in range(3):
        one(X), other(X)
    assert isinstance(magneto.stats(), magneto.Stats)
    assert magneto.stats() == magneto.stats(one) + magneto.stats(other)
    assert magneto.stats(sine) == magneto.stats(one)
    for name in (one, sine):
        magneto.reset(name)
        assert magneto.stats(one).calls == 0
        one(X), other(X)
        assert (magneto.stats(one).recordings, magneto.stats(one).replays) == (1, 0)
        assert magneto.stats(other).recordings == 1
    magneto.reset()
    assert set(dataclasses.astuple(magneto.stats())) == {0}


def test_nothing_is_pending_after_wait():
    counter = CountingBackend()
    compiled = magneto.compile(scaled, backend=counter)
    compiled(X)
    magneto.wait()
    runs = counter.runs
    compiled(X)
    assert (len(counter.graphs), counter.runs) == (1, runs + 1)


@pytest.mark.parametrize(
    ("value", "message"),
    [(3, "type int"), (X, "type Tensor"), ("eager", "backend='eager'"), (property(), "below")],
)
def test_non_callable_is_refused(value, message):
    with pytest.raises(TypeError, match=message):
        magneto.compile(value)
    with pytest.raises(TypeError, match=message):
        magneto.compile(backend="eager")(value)


@pytest.mark.parametrize("control", [magneto.stats, magneto.reset])
def test_controls_refuse_a_non_callable(control):
    with pytest.raises(TypeError, match="compiled module or callable"):
        control("scaled")


@pytest.mark.parametrize("target", [(), (scaled,)], ids=["decorator", "call"])
@pytest.mark.parametrize(
    ("settings", "choice"),
    [
        ({"backend": "inducter"}, "aot_eager"),
        ({"backend": 3}, "callable"),
        ({"mode": "fastest"}, "reduce-overhead"),
        ({"options": {"max_autotuen": True}}, "max_autotune"),
        ({"options": ["max_autotune"]}, "dict"),
        ({"fullgraph": "yes"}, "True or False"),
        ({"dynamic": "auto"}, "True, False or None"),
        ({"disable": "no"}, "True or False"),
        ({"backend": "inducter", "disable": True}, "aot_eager"),
    ],
)
def test_bad_setting_raises_at_once_and_names_the_choices(target, settings, choice):
    with pytest.raises((TypeError, ValueError), match=choice):
        magneto.compile(*target, **settings)
