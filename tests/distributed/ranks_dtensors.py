"""Scenarios for DTensors. Each runs on both ranks."""

import functools

import pytest
import torch
import torch.distributed as dist
from rank_helpers import WIDTH, Nudge, Stack, assert_alike, batch, opened, train, twins
from ranks_collectives import STEPS, collectives_made, compare
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.experimental import implicit_replication
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    RowwiseParallel,
    SequenceParallel,
    loss_parallel,
    parallelize_module,
)

import magneto
from support import CountingBackend


@functools.cache
def mesh():
    return init_device_mesh("cpu", (2,), mesh_dim_names=("tp",))


def spread(step, placement, *shape):
    whole = batch(step, *(shape or (4, 6)), shared=True)
    return distribute_tensor(whole, mesh(), [placement], src_data_rank=None)


def operations_and_conversions(backend):
    def compute(a, b, local):
        product = (a @ b.t()).relu()
        own = DTensor.from_local(local * 2, a.device_mesh, [Partial()])
        total = own.redistribute(placements=[Shard(1)]) + a
        count = DTensor.from_local(torch.tensor(1.0), a.device_mesh, [Partial()]).full_tensor()
        kind = [each.dim if each.is_shard() else None for each in total.placements]
        is_sharded = isinstance(a.placements[0], Shard) and a.placements != (Replicate(),)
        whole = product.full_tensor() * count * a.device_mesh["tp"].size()
        return product, total.to_local(), whole, kind, is_sharded, total.shape

    arguments = lambda step: (spread(step, Shard(0)), spread(step + 9, Shard(0)), batch(step, 4, 6))
    counter = compare(compute, backend, arguments)
    assert (len(counter.graphs), counter.runs) == (1, STEPS - 2)


def guards_on_placements_and_local_tensors():
    counter = CountingBackend("aot_eager")
    function = lambda x: (x.sum(0) * 2).full_tensor()
    compiled = magneto.compile(function, backend=counter, fullgraph=True)
    turned = DTensor.from_local(
        batch(0, 6, 2).t(), mesh(), [Shard(0)], shape=torch.Size([4, 6]), stride=(6, 1)
    )
    other_mesh = distribute_tensor(torch.ones(4, 6), init_device_mesh("cpu", (1, 2)))
    kinds = [spread(0, each) for each in (Shard(0), Shard(1), Replicate())] + [turned, other_mesh]
    for x in kinds * 2:
        assert_alike(compiled(x), function(x))
    assert magneto.stats(compiled).recordings == len(counter.graphs) == counter.runs == len(kinds)


def gradients(backend):
    """The same operand is gathered twice, which a compiler would do once."""

    def loss_of(x, weight):
        first, second = (x.redistribute(placements=[Replicate()]) for _ in range(2))
        return ((first @ weight).tanh() * (second @ weight)).sum().full_tensor()

    def arguments(step):
        return [spread(step, Shard(0)).requires_grad_(), spread(9, Shard(1), 6, 4).requires_grad_()]

    after = lambda loss, *args: torch.autograd.grad(loss, args)
    assert compare(loss_of, backend, arguments, after).runs == STEPS - 2


def gradients_of_a_dtensor_result(backend):
    """Its gradient arrives with placements that the compiled backward was not made for."""
    nudge, counter = Nudge(), CountingBackend(backend)

    def project(x, weight):
        nudge.read()
        return (x @ weight).tanh()

    compiled = magneto.compile(project, backend=counter, fullgraph=True)
    for step in range(STEPS):
        nudge.at(step)
        found = []
        for call in (compiled, project):
            args = (
                spread(step, Shard(0)).requires_grad_(),
                spread(9, Replicate(), 6, 4).requires_grad_(),
            )
            seed = DTensor.from_local(batch(step, 4, 4), mesh(), [Partial()])
            found.append([g.full_tensor() for g in torch.autograd.grad(call(*args), args, seed)])
        assert_alike(*found)
    assert (magneto.stats(compiled).recordings, counter.runs) == (2, STEPS - 2)


def writes_and_aliases(backend):
    def update(x, y):
        x.mul_(2)
        y.to_local().add_(1)
        return x + y

    with torch.no_grad():
        arguments = lambda step: [spread(step, Shard(0)), spread(step + 9, Shard(0))]
        assert compare(update, backend, arguments).runs == STEPS - 2
        compiled = magneto.compile(update, backend=backend, fullgraph=True)
        for shares in (False, False, True, True):
            found = []
            for call in (compiled, update):
                x, y = arguments(0)
                y = DTensor.from_local(x.to_local(), mesh(), [Shard(0)]) if shares else y
                found.append((call(x, y), x, y))
            assert_alike(*found)


def numbers_and_unused_results(backend):
    def report(x):
        x.full_tensor()
        return x.sum().full_tensor().item()

    assert compare(report, backend, lambda step: [spread(step, Shard(0))]).runs == STEPS - 2
    function = lambda x: (x * 2).sum().item() + x.to_local().sum()
    compiled = magneto.compile(function, backend=backend)
    for step in range(3):
        assert_alike(compiled(spread(step, Shard(0))), function(spread(step, Shard(0))))
    assert (magneto.stats(compiled).recordings, magneto.stats(compiled).graph_breaks) == (1, 1)


class Language(Stack):
    def __init__(self):
        super().__init__(2)
        self.embed, self.norm = nn.Embedding(10, WIDTH), nn.LayerNorm(WIDTH)
        self.head = nn.Linear(WIDTH, 10)

    def forward(self, tokens):
        return self.head(self.norm(super().forward(self.embed(tokens))))


def in_parallel(model):
    plan = {
        "embed": RowwiseParallel(input_layouts=Replicate(), output_layouts=Shard(1)),
        "blocks.*.up": ColwiseParallel(input_layouts=Shard(1)),
        "blocks.*.down": RowwiseParallel(output_layouts=Shard(1)),
        "norm": SequenceParallel(),
        "head": ColwiseParallel(input_layouts=Shard(1), output_layouts=Replicate()),
    }
    return parallelize_module(model, mesh(), plan)


def tensor_parallel_model(backend):
    plain, model = map(in_parallel, twins(Language))
    counter, nudge = CountingBackend(backend), Nudge()
    model.register_forward_pre_hook(nudge.read)
    compiled = magneto.compile(model, backend=counter, fullgraph=True)
    tokens = [(batch(step, 3, 4, shared=True) * 9).long() % 10 for step in range(STEPS)]
    nudging = (nudge.at(step) or each for step, each in enumerate(tokens))
    assert_alike(train(compiled, nudging), train(plain, tokens))
    assert (magneto.stats(compiled).recordings, counter.runs) == (2, STEPS - 2)


def switches_of_the_dispatcher():
    def run(logits, targets):
        with loss_parallel():
            loss = nn.functional.cross_entropy(logits * 2, targets)
            loss.backward()
        with implicit_replication():
            shifted = logits.detach() + torch.ones(6)
        return loss.full_tensor(), logits.grad.full_tensor(), shifted, shifted._local_tensor + 1

    compiled, targets = magneto.compile(run, backend="aot_eager"), torch.tensor([0, 1, 5, 3])
    for step in range(3):
        found = [call(spread(step, Shard(1)).requires_grad_(), targets) for call in (compiled, run)]
        assert_alike(*found)
    assert magneto.stats(compiled).recordings == 1 and magneto.stats(compiled).graph_runs >= 6


def one_rank_past_the_limit(backend, result):
    """Rank 1 runs a call natively while rank 0 runs the compiled forward and backward."""

    def project(x, up, down, scale):
        hidden = (x.redistribute(placements=[Replicate()]) @ up).tanh() * scale[0]
        output = (hidden @ down).redistribute(placements=[Shard(0)])
        return output.to_local() if result == "local" else output

    def observe(call, step):
        shapes = [(Shard(0), 4, 6), (Shard(1), 6, 4), (Shard(0), 4, 6)]
        args = [spread(step + at, *each).requires_grad_() for at, each in enumerate(shapes)]
        scale = [2.0] if (step, dist.get_rank()) == (2, 1) else (2.0,)
        before = collectives_made()
        found = torch.autograd.grad(call(*args, scale).square().sum(), args)
        return opened(found), collectives_made() - before

    counter = CountingBackend(backend)
    compiled = magneto.compile(project, backend=counter)
    with magneto.config.patch(recompile_limit=1):
        for step in range(4):
            assert_alike(observe(compiled, step), observe(project, step))
    counts, native = magneto.stats(compiled), dist.get_rank()
    assert (counts.recordings, counts.native_calls, counter.runs) == (1, native, 3 - native)


def a_native_call_does_not_move_the_gradient_of_a_result(backend):
    """Both ranks pass the limit together here. If one did so alone, the other would wait."""
    compiled = magneto.compile(lambda x, scale: x * scale[0], backend=backend)

    def collectives_in_backward(scale):
        x = spread(0, Replicate()).requires_grad_()
        seed = DTensor.from_local(batch(0, 4, 6), mesh(), [Partial()])
        before = collectives_made()
        (found,) = torch.autograd.grad(compiled(x, scale), x, seed)
        made = collectives_made() - before
        assert_alike(found.full_tensor(), seed.full_tensor() * 2)
        return made

    with magneto.config.patch(recompile_limit=1), pytest.warns(match="recorded too often"):
        made = [collectives_in_backward(scale) for scale in [(2.0,), (2.0,), [2.0]]]
    assert made == ([0, 0, 0] if backend == "eager" else [1, 1, 0])
    counts = magneto.stats(compiled)
    assert (counts.recordings, counts.graph_runs, counts.native_calls) == (1, 1, 1)
