"""Snapshots stand in for guards only until something that the guards read has changed."""

import collections.abc
import gc
import os
import threading
import types
import weakref

import pytest
import torch

import magneto
from magneto._guards import extension, replayer
from magneto._torch import memory_layout
from support import CountingBackend, assert_same

pytestmark = pytest.mark.skipif(not extension.is_usable(), reason="needs the C extension")


@pytest.fixture
def evaluations(monkeypatch):
    """Grows each time that the guards themselves are run."""
    calls, evaluate = [], replayer.evaluate

    def counting(*args):
        calls.append(None)
        return evaluate(*args)

    monkeypatch.setattr(replayer, "evaluate", counting)
    return calls


def world():
    class Base(torch.nn.Module):
        gain = 2.0

    class Slotted:
        __slots__ = ("__weakref__", "shift")

    level = 1.5

    def helper(x, by=3.0, *, plus=0.5):
        return x * by + plus + level

    def set_level(value):
        nonlocal level
        level = value

    class Model(Base):
        def __init__(self):
            super().__init__()
            self.linear = torch.nn.Linear(4, 4)
            self.register_buffer("table", torch.randn(4, 4))
            self.scales, self.pair = [1.0, 2.0], ([0.5], 0.25)
            self.ordered = collections.OrderedDict(a=1.0, b=2.0)
            self.plain = {"a": 1.0, "b": 2.0}
            self.slotted, self.settings = Slotted(), types.ModuleType("settings")
            self.slotted.shift, self.settings.bias, self.offset = 0.1, 0.2, 0.3

        @property
        def doubled(self):
            return self.offset * 2

        def forward(self, x):
            x = helper(self.linear(x)) * self.gain + self.slotted.shift + self.settings.bias
            for value in (*self.scales, *self.ordered.values(), *self.plain.values()):
                x = x * 0.5 + value
            x = x + self.pair[0][0] + self.doubled + getattr(self, "extra", 0)
            return x + self.table.stride(0) + self.table.sum(), self.table.dtype, self.table.shape

    return types.SimpleNamespace(m=Model(), Base=Base, helper=helper, set_level=set_level)


def replace_namespace(w):
    w.m.__dict__ = {**vars(w.m), "offset": 9.0}


def store_often(w):
    for value in range(100):  # CPython specialises the store
        w.m.slotted.shift = w.m.settings.bias = w.m.offset = value / 7


def reuse_an_address(w):
    w.m.scales[0] = None
    w.m.scales[0] = float("7.5")


CHANGES = {
    "attribute": "w.m.offset = 5.0",
    "new attribute": "w.m.extra = 1",
    "namespace": replace_namespace,
    "specialised store": store_often,
    "base class": "w.Base.gain = 7.0",
    "new class attribute": "w.Base.extra = 1",
    "class swap": "w.m.__class__ = type('Other', (type(w.m),), {'gain': 4.0})",
    "property": "type(w.m).doubled = property(lambda self: 1.0)",
    "property rebuilt": "type(w.m).doubled.__init__(lambda self: 1.0)",
    "slot": "w.m.slotted.shift = 4.0",
    "module": "w.m.settings.bias = 4.0",
    "cell": "w.set_level(8.0)",
    "code": "w.helper.__code__ = (lambda level: lambda x, by, *, plus: x * level)(0).__code__",
    "defaults": "w.helper.__defaults__ = (9.0,)",
    "keyword defaults": "w.helper.__kwdefaults__['plus'] = 9.0",
    "list item": "w.m.scales[1] = 6.0",
    "list length": "w.m.scales.append(6.0)",
    "list order": "w.m.scales.reverse()",
    "reused address": reuse_an_address,
    "list in a tuple": "w.m.pair[0][0] = 6.0",
    "ordered dict order": "w.m.ordered.move_to_end('a')",
    "dict order": "w.m.plain['a'] = w.m.plain.pop('a')",
    "dict cleared": "w.m.plain.clear()",
    "dict updated": "w.m.plain.update(c=3.0)",
    "hook": "w.m.linear.register_forward_hook(lambda m, i, out: out * 2)",
    "submodule": "w.m.linear = torch.nn.Linear(4, 4)",
    "parameter": "w.m.linear.bias = torch.nn.Parameter(torch.ones(4))",
    "requires grad": "w.m.requires_grad_(False)",
    "strides": "w.m.table.t_()",
    "sizes": "w.m.table.resize_(2, 4)",
    "dtype": "w.m.table.data = w.m.table.double()",
    "swapped tensor": "torch.utils.swap_tensors(w.m.table, torch.ones(3, 3))",
}


@pytest.mark.parametrize("name", CHANGES)
def test_a_change_is_noticed(name, evaluations):
    w, x, backend = world(), torch.randn(2, 4), CountingBackend()
    compiled = magneto.compile(w.m, backend=backend, fullgraph=True)
    for _ in range(3):
        before = compiled(x)
    learned = len(evaluations)
    compiled(x)
    assert len(evaluations) == learned > 0, "snapshots stand in for the guards"
    change = CHANGES[name]
    change(w) if callable(change) else exec(change, {"w": w, "torch": torch})
    want = w.m(x)
    with pytest.raises(AssertionError):
        assert_same(before, want)
    for _ in range(3):
        assert_same(compiled(x), want)
    assert backend.runs >= 5


def test_a_global_hook_is_noticed():
    model, x = torch.nn.Linear(2, 2), torch.ones(2)
    compiled = magneto.compile(model, backend="eager")
    before = [compiled(x) for _ in range(3)][-1]
    with torch.nn.modules.module.register_module_forward_hook(lambda m, i, out: out + 1):
        assert_same(compiled(x), before + 1)


@pytest.mark.parametrize(
    "other",
    [
        lambda x: x.t(),
        lambda x: x[:1],
        lambda x: x[None],
        lambda x: x.conj(),
        lambda x: x.to(torch.cdouble),
        lambda x: x.clone().requires_grad_(),
        lambda x: x.to("meta"),
    ],
)
def test_an_argument_of_another_kind_is_noticed(other):
    compiled = magneto.compile(lambda x: x * 2, backend="eager", dynamic=False)
    x = torch.ones(2, 2, dtype=torch.cfloat)
    for _ in range(3):
        compiled(x)
    compiled(other(x))
    assert magneto.stats(compiled).recordings == 2


def settles(call, evaluations, calls=12):
    for index in range(calls):
        call(index)
    learned = len(evaluations)
    for index in range(calls, 3 * calls):
        call(index)
    return len(evaluations) == learned


def test_a_dict_that_keeps_changing_is_read_key_by_key(evaluations):
    w, x = world(), torch.randn(2, 4)
    compiled = magneto.compile(w.m, backend="eager")

    def call(index):
        w.m.unread = w.m.settings.unread = index
        assert_same(compiled(x), w.m(x))

    assert settles(call, evaluations)
    w.m.settings.bias = 3.0
    call(0)
    assert magneto.stats(compiled).recordings == 2


def test_short_lived_objects_are_not_remembered(evaluations):
    class Batch:
        def __init__(self, x):
            self.x, self.a, self.b, self.c = x, 1, 2, 3

    compiled = magneto.compile(lambda b: b.x * b.a + b.b + b.c, backend="eager")
    kept = collections.deque(maxlen=2)

    def call(index):
        kept.append(Batch(torch.full((2,), index)))
        assert compiled(kept[-1]).tolist() == [index + 5] * 2

    assert settles(call, evaluations)
    assert magneto.stats(compiled).recordings == 1


def test_like_modules_each_have_a_snapshot(evaluations):
    layers, x = [torch.nn.Linear(2, 2) for _ in range(6)], torch.ones(2)
    compiled = magneto.compile(lambda layer, x: layer(x), backend="eager")
    assert settles(lambda i: assert_same(compiled(layers[i % 6], x), layers[i % 6](x)), evaluations)
    assert magneto.stats(compiled).recordings == 1


def test_a_snapshot_keeps_nothing_alive():
    compiled, x = magneto.compile(lambda m, x: m(x), backend="eager"), torch.ones(2, 4)
    for _ in range(4):  # each may get the last one's address
        model = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.ReLU())
        for _ in range(3):
            assert_same(compiled(model, x), model(x))
        weight = weakref.ref(model[0].weight)
        del model
        gc.collect()
        assert weight() is None
    assert magneto.stats(compiled).recordings == 1


def test_another_thread_may_swap_what_is_read():
    model, x, done = torch.nn.Sequential(torch.nn.Identity()), torch.ones(2), threading.Event()

    def swap():
        while not done.is_set():
            layer = torch.nn.Linear(2, 2, bias=False)
            torch.nn.init.eye_(layer.weight)
            model[0] = layer

    compiled = magneto.compile(model, backend="eager")
    thread = threading.Thread(target=swap)
    thread.start()
    try:
        assert all(compiled(x).tolist() == [1, 1] for _ in range(200))
    finally:
        done.set()
        thread.join()
    model[0] = torch.nn.Linear(2, 2, bias=False)
    assert_same(compiled(x), model(x))


def test_this_torch_has_a_known_layout():
    if os.name != "posix":
        pytest.skip("only the Itanium name of the C++ method is known")
    assert memory_layout.find_layout()
    assert memory_layout.tells_tensors_apart(
        lambda ask: extension.native.TensorCheck(ask, 0).matches
    )


def learned(function, *args):
    compiled = magneto.compile(function, backend="eager", fullgraph=True)
    for _ in range(4):
        compiled(*args)
    assert magneto.stats(compiled).replays == 3
    return compiled


def test_registering_as_a_sequence_is_noticed():
    class Pair:
        def __len__(self):
            return 2

        def __getitem__(self, index):
            return (3, 4)[index]

    def function(x, pair):
        match pair:
            case [scale, shift]:
                return x * scale + shift
        return -x

    x, pair = torch.ones(2), Pair()
    compiled = learned(function, x, pair)
    collections.abc.Sequence.register(Pair)
    assert compiled(x, pair).tolist() == [7, 7]


class Box:
    def __init__(self, scale):
        self.scale = scale


class FinalizedBox(Box):
    def __del__(self):
        for action in vars(self).get("last_actions", ()):
            action()


@pytest.mark.parametrize("kind", [Box, FinalizedBox])
def test_a_value_that_is_being_freed_is_not_recalled(kind):
    """Freeing a tensor lets other threads run. A callback gets to the same point every time."""

    def store(holder, box):
        holder.box = box

    holder, x, seen = Box(1), torch.ones(2), []
    holder.__dict__ = {"scale": 1, "box": None}
    for _ in range(100):  # CPython specialises the store
        store(holder, kind(2))
    holder.box.last_actions = actions = []
    compiled = learned(lambda holder, x: x * holder.box.scale * holder.scale, holder, x)
    actions.append(lambda: seen.append(compiled(holder, x).tolist()))
    if kind is Box:
        weakref.finalize(holder.box, actions[0])
    store(holder, kind(5))
    assert seen == [[5, 5]]


def between_checks_and_snapshot(monkeypatch, action):
    """Does once what another thread could."""
    make_plan, actions = replayer.Plan, [action]

    def interrupted(*args):
        while actions:
            actions.pop()()
        return make_plan(*args)

    monkeypatch.setattr(replayer, "Plan", interrupted)


def test_an_equal_value_may_be_swapped_in_while_learning(monkeypatch):
    holder, x = Box([float("1.5")]), torch.ones(2)
    compiled = magneto.compile(lambda holder, x: x * holder.scale[0], backend="eager")
    between_checks_and_snapshot(monkeypatch, lambda: holder.scale.__setitem__(0, float("1.5")))
    for _ in range(4):
        compiled(holder, x)
    address, holder.scale[0] = id(holder.scale[0]), None
    floats = [index + 2.5 for index in range(1000)]
    holder.scale[0] = next((each for each in floats if id(each) == address), 2.5)
    assert compiled(holder, x).tolist() == [holder.scale[0]] * 2


def test_a_table_may_be_deleted_while_learning(monkeypatch):
    model, x = torch.nn.Linear(2, 2), torch.ones(2)
    compiled = magneto.compile(lambda model, x: model(x), backend="eager")
    compiled(model, x)
    between_checks_and_snapshot(monkeypatch, lambda: vars(model).pop("_forward_hooks"))
    with pytest.raises(AttributeError, match="_forward_hooks"):
        compiled(model, x)


def test_snapshots_that_a_race_left_behind_are_replaced(monkeypatch):
    memories, adopt = [], replayer.Replayer._adopt

    def adopt_and_note(self, *args):
        run = adopt(self, *args)
        memories.append(self._memory)
        return run

    monkeypatch.setattr(replayer.Replayer, "_adopt", adopt_and_note)
    model, x = torch.nn.Linear(2, 2), torch.ones(2)
    compiled = learned(lambda model, x: model(x), model, x)
    for snapshots in memories[-1].snapshots.values():
        snapshots.clear()
    assert_same(compiled(model, x), model(x))
    assert magneto.stats(compiled).recordings == 1
