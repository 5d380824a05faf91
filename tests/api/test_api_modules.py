"""A compiled module is still the module."""

import abc
import copy
import functools
import gc
import inspect
import io
import pickle
import weakref
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrize

import magneto
from support import assert_same, check

X = torch.arange(8.0).view(2, 4)
jit = functools.partial(magneto.compile, backend="eager")


class Net(nn.Module):
    """A documented module."""

    def __init__(self):
        super().__init__()
        self.linear, self.scale = nn.Linear(4, 4), 2.0
        self.register_buffer("shift", torch.ones(4))

    def forward(self, x, *, negate=False):
        y = self.linear(x) * self.scale + self.shift
        return -y if negate else y

    def twice(self, x):
        return self.forward(self(x))


class Doubled(nn.Module):
    def forward(self, weight):
        return 2 * weight


def importable_backend(gm, example_inputs):
    return gm.forward


def negated_forward(module, x):
    return -module._old_forward(x)


def assert_compiled_like(compiled, reference, x=X):
    magneto.reset(compiled)
    for _ in range(3):
        assert_same(compiled(x), reference(x))
    stats = magneto.stats(compiled)
    assert (stats.recordings, stats.replays) == (1, 2)
    assert stats.graph_runs >= 2


@pytest.fixture
def net():
    return Net()


def test_one_graph(net):
    check(net, X, kwargs={"negate": True}, fullgraph=True)


def test_looks_like_the_original(net):
    compiled = jit(net)
    assert isinstance(compiled, Net)
    assert type(compiled).__name__ == "Net" and compiled.__doc__ == Net.__doc__
    assert repr(compiled) == repr(net)
    assert inspect.signature(compiled.forward) == inspect.signature(net.forward)
    assert type(compiled).forward is Net.forward
    assert type(type(compiled)()) is Net


def test_original_stays_uncompiled(net):
    before = dict(vars(net))
    compiled = jit(net)
    assert compiled._orig_mod is net and jit(compiled)._orig_mod is net
    net(X), net.twice(X)
    assert magneto.stats().calls == 0
    assert type(net) is Net and vars(net) == before
    assert [name for name, _ in compiled.named_modules()] == ["", "linear"]
    with pytest.raises(AttributeError, match="read-only"):
        compiled._orig_mod = Net()


def test_state_dict_keys_alone_and_nested(net):
    compiled = jit(net)
    assert list(compiled.state_dict()) == list(net.state_dict())
    parent, plain = nn.Sequential(compiled), nn.Sequential(Net())
    assert list(parent.state_dict()) == list(plain.state_dict())
    parent.load_state_dict(plain.state_dict())
    assert_compiled_like(compiled, plain)


def test_compiled_child_joins_its_parents_graph(net):
    child = jit(net)
    check(nn.Sequential(child, nn.ReLU()), X, fullgraph=True)
    check(lambda x: child.forward(x) * child.scale + child.shift, X, fullgraph=True)


def test_attributes_are_shared_both_ways(net):
    compiled = jit(net)
    assert_compiled_like(compiled, net)
    for writer, reader in [(compiled, net), (net, compiled)]:
        for value in (3, nn.Parameter(torch.ones(1)), nn.ReLU()):
            writer.extra = value
            assert reader.extra is value
            del writer.extra
            assert not hasattr(reader, "extra")
        writer.scale += 1
        writer.linear = nn.Linear(4, 4)
        assert_same(compiled(X), net(X))
    with pytest.raises(AttributeError, match="'Net' object has no attribute 'absent'"):
        compiled.absent


def test_train_eval_and_to_return_the_compiled_module(net):
    compiled = jit(net)
    assert compiled.eval() is compiled and not net.training and not net.linear.training
    assert compiled.train() is compiled and net.training
    assert compiled.to(torch.float64) is compiled and net.shift.dtype == torch.float64
    assert_compiled_like(compiled, net, X.double())


def test_hooks_added_later_run_once_each(net):
    compiled, log = jit(net), []
    assert_compiled_like(compiled, net)
    want = net(X)
    handles = [
        net.register_forward_pre_hook(lambda module, args: log.append("before")),
        compiled.linear.register_forward_hook(lambda module, args, out: log.append("inner")),
        compiled.register_forward_hook(lambda module, args, out: log.append("after") or -out),
    ]
    for _ in range(3):
        assert_same(compiled(X), -want)
    assert_same(net(X), -want)
    for handle in handles:
        handle.remove()
    assert_same(compiled(X), want)
    assert log == ["before", "inner", "after"] * 4


def test_load_hook_outlives_the_compiled_module(net):
    seen = []
    jit(net).register_load_state_dict_pre_hook(lambda module, *_: seen.append(module))
    net.load_state_dict(net.state_dict())
    assert seen == [net]


def test_other_methods_use_the_compiled_forward(net):
    compiled = jit(net)
    with torch.no_grad():
        for _ in range(3):
            assert_same(compiled.twice(X), net.twice(X))
    stats = magneto.stats(compiled)
    assert stats.calls == 6 and stats.recordings <= 2 and stats.graph_runs >= 4
    assert magneto.stats(compiled.forward) == stats


@pytest.mark.parametrize("first_through", ["compiled", "original"])
def test_lazy_module(first_through):
    lazy = nn.LazyLinear(3)
    compiled = jit(lazy)
    first = (compiled if first_through == "compiled" else lazy)(X)
    assert type(lazy) is nn.Linear and repr(compiled) == repr(lazy)
    assert type(compiled).__name__ == "Linear" and not isinstance(compiled, nn.LazyLinear)
    assert_same(first, lazy(X))
    assert_compiled_like(compiled, lazy)


def test_a_lazy_module_is_one_break_in_the_first_call_alone():
    def build():
        torch.manual_seed(0)
        return nn.Sequential(nn.LazyLinear(3), nn.Tanh(), nn.LazyBatchNorm1d())

    wanted = build()(X)
    compiled = jit(build())
    for _ in range(4):
        assert_same(compiled(X), wanted)
    stats = magneto.stats(compiled)
    assert (stats.graph_breaks, stats.graph_runs) == (2, 2)
    assert {each.kind for each in magneto.explain(build())(X).break_reasons} == {"lazy-module"}


@pytest.mark.parametrize("through", ["compiled", "original"])
def test_parametrize(through):
    linear = nn.Linear(4, 4)
    compiled, weight = jit(linear), linear.weight.detach().clone()
    assert_compiled_like(compiled, linear)
    target = compiled if through == "compiled" else linear
    parametrize.register_parametrization(target, "weight", Doubled())
    for module in (compiled, linear):
        assert_same(module.weight.detach(), 2 * weight)
    assert_same(compiled(X), linear(X))
    assert_compiled_like(copy.deepcopy(compiled), linear)
    parametrize.remove_parametrizations(target, "weight", leave_parametrized=False)
    assert_same(compiled.weight.detach(), weight)
    assert type(linear) is nn.Linear and type(compiled).__name__ == "Linear"
    assert_compiled_like(compiled, linear)


def test_container_protocols(net):
    layers = nn.Sequential(nn.Linear(4, 4), nn.ReLU())
    compiled = jit(layers)
    assert len(compiled) == 2 and list(compiled) == list(layers) and compiled[1] is layers[1]
    assert type(compiled[:1]) is nn.Sequential
    assert compiled.append(nn.Tanh()) is compiled and len(layers) == 3
    assert_compiled_like(compiled, layers)
    assert compiled and jit(net) and not jit(nn.Sequential())
    with pytest.raises(TypeError, match="has no len"):
        len(jit(net))


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_script_module():
    scripted = torch.jit._script.script(nn.Sequential(nn.Linear(4, 4), nn.ReLU()))
    compiled = jit(scripted)
    assert isinstance(compiled, torch.jit.ScriptModule) and len(compiled) == 2
    assert list(compiled.state_dict()) == list(scripted.state_dict())
    assert compiled.eval() is compiled and not scripted.training
    for call in (compiled, compiled, compiled.forward, copy.deepcopy(compiled)):
        assert_same(call(X), scripted(X))
    assert magneto.stats(compiled).calls == 3


def test_graph_module_can_be_edited():
    traced = torch.fx.symbolic_trace(lambda x: torch.sin(x))
    compiled = jit(traced)
    assert_compiled_like(compiled, torch.sin)
    [node] = compiled.graph.find_nodes(op="call_function", target=torch.sin)
    node.target = torch.cos
    compiled.recompile()
    for call in (compiled, compiled.forward, traced):
        assert_same(call(X), X.cos())
    assert_compiled_like(copy.deepcopy(compiled), torch.cos)


def test_forward_can_be_wrapped_and_restored(net):
    compiled, want = jit(net), net(X)
    saved = compiled.forward
    compiled.forward = lambda x: -saved(x)
    assert_compiled_like(compiled, lambda x: -want)
    assert_same(compiled.forward(X), -want)
    compiled.forward = saved
    assert net.forward.__func__ is Net.forward
    assert_compiled_like(compiled, lambda x: want)


def test_override_that_holds_the_compiled_module_can_be_copied(net):
    compiled, want = jit(net), net(X)
    compiled._old_forward = compiled.forward
    compiled.forward = functools.partial(negated_forward, compiled)
    copies = [copy.deepcopy(compiled), pickle.loads(pickle.dumps(compiled))]
    assert_compiled_like(compiled, lambda x: -want)
    nn.init.zeros_(net.linear.weight)
    for each in copies:
        assert_compiled_like(each, lambda x: -want)


def test_class_machinery_never_hears_of_the_compiled_type():
    log = []

    class Registering(abc.ABCMeta):
        def __init__(cls, *args, **keywords):
            super().__init__(*args)
            log.append("metaclass")

    class Base(nn.ReLU, metaclass=Registering):
        def __init_subclass__(cls, *, key):
            log.append(key)

    class Leaf(Base, key="leaf"):
        __slots__ = ("slot",)

        def __del__(self):
            log.append("deleted")

    leaf = Leaf()
    log.clear()
    compiled = jit(leaf)
    compiled.slot = 1
    assert leaf.slot == compiled.slot == 1
    assert isinstance(compiled, Base) and not isinstance(nn.ReLU(), Base)
    del compiled
    assert log == []


def test_shallow_copy_shares_weights_and_deep_copy_owns_them(net):
    compiled = jit(net)
    shallow, deep, want = copy.copy(compiled), copy.deepcopy(compiled), net(X)
    assert shallow._orig_mod is not net
    nn.init.zeros_(net.linear.weight)
    assert_compiled_like(shallow, net)
    assert_compiled_like(deep, lambda x: want)


def test_deep_copy_keeps_the_pair_together(net):
    compiled, original = copy.deepcopy([jit(net), net])
    assert compiled._orig_mod is original is not net


@pytest.mark.parametrize("backend", ["aot_eager", importable_backend])
def test_pickle_and_save_keep_the_settings(net, backend):
    compiled = magneto.compile(net, backend=backend, fullgraph=True)
    compiled(X)
    file = io.BytesIO()
    torch.save(compiled, file)
    file.seek(0)
    for loaded in (pickle.loads(pickle.dumps(compiled)), torch.load(file, weights_only=False)):
        assert type(loaded._orig_mod) is Net
        assert loaded.__reduce__()[1][2] == compiled.__reduce__()[1][2]
        assert_compiled_like(loaded, net)


def test_format_1_still_loads():
    """The file is frozen. It holds a compiled Linear(2, 1) with weight [[2, 3]] and bias [1]."""
    loaded = torch.load(Path(__file__).with_name("compiled_format_1.pt"), weights_only=False)
    assert type(loaded._orig_mod) is nn.Linear
    with torch.no_grad():
        assert_compiled_like(loaded, lambda x: torch.tensor([33.0]), torch.tensor([1.0, 10.0]))


def test_stored_form_names_nothing_that_may_move(net):
    loader, (version, *_) = jit(net).__reduce__()
    assert (loader.__module__, loader.__name__, version) == ("magneto", "_load_compiled", 1)
    assert b"magneto._" not in pickle.dumps(jit(net))


def test_newer_format_is_refused():
    class FromTheFuture:
        def __reduce__(self):
            return magneto._load_compiled, (99, "fields", "yet", "unknown")

    with pytest.raises(ValueError, match="format 99.*Upgrade torch-magneto"):
        pickle.loads(pickle.dumps(FromTheFuture()))


def test_dropping_the_module_frees_its_weights_without_the_collector():
    compiled = jit(Net())
    with torch.no_grad():
        for _ in range(2):
            compiled.twice(X)
    weight = weakref.ref(compiled.linear.weight)
    gc.collect()
    gc.disable()
    try:
        del compiled
        assert weight() is None
    finally:
        gc.enable()


@pytest.mark.parametrize("is_child", [False, True])
def test_a_checkpoint_of_torchs_compiled_module_loads(is_child):
    def build(compile):
        model = compile(nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4)))
        return nn.ModuleDict({"child": model}) if is_child else model

    saved, ours = build(torch.compile).state_dict(), build(jit)
    keys = list(saved)
    assert all("_orig_mod." in key for key in keys)
    ours.load_state_dict(saved)
    assert_same(list(ours.state_dict().values()), list(saved.values()))
    assert list(saved) == keys
