"""A checkpoint is a subgraph, which saves memory and gives eager's gradients."""

import collections
import dataclasses
from functools import partial

import pytest
import torch
from checkpoint_helpers import BACKENDS, INDUCTOR, check_training, memory_of, trained
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import (
    CheckpointPolicy,
    checkpoint,
    checkpoint_sequential,
    create_selective_checkpoint_contexts,
)

import magneto
from magneto._tiers import Tiers
from support import assert_same

SLOW_BACKENDS = ["eager", pytest.param("aot_eager", marks=pytest.mark.slow), INDUCTOR]
BLOCK = nn.Sequential(nn.Linear(8, 8), nn.Dropout(0.5), nn.Tanh(), nn.Linear(8, 8), nn.ReLU(True))
ATTENTION = nn.TransformerEncoderLayer(8, 2, 16, dropout=0.25)
PARAMETERS = [*BLOCK.parameters(), *ATTENTION.parameters()]
MATMULS = [torch.ops.aten.addmm.default]
Pair = collections.namedtuple("Pair", "first second")
recomputed = partial(checkpoint, use_reentrant=False)
reentrant = partial(checkpoint, use_reentrant=True)


@dataclasses.dataclass
class Features:
    hidden: torch.Tensor
    extras: list


class Swish(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x * x.sigmoid()

    @staticmethod
    def backward(ctx, gradient):
        return gradient * ctx.saved_tensors[0].sigmoid()  # not the derivative, to show that it ran


def partly_frozen(x):
    with torch.no_grad():
        gate = BLOCK[0](x).sigmoid()
    return BLOCK(x) * gate


def closing_over_a_result(x):
    shift = x.cos()
    return recomputed(lambda a, *, scale: BLOCK(a + shift) * scale, x, scale=2)


def under_autocast(x):
    with torch.autocast("cpu", torch.bfloat16):
        return recomputed(lambda a: F.dropout(a.sin() @ torch.eye(8)), x).sum(dtype=torch.float32)


def reentrant_under_autocast(x):
    with torch.autocast("cpu", torch.bfloat16):
        return reentrant(BLOCK[0], x).float()


def opening_autocast(x):
    with torch.autocast("cpu", torch.bfloat16):
        return (x.sin() @ torch.eye(8)).float().sin()


def saving_matmuls(context, operator, *args, **kwargs):
    return CheckpointPolicy.MUST_SAVE if operator in MATMULS else CheckpointPolicy.PREFER_RECOMPUTE


def selectively(policy, function, x):
    return recomputed(function, x, context_fn=partial(create_selective_checkpoint_contexts, policy))


def with_a_number(x):
    y, total = recomputed(lambda a: (BLOCK(a), a.sum().item()), x)
    return y * total


COMMON = {
    "dropout": lambda x: recomputed(BLOCK, x * 2) + x,
    "reentrant": lambda x: reentrant(BLOCK, x * 2) + x,
    "nested": lambda x: recomputed(lambda a: recomputed(BLOCK, BLOCK(a)).sin(), x),
    "selective": lambda x: selectively(saving_matmuls, BLOCK[:3], x),
}
OTHERS = {
    "keywords_and_closures": closing_over_a_result,
    "twice": lambda x: recomputed(BLOCK, F.dropout(recomputed(BLOCK, x))),
    "in_segments": lambda x: checkpoint_sequential([BLOCK] * 5, 2, x, use_reentrant=False),
    "in_reentrant_segments": lambda x: checkpoint_sequential(BLOCK, 2, x, True),
    "attention": lambda x: recomputed(ATTENTION, x[:, None]),
    "containers": lambda x: recomputed(lambda d: {"y": [BLOCK(d["x"]), (d["x"], 3)]}, {"x": x}),
    "named_tuple": lambda x: recomputed(lambda a: Pair(BLOCK(a), a.argmax()), x),
    "torchs_tuple": lambda x: recomputed(lambda a: BLOCK(a).max(0), x),
    "dataclass": lambda x: recomputed(lambda a: Features(BLOCK(a), [a.sin(), None]), x),
    "reentrant_tuple": lambda x: reentrant(lambda a, b, c: (BLOCK(a) * c, b, c), x, x * 2, 3),
    "no_grad_inside": lambda x: recomputed(partly_frozen, x),
    "no_grad_inside_reentrant": lambda x: reentrant(partly_frozen, x),
    "inside_reentrant": lambda x: reentrant(lambda a: recomputed(BLOCK, a.sin()).cos(), x),
    "custom_function": lambda x: recomputed(lambda a: Swish.apply(BLOCK(a)), x),
    "custom_function_in_reentrant": lambda x: reentrant(lambda a: Swish.apply(BLOCK(a)), x),
    "vmap_inside": lambda x: recomputed(torch.vmap(lambda row: row.outer(row).sin()), x),
    "frozen_input": lambda x: recomputed(BLOCK, x.detach()),
    "no_history": lambda x: recomputed(torch.sin, x.detach()) * x,
    "result_is_written": lambda x: recomputed(lambda a: a.sin() * 2, x).add_(1),
    "autocast": under_autocast,
    "autocast_inside": lambda x: recomputed(opening_autocast, x),
    "reentrant_under_autocast": reentrant_under_autocast,
    "operator_list": lambda x: selectively(MATMULS, BLOCK[:3], x),
    "number": with_a_number,
    "mask": lambda x: recomputed(lambda a: a[a > 0].sin().sum(), x),
    "options": lambda x: recomputed(
        torch.sin, x, preserve_rng_state=False, determinism_check="none", early_stop=False
    ),
}


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("name", COMMON)
def test_gradients_and_draws_are_eagers(name, backend):
    counter = check_training(COMMON[name], PARAMETERS, backend, fullgraph=True)
    assert len(counter.graphs[0].graph.find_nodes(op="get_attr")) == 1


@pytest.mark.parametrize("backend", SLOW_BACKENDS)
@pytest.mark.parametrize("name", OTHERS)
def test_forms_of_checkpoint(name, backend):
    from torch._inductor import config

    with config.patch(emulate_precision_casts="autocast" in name):  # to round as eager does
        check_training(OTHERS[name], PARAMETERS, backend, fullgraph=True)


@pytest.mark.parametrize("backend", SLOW_BACKENDS)
@pytest.mark.parametrize("call", [recomputed, reentrant], ids=["recomputed", "reentrant"])
def test_sizes_may_vary(call, backend):
    def function(x):
        y = call(lambda a: BLOCK(a).view(len(a) * 2, -1), x)
        return y.sum(0) / y.shape[0]

    check_training(function, PARAMETERS, backend, (4, 5, 6, 9), recordings=2, fullgraph=True)


@pytest.mark.parametrize("backend", ["eager", "aot_eager"])
def test_marked_sizes(backend):
    def function(x):
        return recomputed(torch.vmap(lambda row: row.outer(row).sin()), x).flatten(0, 1)

    compiled = magneto.compile(function, backend=backend, fullgraph=True)
    for size in (3, 4, 5):
        x = torch.randn(size, 8, requires_grad=True)
        magneto.mark_dynamic(x, 0)
        got, want = (torch.autograd.grad(f(x).sum(), x) for f in (compiled, function))
        assert_same(got, want)
    assert magneto.stats(compiled).graph_runs == 2


def test_a_checkpoint_that_the_loss_does_not_use_gives_no_gradients():
    used, unused = nn.Linear(8, 8), nn.Linear(8, 8)
    compiled = magneto.compile(lambda x: (used(x), recomputed(unused, x)), backend="aot_eager")
    for x in torch.randn(2, 4, 8):
        compiled(x)[0].sum().backward()
    assert (unused.weight.grad, magneto.stats(compiled).graph_runs) == (None, 1)


def test_an_unused_result_of_a_checkpoint_gives_no_gradients():
    used, unused = nn.Linear(8, 8), nn.Linear(8, 8)
    function = partial(recomputed, lambda x: (used(x), unused(x)))
    compiled = magneto.compile(function, backend="aot_eager")
    for x in torch.randn(2, 4, 8):
        compiled(x)[0].sum().backward()
    assert (unused.weight.grad, magneto.stats(compiled).graph_runs) == (None, 1)


def stepping(function):
    def step(x):
        loss = function(x).square().sum()
        loss.backward()
        return loss.detach()

    return step


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("name", COMMON)
def test_the_backward_may_be_in_the_same_graph(name, backend):
    check_training(stepping(COMMON[name]), PARAMETERS, backend, fullgraph=True)


ROWS, WIDTH, BLOCKS, LAYERS = 512, 32, 4, 4
ACTIVATION = ROWS * WIDTH * 4  # bytes


def deep_model(call):
    def block():
        parts = [(nn.Linear(WIDTH, WIDTH), nn.Tanh()) for _ in range(LAYERS)]
        return nn.Sequential(nn.Dropout(0.1), *(layer for part in parts for layer in part))

    blocks = [block() for _ in range(BLOCKS)]

    def model(x):
        for each in blocks:
            x = call(each, x)
        return x

    model.zero_grad = nn.ModuleList(blocks).zero_grad
    return model


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(
    "call",
    [recomputed, pytest.param(reentrant, marks=pytest.mark.slow)],
    ids=["recomputed", "reentrant"],
)
def test_only_the_inputs_of_blocks_are_kept(call, backend):
    x = torch.randn(ROWS, WIDTH, requires_grad=True)
    _, plain, _ = memory_of(lambda: deep_model(lambda block, x: block(x))(x))
    assert plain > BLOCKS * LAYERS * ACTIVATION
    compiled = magneto.compile(deep_model(call), backend=backend, fullgraph=True)
    for _ in range(2):  # while recording, and on replay
        _, kept, _ = memory_of(lambda: compiled(x))
        assert BLOCKS * ACTIVATION <= kept < (BLOCKS + 1.5) * ACTIVATION
    assert magneto.stats(compiled).graph_runs == 1


def test_tier_1_keeps_only_the_inputs_of_blocks(monkeypatch):
    monkeypatch.delenv("MAGNETO_BACKGROUND")
    monkeypatch.setattr(Tiers, "_request", lambda *args: None)  # so no kernels ever come
    model, x = deep_model(recomputed), torch.randn(ROWS, WIDTH)
    compiled = magneto.compile(model, fullgraph=True)
    for _ in range(2):
        assert_same(trained(compiled, [], x), trained(model, [], x))
    x.requires_grad_()
    assert memory_of(lambda: compiled(x))[1] < (BLOCKS + 1.5) * ACTIVATION
    assert magneto.stats(compiled).graph_runs == 2


@pytest.mark.parametrize("backend", SLOW_BACKENDS)
def test_a_selective_checkpoint_keeps_what_its_policy_saves(backend):
    model = deep_model(partial(selectively, saving_matmuls))
    compiled = magneto.compile(model, backend=backend, fullgraph=True)
    x = torch.randn(ROWS, WIDTH, requires_grad=True)
    for _ in range(2):
        assert memory_of(lambda: compiled(x))[1] > BLOCKS * LAYERS * ACTIVATION


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_backward_in_the_same_graph_computes_again(backend):
    x, peaks = torch.randn(ROWS, WIDTH), []
    for call in (recomputed, lambda block, x: block(x)):
        model = deep_model(call)
        compiled = magneto.compile(stepping(model), backend=backend, fullgraph=True)
        compiled(x)
        model.zero_grad()
        peaks.append(memory_of(partial(compiled, x))[2])
        assert magneto.stats(compiled).graph_runs == 1
    assert peaks[0] < peaks[1] - 6 * ACTIVATION


@pytest.mark.parametrize("backend", SLOW_BACKENDS)
@pytest.mark.parametrize("use_reentrant", [False, True])
def test_a_hugging_face_model(use_reentrant, backend):
    transformers = pytest.importorskip("transformers")
    config = transformers.GPT2Config(vocab_size=16, n_embd=8, n_layer=2, n_head=2, n_positions=8)
    model = transformers.GPT2LMHeadModel(config).train()
    model.gradient_checkpointing_enable({"use_reentrant": use_reentrant})
    tokens = torch.randint(16, (2, 8))

    def loss(x):
        return model(tokens, labels=tokens, use_cache=False).loss

    trained(loss, [], torch.zeros(1))  # the library logs on its first call
    counter = check_training(loss, list(model.parameters()), backend, fullgraph=True)
    assert len(counter.graphs[0].graph.find_nodes(op="get_attr")) == 2


@pytest.mark.gpu
@pytest.mark.parametrize("backend", ["eager", "inductor"])
@pytest.mark.parametrize("holds_backward", [False, True])
def test_dropout_is_replayed_on_a_gpu(holds_backward, backend):
    block = nn.Sequential(nn.Linear(8, 8), nn.Dropout(0.5), nn.Linear(8, 8), nn.Tanh()).cuda()
    function = partial(recomputed, block)
    function = stepping(function) if holds_backward else function
    compiled = magneto.compile(function, backend=backend, fullgraph=True)
    for x in torch.randn(6, 4, 8, device="cuda"):
        got, want = (trained(f, list(block.parameters()), x) for f in (compiled, function))
        assert_same(got, want, loose=True)
    assert magneto.stats(compiled).graph_runs == 5
