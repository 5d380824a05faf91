"""Scenarios for `fully_shard`. Each runs on both ranks."""

import torch
import torch.distributed as dist
from rank_helpers import WIDTH, Stack, assert_alike, batch, train, twins
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import magneto
from support import CountingBackend

DEPTH = 6


class Headed(Stack):
    def __init__(self):
        super().__init__(DEPTH)
        self.first, self.head = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, 3)

    def forward(self, x):
        return self.head(super().forward(self.first(x))).tanh()


def shard(model, **options):
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    for block in model.blocks:
        fully_shard(block, mesh=mesh, **options)
    return fully_shard(model, mesh=mesh, **options)


def whole_model(inner):
    plain, model = map(shard, twins(Headed))
    backend, batches = CountingBackend(inner), [batch(step) for step in range(5)]
    compiled = magneto.compile(model, backend=backend)
    assert_alike(train(compiled, batches), train(plain, batches))
    counts = magneto.stats(compiled)
    assert (counts.recordings, len(backend.graphs)) == (1, 3)
    assert backend.runs == 5 * (DEPTH + 2) - 3  # the first call replays all its layers but one


def each_layer(order):
    plain, model = twins(Headed)
    backend, batches = CountingBackend("aot_eager"), [batch(step) for step in range(4)]
    if order == "shard_first":
        shard(model)
    for index, block in enumerate(model.blocks):
        if order == "forward_only":
            block.forward = magneto.compile(block.forward, backend=backend, fullgraph=True)
        else:
            model.blocks[index] = magneto.compile(block, backend=backend)
    if order != "shard_first":
        shard(model)
    assert_alike(train(model, batches), train(shard(plain), batches))
    counts = magneto.stats()
    assert (counts.recordings, len(backend.graphs), backend.runs) == (1, 1, 4 * DEPTH - 1)


def whole_step_with_different_shapes():
    def make_step(model):
        optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)

        def step(x):
            loss = model(x).float().square().mean()
            loss.backward()
            norm = nn.utils.clip_grad_norm_(model.parameters(), 0.1)
            optimizer.step()
            optimizer.zero_grad()
            return loss.detach(), norm.full_tensor()

        return step

    plain, model = (shard(each, reshard_after_forward=False) for each in twins(Headed))
    backend = CountingBackend("aot_eager")
    eager, compiled = make_step(plain), magneto.compile(make_step(model), backend=backend)
    for step, rows in enumerate([[3, 3, 3, 4, 5, 6], [2, 2, 2, 2, 3, 7]][dist.get_rank()]):
        before, runs = magneto.stats(compiled).recordings, backend.runs
        x = batch(step, rows, WIDTH)
        assert_alike(compiled(x), eager(x))
    assert_alike(model.state_dict(), plain.state_dict())
    assert magneto.stats(compiled).recordings == before and backend.runs - runs >= DEPTH + 2


def mixed_precision_and_evaluation():
    policy = MixedPrecisionPolicy(param_dtype=torch.bfloat16, reduce_dtype=torch.float32)
    plain, model = (shard(each, mp_policy=policy) for each in twins(Headed))
    compiled, batches = magneto.compile(model, backend="eager"), [batch(s) for s in range(3)]
    assert_alike(train(compiled, batches), train(plain, batches))
    with torch.no_grad():
        for x in batches:
            assert_alike(compiled(x), plain(x))
    counts = magneto.stats(compiled)
    assert (counts.recordings, counts.graph_runs) == (2, 6 * (DEPTH + 2) - 2 * 3)


def other_hooks():
    def hooked():
        model, seen = Headed(), []
        first, second, third, *rest = model.blocks
        mesh = init_device_mesh("cpu", (dist.get_world_size(),))
        for modules in (first, second, third, rest, model):
            fully_shard(modules, mesh=mesh)
        first.register_forward_pre_hook(lambda module, args: args[0] * 2)
        first.register_forward_hook(lambda module, args, result: result + args[0])
        second.register_forward_hook(lambda *given: seen.append(len(given)), with_kwargs=True)
        third.register_forward_hook(lambda *given: seen.append(given[2].sum()), always_call=True)
        return model, seen

    (plain, expected), (model, seen) = twins(hooked)
    compiled, batches = magneto.compile(model, backend="aot_eager"), [batch(s) for s in range(3)]
    assert_alike([train(compiled, batches), seen], [train(plain, batches), expected])
    counts = magneto.stats(compiled)
    assert counts.recordings == 1 and counts.graph_runs >= 2 * (DEPTH + 2) and len(seen) == 6


def with_tensor_parallelism_and_checkpoints():
    mesh = init_device_mesh("cpu", (1, 2), mesh_dim_names=("data", "tensor"))

    def make():
        plan = {"blocks.[01].up": ColwiseParallel(), "blocks.[01].down": RowwiseParallel()}
        model = parallelize_module(Stack(3), mesh["tensor"], plan)
        model.blocks[1] = checkpoint_wrapper(model.blocks[1])
        for module in (*model.blocks, model):
            fully_shard(module, mesh=mesh["data"])
        return model

    (plain, model), backend = twins(make), CountingBackend("aot_eager")
    batches = [batch(step, shared=True) for step in range(5)]
    compiled = magneto.compile(model, backend=backend)
    assert_alike(train(compiled, batches), train(plain, batches))
    # The middle block communicates inside its checkpoint, and so runs natively.
    assert magneto.stats(compiled).recordings == 2 and backend.runs >= 2 * 3
