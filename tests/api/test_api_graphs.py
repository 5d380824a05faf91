"""What a backend is handed, and each kind of backend."""

import operator

import pytest
import torch
from torch import nn

import magneto
from support import CountingBackend, assert_same, check


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder = nn.Sequential(nn.Linear(4, 4), nn.Tanh())
        self.unused = nn.Parameter(torch.ones(7))
        self.register_buffer("shift", torch.ones(4))

    def forward(self, features, ignored=None):
        return self.encoder(features) + self.shift


def pointwise(x):
    return (x.sin() * 2).relu()


def operations(gm):
    return [node for node in gm.graph.nodes if node.op.startswith("call")]


@pytest.fixture
def graph():
    [gm] = check(Net(), torch.randn(2, 4), torch.randn(9)).graphs
    return gm


def test_graph_is_torch_level(graph):
    assert isinstance(graph, torch.fx.GraphModule)
    graph.graph.lint()
    linear, tanh, add = (node.target for node in operations(graph))
    assert linear is torch.nn.functional.linear and tanh is torch.tanh
    assert add in (operator.add, torch.add, "add", "__add__")


def test_state_is_lifted_to_readable_inputs_and_unused_ones_are_gone(graph):
    assert not graph.state_dict()
    assert not [node for node in graph.graph.nodes if node.op in ("get_attr", "call_module")]
    names = [node.name for node in graph.graph.find_nodes(op="placeholder")]
    assert len(names) == 4
    for words in (["features"], ["encoder", "weight"], ["encoder", "bias"], ["shift"]):
        assert any(all(word in name for word in words) for name in names), (words, names)


def test_nodes_say_where_they_came_from(graph):
    linear, _, add = operations(graph)
    for node in operations(graph):
        assert __file__ in node.meta["stack_trace"]
        assert "self.encoder(features) + self.shift" in node.meta["stack_trace"]
        assert node.meta["source_fn_stack"]
    paths, types = zip(*linear.meta["nn_module_stack"].values())
    assert types[-2:] == (nn.Sequential, nn.Linear) and "encoder" in paths[-1]
    assert nn.Linear not in [kind for _, kind in add.meta.get("nn_module_stack", {}).values()]


def test_callable_backend_is_called_before_the_first_call_returns():
    seen = []

    def backend(gm, example_inputs):
        seen.append([tuple(value.shape) for value in example_inputs])
        return gm.forward

    magneto.compile(pointwise, backend=backend)(torch.randn(2, 3))
    assert seen == [[(2, 3)]]


def test_replay_returns_what_the_backend_computes():
    def sine_to_cosine(gm, example_inputs):
        [node] = operations(gm)
        node.target = torch.cos
        gm.recompile()
        return gm.forward

    compiled, x = magneto.compile(lambda x: torch.sin(x), backend=sine_to_cosine), torch.randn(3)
    compiled(x)
    assert_same(compiled(x), x.cos())


def test_backend_that_runs_its_examples_changes_nothing_of_the_users():
    def trying(gm, example_inputs):
        for _ in range(2):
            gm(*example_inputs)
        return gm.forward

    def observe(jit):
        torch.manual_seed(0)
        norm, x = nn.BatchNorm1d(4), torch.randn(3, 4)
        fn = jit(lambda x: norm(x.add_(1)) + torch.rand(4))
        return [fn(x), fn(x), x, dict(norm.state_dict()), torch.rand(1)]

    assert_same(observe(magneto.compile(backend=trying)), observe(lambda fn: fn))
    assert (magneto.stats().recordings, magneto.stats().replays) == (1, 1)


@pytest.mark.parametrize("backend", ["eager", "aot_eager", "inductor"])
def test_forward_and_backward(backend):
    net = Net()
    compiled = magneto.compile(net, backend=backend, fullgraph=True)

    def observe(model, x):
        net.zero_grad()
        x = x.clone().requires_grad_()
        y = model(x)
        y.square().sum().backward()
        return [y, x.grad, [parameter.grad for parameter in net.parameters()]]

    for x in torch.randn(3, 2, 4):
        assert_same(observe(compiled, x), observe(net, x), loose=True)
        magneto.wait()
    stats = magneto.stats(compiled)
    assert (stats.recordings, stats.graphs) == (1, 1) and stats.graph_runs >= 2


def assert_replays(x, **settings):
    compiled = magneto.compile(pointwise, **settings)
    for _ in range(4):
        assert_same(compiled(x), pointwise(x), loose=True)
        magneto.wait()
    stats = magneto.stats(compiled)
    assert stats.recordings == 1 and stats.graph_runs >= 3


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"options": {"epilogue_fusion": False}},
        pytest.param({"mode": "default"}, marks=pytest.mark.slow),
        pytest.param({"mode": "reduce-overhead"}, marks=pytest.mark.slow),
        pytest.param({"mode": "max-autotune"}, marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_inductor_modes_and_options(settings):
    assert_replays(torch.randn(8), **settings)


@pytest.mark.gpu
@pytest.mark.parametrize("mode", [None, "reduce-overhead"])
def test_inductor_on_cuda(mode):
    assert_replays(torch.randn(8, device="cuda"), mode=mode)


def test_built_in_backends_are_listed():
    assert {"eager", "aot_eager", "inductor"} <= set(magneto.list_backends())
    with pytest.raises(ValueError, match="aot_eager"):
        magneto.lookup_backend("absent")


def test_backend_registered_with_magneto():
    counter = CountingBackend()

    @magneto.register_backend
    def registered_with_magneto(gm, example_inputs):
        return counter(gm, example_inputs)

    assert "registered_with_magneto" in magneto.list_backends()
    assert magneto.lookup_backend("registered_with_magneto") is registered_with_magneto
    assert_replays(torch.randn(8), backend="registered_with_magneto")
    assert len(counter.graphs) == 1 and counter.runs >= 3


def test_backend_registered_with_torch():
    from torch._dynamo import register_backend

    counter = CountingBackend()
    register_backend(lambda gm, inputs: counter(gm, inputs), name="registered_with_torch_only")
    assert_replays(torch.randn(8), backend="registered_with_torch_only")
    assert len(counter.graphs) == 1 and counter.runs >= 3


def test_backend_that_ships_with_torch():
    assert_replays(torch.randn(8), backend="aot_eager_decomp_partition")
