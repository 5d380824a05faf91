"""`magneto.capture` against eager."""

import copy
import dataclasses

import pytest
import torch
from torch import fx
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.export import Dim
from torch.fx.experimental.proxy_tensor import make_fx

import magneto
from support import assert_same

aten = torch.ops.aten
levels = pytest.mark.parametrize(
    "level",
    [{}, {"aten_graph": True}, {"aten_graph": True, "pre_dispatch": True}],
    ids=["torch", "aten", "pre_dispatch"],
)


def targets(gm):
    return [node.target for node in gm.graph.nodes if node.op.startswith("call")]


class Counting(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = torch.nn.Linear(4, 6)
        self.register_buffer("calls", torch.zeros(()), persistent=False)

    def forward(self, x):
        with torch.no_grad():
            self.calls += 1
        y = self.linear(x)
        return y.view(x.shape[0], y.shape[1] // 2, 2) * self.calls


@dataclasses.dataclass
class Pair:
    first: torch.Tensor
    second: object


@levels
def test_a_module_keeps_its_own_state_and_any_batch(level):
    model = Counting()
    twin = copy.deepcopy(model)
    gm, guards = result = magneto.capture(model, **level)(torch.randn(3, 4))
    assert result.graph_module is gm and result.guards is guards and model.calls == 0
    assert gm.linear.weight is model.linear.weight and gm.calls is model.calls
    assert sorted(gm.state_dict()) == sorted(model.state_dict())
    assert "x.shape[1] == 4" in [guard.text for guard in guards]
    for batch in (3, 7, 1):
        assert_same(gm(x := torch.randn(batch, 4)), twin(x))
    with torch.no_grad():
        assert_same(gm(x), twin(x))
        assert not torch.is_grad_enabled()
    [x] = gm.graph.find_nodes(op="placeholder")
    assert isinstance(x.meta["val"].shape[0], torch.SymInt)
    inner = [n for n in gm.graph.nodes if "L__self__linear" in n.meta.get("nn_module_stack", ())]
    assert inner and all("self.linear(x)" in node.meta["stack_trace"] for node in inner)


def test_constant_sizes_and_assumptions_leave_no_nodes():
    def f(x):
        y = x @ torch.ones(4, 6)
        return y.view(x.shape[0], y.shape[1] // 2, 2) if x.shape[0] > 2 else y

    gm, guards = magneto.capture(f)(torch.randn(3, 4))
    assert len(targets(gm)) == 4 and targets(gm)[2:] == ["size", "view"]
    [guard] = [each for each in guards if each.text.startswith("x.shape[0]")]
    assert guard[1:] == (__file__, f.__code__.co_firstlineno + 2)
    with pytest.raises(ValueError, match=r"(?s)x.shape\[0\] > 2, but got 2.*else y"):
        gm(torch.randn(2, 4))


@levels
def test_a_size_of_one_is_refused_only_where_it_matters(level):
    def head(x):
        return x[:2] / x[:2].shape[0]

    for f in (head, lambda x: -x if x.shape[0] == 1 else x + 1):
        gm, _ = magneto.capture(f, **level)(torch.ones(4))
        assert_same(gm(torch.ones(9)), f(torch.ones(9)))
        with pytest.raises(ValueError, match=r"x.shape\[0\]"):
            gm(torch.ones(1))


@levels
def test_nested_unused_and_constant_values(level):
    def f(pair, unused, device="cpu", *rest, scale=2, **more):
        total = pair.first * scale + pair.second["k"] + rest[0] + more["extra"].to(device)
        return {"out": Pair(total, (total, unused, 3, None, "text")), "n": total.shape[0]}

    def arguments(n):
        x = torch.randn(n)
        return (Pair(x, {"k": x}), torch.randn(2), "cpu", x + 1), {"extra": x * 2}

    args, kwargs = arguments(3)
    gm, _ = magneto.capture(f, **level)(*args, **kwargs)
    args, kwargs = arguments(5)
    for module in (gm, copy.deepcopy(gm), fx.GraphModule(gm, gm.graph)):
        assert_same(module(*args, **kwargs, scale=2), f(*args, **kwargs))
    with pytest.raises(ValueError, match="scale: expected its default 2"):
        gm(*args, **kwargs, scale=3)


def test_keywords_bind_as_they_do_for_the_function():
    f = lambda x, a, b: x + a - b
    x, a, b = torch.randn(3, 2)
    gm, _ = magneto.capture(f)(x, b=b, a=a)
    for result in (gm(x, a, b), gm(b=b, x=x, a=a), fx.Interpreter(gm).run(x, a, b)):
        assert_same(result, f(x, a, b))
    assert "f32" in gm.print_readable(print_output=False)


@levels
def test_flat_signature(level):
    f = lambda d, n: {"sum": d["a"] + d["b"] * n}
    a, b = torch.randn(2, 3)
    gm, _ = magneto.capture(f, same_signature=False, **level)({"a": a, "b": b}, 2)
    assert_same(gm(b, a), (b + a * 2,))


@levels
def test_sizes_from_values_and_cond(level):
    def f(x):
        kept = x[x > 0]
        if kept.shape[0] < 2:
            raise RuntimeError("too few")
        return kept.sum() / kept.shape[0] + torch.cond(x.sum() > 0, torch.sin, torch.cos, (x,))

    gm, _ = magneto.capture(f, **level)(torch.tensor([1.0, 2, -1]))
    for x in (torch.tensor([1.0, 2, 3, -9]), torch.ones(5)):
        assert_same(gm(x), f(x))
    with pytest.raises(RuntimeError):
        gm(torch.tensor([1.0, -2]))


def test_static_and_declared_sizes():
    f, x = (lambda x, n: x.flatten() * n), torch.randn(3, 4)
    for options in ({"assume_static_by_default": True}, {"tracing_mode": "real"}):
        with pytest.raises(ValueError, match=r"x.shape\[0\]: expected 3, but got 5"):
            magneto.capture(f, **options)(x, 2).graph_module(torch.randn(5, 4), 2)
    spec = ({0: Dim("batch", max=8)}, Dim.DYNAMIC)
    for is_aten in (False, True):
        gm, _ = magneto.capture(f, dynamic_shapes=spec, aten_graph=is_aten)(x, 2)
        assert_same(gm(y := torch.randn(4, 8).t(), 5), f(y, 5))
        with pytest.raises(ValueError, match="at most 8"):
            gm(torch.randn(9, 4), 2)


def test_a_write_to_an_input_happens_only_when_the_graph_runs():
    gm, _ = magneto.capture(lambda x: x.add_(1), aten_graph=True)(x := torch.zeros(2, 3))
    assert not x.any() and gm(x) is x and x.all()
    with pytest.raises(ValueError, match="contiguous"):
        gm(x.t())


def test_decompositions():
    table = {aten.t.default: lambda x: x.transpose(0, 1)}
    run = magneto.capture(lambda x: x.t(), aten_graph=True, decomposition_table=table)
    assert targets(run(torch.randn(2, 3)).graph_module) == [aten.transpose.int]


@levels
def test_meta_and_fake_examples(level):
    f = lambda x: x.sin().sum(0)
    for example in (
        torch.empty(3, 4, device="meta"),
        FakeTensorMode().from_tensor(torch.ones(3, 4)),
    ):
        gm, _ = magneto.capture(f, **level)(example)
        assert_same(gm(x := torch.randn(5, 2)), f(x))


def test_the_module_can_be_traced_again():
    gm, _ = magneto.capture(lambda x: x.view(x.shape[0], -1))(torch.randn(2, 3, 4))
    traced = make_fx(gm, tracing_mode="symbolic")(torch.randn(2, 3, 4))
    for module in (traced, fx.symbolic_trace(gm)):
        assert_same(module(x := torch.randn(5, 2, 3)), x.flatten(1))


def test_repeated_inputs():
    a, b = torch.randn(2, 3)
    assert_same(magneto.capture(lambda x, y: x - y)(a, a).graph_module(a, b), a - b)


def test_identity_of_inputs_is_guarded():
    f = lambda x, y: x * 2 if x is y else x - y
    a, b = torch.randn(2, 3)
    for example, other in (((a, a), (a, b)), ((a, b), (a, a))):
        gm, _ = magneto.capture(f)(*example)
        assert_same(gm(*example), f(*example))
        with pytest.raises(ValueError, match="the very tensor"):
            gm(*other)


@pytest.mark.parametrize(
    "options",
    [
        {"pre_dispatch": True},
        {"decomposition_table": {}},
        {"tracing_mode": "other"},
        {"tracing_mode": "fake", "dynamic_shapes": ({0: Dim.AUTO},)},
    ],
)
def test_contradictory_options_raise_at_once(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        magneto.capture(torch.sin, **options)
