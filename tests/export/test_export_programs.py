"""What a program holds, what it takes and gives, and what exporting leaves alone."""

import collections
import copy
import dataclasses
import math
import random
import re
import time

import pytest
import torch
from export_helpers import check_export, line_with, reloaded
from torch import nn
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.export import Dim

import magneto
from magneto import ExportError
from support import assert_same

OFFSET = torch.arange(4.0)
log = []


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.norm = nn.Linear(4, 4), nn.BatchNorm1d(4)
        self.register_buffer("calls", torch.zeros(()), persistent=False)
        self.register_buffer("average", torch.zeros(4))
        self.scale = torch.full((4,), 2.0)

    def forward(self, x):
        self.calls += 1
        before = self.average
        self.average = before * 0.9 + x.mean(0).detach()
        return self.norm(self.linear(x)) * self.scale + self.calls + before


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList([Block()])
        self.unused = nn.Parameter(torch.ones(1))

    def forward(self, x, extras, *, total):
        total.add_(1)
        log.append(self)
        self.latest = y = self.blocks[0](x) + extras["bias"][0] + OFFSET
        return nn.functional.dropout(y, 0.5)


def example():
    return (torch.randn(5, 4), {"bias": [torch.randn(4)]}), {"total": torch.zeros(())}


def test_the_signature_tells_inputs_apart_under_their_names():
    signature = magneto.export(Model(), *example()).run_decompositions().graph_signature
    assert {"unused", "blocks.0.linear.weight"} <= set(signature.parameters)
    assert set(signature.non_persistent_buffers) == {"blocks.0.calls"}
    assert set(signature.lifted_tensor_constants) == {"blocks.0.scale", "lifted_OFFSET"}
    assert signature.user_inputs == ("x", "extras_bias_0", "total")
    assert set(signature.user_inputs_to_mutate.values()) == {"total"}
    mutated = {name.removeprefix("blocks.0.") for name in signature.buffers_to_mutate.values()}
    assert mutated == {"calls", "average", *(f"norm.{name}" for name in Block().norm._buffers)}


def test_nodes_keep_their_lines_and_modules():
    graph = magneto.export(Model(), *example()).graph
    [node] = graph.find_nodes(op="call_function", target=torch.ops.aten.linear.default)
    assert "self.norm(self.linear(x))" in node.meta["stack_trace"]
    assert list(node.meta["nn_module_stack"].values()) == [
        ("", f"{__name__}.Model"),
        ("blocks.0", f"{__name__}.Block"),
        ("blocks.0.linear", "torch.nn.modules.linear.Linear"),
    ]


def test_exporting_changes_nothing_and_state_carries_over_between_calls():
    model, (args, kwargs) = Model(), example()
    twin, generator, average = copy.deepcopy(model), torch.get_rng_state(), model.blocks[0].average
    log.clear()
    program = magneto.export(model, args, kwargs)
    assert_same(dict(model.named_buffers()), dict(twin.named_buffers()))
    assert model.blocks[0].average is average and model.blocks[0].calls._version == 0
    assert (kwargs["total"], log, hasattr(model, "latest")) == (0, [], False)
    assert torch.equal(generator, torch.get_rng_state())
    module = reloaded(program).module()
    for _ in range(3):
        args, kwargs = example()
        seen = []
        for run in (module, twin):
            torch.manual_seed(1)
            seen.append((run(*args, **(own := copy.deepcopy(kwargs))), own))
        assert_same(*seen)


def test_a_failed_export_changes_nothing_either():
    def function(model, x):
        with torch.no_grad(), torch.autocast("cpu"):
            outside.calls += 1
            log.append(x)
            raise KeyError("its own")

    outside = Block()
    log.clear()
    with pytest.raises(KeyError, match="its own"):
        magneto.export(function, (Block(), torch.ones(2, 4)))
    assert (outside.calls, log) == (0, [])
    assert torch.is_grad_enabled() and not torch.is_autocast_enabled("cpu")


def test_the_code_sees_that_it_is_exported():
    def function(x):
        return x + torch.compiler.is_exporting() + 2 * torch.compiler.is_compiling()

    assert magneto.export(function, (torch.zeros(1),)).module()(torch.zeros(1)) == 3


Pair = collections.namedtuple("Pair", "left right")


@dataclasses.dataclass(frozen=True, slots=True)
class Batch:
    pair: Pair
    name: str


class Cache:
    def __init__(self, keys):
        self.keys, self.is_open = [keys], True


def test_objects_go_in_and_out_and_load_as_plain_containers():
    def function(batch, cache, layer):
        cache.keys[0] = torch.cat([cache.keys[0], layer(batch.pair.left)])
        return Batch(Pair(batch.pair.right * 2, None), batch.name), cache

    def inputs(size):
        pair = Pair(torch.randn(size, 2), torch.randn(size))
        return Batch(pair, "a"), Cache(torch.randn(size + 3, 2)), nn.Linear(2, 2)

    shapes = {"batch": {0: Dim("n")}, "cache": {"keys": [{0: Dim("past")}]}}
    program = magneto.export(function, inputs(3), dynamic_shapes=shapes)
    assert program.graph_signature.user_inputs[:2] == ("batch_pair_0", "batch_pair_1")
    batch, cache, layer = inputs(5)
    want = function(batch, copy.deepcopy(cache), layer)
    assert_same(program.module()(batch, cache, layer), want)
    plain = (
        {"pair": tuple(batch.pair), "name": "a"},
        {"keys": cache.keys},
        dict(layer.state_dict(keep_vars=True)),
    )
    got = reloaded(program).module()(*plain)
    assert_same(got, ({"pair": tuple(want[0].pair), "name": None}, {"keys": want[1].keys}))
    cache.is_open = False
    with pytest.raises(ValueError, match="cache.is_open: expected True.* but got False"):
        program.module()(batch, cache, layer)


def test_one_tensor_given_twice_is_two_inputs():
    x = torch.randn(3)
    check_export(lambda a, b: a - 2 * b, (x, x), others=[(x, torch.randn(3))])


def test_a_function_keeps_the_names_of_the_model_that_it_uses():
    net = nn.Sequential(nn.Linear(3, 3))
    program = check_export(lambda *xs: net(xs[0]) + xs[1], (torch.ones(3), torch.ones(3)))
    assert list(program.state_dict) == ["net.0.weight", "net.0.bias"]


def test_modes_custom_functions_checkpoints_and_cond():
    class Doubled(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return x * 2

    def function(x):
        with torch.no_grad():
            y = torch.utils.checkpoint.checkpoint(Doubled.apply, x, use_reentrant=False)
        with torch.autocast("cpu", torch.bfloat16):
            y = (y @ y.T).float()
        return torch.cond(
            x.sum() > 0, lambda t: (t + 1).flatten().view(t.shape[0], -1), lambda t: t - 1, (y,)
        )

    others = [(torch.ones(5, 3),), (-torch.ones(2, 3),)]
    check_export(function, (torch.ones(4, 3),), others=others, dynamic_shapes=[{0: Dim("n")}])


def test_unknown_calls_on_constants_and_unused_draws_are_harmless():
    def function(x):
        start, skips = time.time(), random.random()
        if x.requires_grad and skips < 0.5:
            return x, start
        return x * int(re.match(r"(\d+)x", "12x").group(1))

    state = random.getstate()
    program = magneto.export(function, (torch.ones(2),))
    assert random.getstate() == state
    assert program.module()(torch.ones(2)).tolist() == [12, 12]


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x * random.random(),
        lambda x: x + 1 if random.random() < 2 else x,
        lambda x: x.sin() + time.time(),
        lambda x: x + random.SystemRandom().random(),
        lambda x: x + __import__("numpy").random.rand(),
        lambda x: x + __import__("datetime").datetime.now().year,
        lambda x: [x for _ in range(x.long().sum())],
    ],
)
def test_what_changes_between_calls_is_never_frozen(function):
    with pytest.raises(ExportError, match=line_with(function, "lambda")):
        magneto.export(function, (torch.ones(2),))


def test_a_check_of_values_stays_in_the_program():
    def function(x):
        if x.isnan().any():
            raise ValueError("NaN")
        return x / x.max().item()

    program = check_export(function, (torch.rand(3),), others=[(torch.rand(3) * 5,)])
    with pytest.raises(RuntimeError, match="x.isnan"):
        reloaded(program).module()(torch.full((3,), torch.nan))


def test_python_state_that_a_program_cannot_keep_gives_a_warning():
    class Counting(nn.Module):
        calls = None

        def forward(self, x):
            self.calls += 1
            return x * self.calls

    model = Counting()
    model.calls = 0
    with pytest.warns(magneto.MagnetoWarning, match="changes .*calls"):
        magneto.export(model, (torch.ones(1),))
    assert model.calls == 0


@pytest.mark.parametrize("context", [lambda: torch.device("meta"), FakeTensorMode])
def test_a_model_that_has_no_memory(context):
    with context():
        model = nn.Sequential(nn.Linear(1 << 15, 1 << 15), nn.BatchNorm1d(1 << 15))
        x = torch.empty(4, 1 << 15)
    weight = model[0].weight
    program = magneto.export(model, (x,), dynamic_shapes=[{0: Dim("n")}])
    assert model[0].weight is weight is program.state_dict["0.weight"]
    [result] = program.graph.output_node().args[0]
    assert isinstance(result.meta["val"].shape[0], torch.SymInt)


@pytest.mark.filterwarnings("ignore:.*torch.jit")
@pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="this torch has no TorchScript")
def test_torchscript_is_refused():
    with pytest.raises(ExportError, match="the submodule 0 is TorchScript"):
        magneto.export(nn.Sequential(torch.jit.script(nn.ReLU())), (torch.ones(1),))


def test_a_compiled_model_exports_as_the_plain_one():
    model = nn.Linear(2, 2)
    program = magneto.export(magneto.compile(model), (x := torch.ones(2),))
    assert list(program.state_dict) == ["weight", "bias"]
    assert_same(program.module()(x), model(x))


@pytest.mark.parametrize(
    ("args", "options", "error", "message"),
    [
        (torch.ones(1), {}, TypeError, r"must be a tuple such as \(x,\)"),
        ((), {}, TypeError, "missing a required argument"),
        ((1,), {"examples": [(1,)]}, TypeError, "must be a pair"),
        ((1,), {"examples": [((2,), {})], "dynamic_shapes": {}}, ValueError, "not both"),
        ((1.0,), {"examples": [((2.0,), {})]}, ExportError, "disagree on x: 1.0 and 2.0"),
    ],
)
def test_bad_arguments(args, options, error, message):
    with pytest.raises(error, match=message):
        magneto.export(lambda x: x, args, **options)


def test_no_gradient_flows_through_a_stretch_that_had_none():
    class Clamped(nn.Linear):
        def forward(self, x):
            with torch.no_grad():
                self.weight.clamp_(-0.1, 0.1)
                scale = (x @ self.weight).abs().sum() / x.shape[0]
            with torch.autocast("cpu", torch.bfloat16):
                half = (x @ self.weight).view(x.shape[0] * 2)
            return super().forward(x) * scale, half.float()[: x.shape[0]]

    model = Clamped(2, 2)
    program = magneto.export(model, (torch.ones(3, 2),), dynamic_shapes=[{0: Dim("n")}])
    seen = []
    for module in (reloaded(program).module(), model):
        results = module(x := torch.arange(8.0).view(4, 2).requires_grad_())
        results[0].sum().backward()
        seen.append((results, x.grad, module.weight.grad, module.weight.detach()))
    assert_same(*seen)


def hooked_layer():
    layer = nn.Linear(4, 4)
    layer.register_forward_hook(lambda module, args, result: result * 2)
    layer.register_full_backward_hook(lambda *args: None)
    return layer


def assigning(x):
    y = x.clone()
    y[:, 0], y[x[:, 1] > 0], y[-1] = 1, 0, x.shape[0]
    return y, x.mul_(2)


IDIOMS = {
    "hooks": hooked_layer(),
    "assignments": assigning,
    "rounding": lambda x: x + math.ceil(len(x) / 2) + math.floor(len(x) * -0.3),
    "lists": lambda x: (x.topk(2).indices[0].tolist(), x.max(0)),
    "vmap": torch.vmap(lambda row: row @ row * row),
    "strides": lambda x: x.as_strided((x.shape[0], 2), (x.stride(0), 2)),
    "shapes": lambda x: torch.zeros(x.shape) + (x.shape[1:] == (4,)) + torch.tensor([len(x)]),
    "spectral norm": nn.utils.spectral_norm(nn.Linear(4, 4)),
}


@pytest.mark.parametrize("name", IDIOMS)
def test_idioms(name):
    if name == "vmap" and torch.__version__ < "2.13":
        pytest.skip("torch cannot save its own operators for vmap")
    others = [(torch.randn(size, 4),) for size in (1, 10)]
    check_export(IDIOMS[name], (torch.randn(3, 4),), others=others, dynamic_shapes=[{0: Dim("n")}])


def test_floats_and_bools_load_as_tensors():
    def function(x):
        return len(x) > 2, x.sum().item(), len(x) / 2, len(x)

    program = magneto.export(function, (torch.ones(3),), dynamic_shapes=[{0: Dim("n")}])
    assert_same(program.module()(torch.ones(2)), (False, 2.0, 1.0, 2))
    *tensors, size = reloaded(program).module()(torch.ones(2))
    assert ([each.item() for each in tensors], size) == ([False, 2.0, 1.0], 2)


def test_derivatives_are_refused():
    with pytest.raises(ExportError, match="takes derivatives"):
        magneto.export(torch.func.grad(lambda x: x.sin().sum()), (torch.ones(2),))


class Note:
    def __init__(self, value):
        self.value = value


@pytest.mark.parametrize(
    "function",
    [
        lambda x: Note(x.sum().item()),
        lambda x: Note([x.shape]),
        lambda x: Note(random.random()),
        lambda x: collections.deque([x + 1]),
        lambda x: (lambda y: lambda: y)(x + 1),
    ],
)
def test_a_result_that_would_be_frozen_is_refused(function):
    with pytest.raises(ExportError, match="that varies inside a"):
        magneto.export(function, (torch.ones(2),), dynamic_shapes=[{0: Dim("n")}])


def test_state_is_kept_warned_of_or_refused():
    class Stateful(nn.Module):
        def __init__(self, kind):
            super().__init__()
            self.register_buffer("latest", torch.zeros(2))
            self.kind, self.first, self.held = kind, None, {"total": torch.zeros(2)}

        def forward(self, x):
            self.latest = x * 2
            if self.kind == "first" and self.first is None:
                self.first = x
            if self.kind == "total":
                self.held["total"] = self.held["total"] + x
            return x + 1

    module = reloaded(magneto.export(Stateful("buffer"), (torch.ones(2),))).module()
    module(torch.full((2,), 3.0))
    assert module.latest.tolist() == [6, 6]
    with pytest.warns(magneto.MagnetoWarning, match="reads and changes .*first"):
        magneto.export(Stateful("first"), (torch.ones(2),))
    with pytest.raises(ExportError, match="total.* and replaces it"):
        magneto.export(Stateful("total"), (torch.ones(2),))


def test_a_constant_argument_that_has_changed_is_refused():
    def function(x, note, layers, parts):
        return layers(x) * note.value + next(iter(parts.values()))

    x, note, layers = torch.ones(2), Note(2), nn.Sequential(nn.ReLU())
    parts = {"a": x, "b": -x}
    program = magneto.export(function, (x, note, layers, parts))
    assert program.module()(x, Note(2), nn.Sequential(nn.ReLU()), parts).tolist() == [3, 3]
    note.value = 3
    for name, args in {
        "note": (note, layers, parts),
        "layers": (Note(2), nn.Sequential(nn.Tanh()), parts),
        "parts": (Note(2), layers, {"b": -x, "a": x}),
    }.items():
        with pytest.raises(ValueError, match=f"Wrong input for {name}"):
            program.module()(x, *args)
    with pytest.raises(AssertionError, match="note: expected None"):
        reloaded(program).module()(x, 3, {}, parts)


def test_an_attribute_that_is_returned_and_replaced_carries_over():
    class Delay(nn.Module):
        def __init__(self):
            super().__init__()
            self.previous = torch.zeros(2)

        def forward(self, x):
            previous, self.previous = self.previous, x * 2
            return previous

    module = magneto.export(Delay(), (torch.ones(2),)).module()
    assert [module(torch.full((2,), value)).tolist() for value in (1.0, 2.0)] == [[0, 0], [2, 2]]


@pytest.mark.parametrize("record", [magneto.export, lambda f, args: magneto.capture(f)(*args)])
def test_a_refusal_under_autocast_leaves_no_block_open(record):
    def function(x):
        with torch.autocast("cpu"):
            y = x @ x
            return y + 1 if y.nonzero().shape[0] > 2 else y

    with pytest.raises(ExportError):
        record(function, (torch.ones(2, 2),))
    assert not torch.is_autocast_enabled("cpu")
    torch.autocast_increment_nesting()
    assert torch.autocast_decrement_nesting() == 0
