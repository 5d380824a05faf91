"""Scenarios for DistributedDataParallel. Each runs on both ranks."""

import contextlib

import pytest
import torch
import torch.distributed as dist
from rank_helpers import BLOCK_MB, WIDTH, Block, Stack, assert_alike, batch, train, twins
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks
from torch.distributed.algorithms.join import Join
from torch.nn.parallel import DistributedDataParallel as DDP

import magneto
from support import CountingBackend


def wrap(model, order, backend, dynamic=None, **options):
    """The model to call, and the compiled callable in it."""
    options = {"bucket_cap_mb": BLOCK_MB} | options
    if order == "outside":
        compiled = magneto.compile(DDP(model, **options), backend=backend, dynamic=dynamic)
        return compiled, compiled
    compiled = magneto.compile(model, backend=backend, dynamic=dynamic, fullgraph=True)
    return DDP(compiled, **options), compiled


def compare(make, batches=None, order="outside", inner="aot_eager", loss_of=None, **options):
    """Trains with and without Magneto. Gives the backend and the counts."""
    batches = batches or [batch(step) for step in range(4)]
    plain, model = twins(make)
    backend, loss = CountingBackend(inner), [loss_of] if loss_of else []
    wrapped, compiled = wrap(model, order, backend, **options)
    options.pop("dynamic", None)
    want = train(DDP(plain, **{"bucket_cap_mb": BLOCK_MB} | options), batches, *loss)
    assert_alike(train(wrapped, batches, *loss), want)
    assert backend.runs
    return backend, magneto.stats(compiled)


def matches_eager(order):
    backend, counts = compare(Stack, order=order)
    assert (counts.recordings, counts.graphs, counts.graph_runs) == (1, 1, 3)
    assert counts.graph_breaks == (2 if order == "outside" else 0)
    # Four pieces on two calls. All but the first, whose input needs no gradient, are alike.
    assert (backend.runs, len(backend.graphs)) == (8, 2)


def reduces_before_the_backward_ends(order, inner):
    events = []

    def note_reduction(state, bucket):
        events.append("reduce")
        return default_hooks.allreduce_hook(None, bucket)

    def noting_backend(gm, example_inputs):
        compiled = magneto.lookup_backend(inner)(gm, example_inputs)

        def run(*args):
            results = compiled(*args)
            assert results[0].grad_fn.name() == "CompiledFunctionBackward"
            results[0].grad_fn.register_prehook(lambda gradients: events.append("backward"))
            return results

        return run

    wrapped, _ = wrap(Stack(), order, noting_backend)
    wrapped.register_comm_hook(None, note_reduction)
    for step in range(3):
        events.clear()
        wrapped(batch(step)).sum().backward()
    assert events == ["backward", "reduce"] * 4


def built_in_backend(name):
    plain, model = twins(Stack)
    batches = [batch(step, 4 + step // 3, WIDTH) for step in range(7)]
    wrapped, compiled = wrap(model, "outside", name)
    assert_alike(train(wrapped, batches), train(DDP(plain, bucket_cap_mb=BLOCK_MB), batches))
    assert (magneto.stats(compiled).recordings, magneto.stats(compiled).graph_runs) == (2, 5)
    output = wrapped(batches[-1])
    node, pieces = output.grad_fn, 0
    while node is not None and node.name() == "CompiledFunctionBackward":
        pieces += 1
        earlier = (each for each, _ in node.next_functions if each and each.next_functions)
        node = next(earlier, None)
    assert pieces == (0 if name == "eager" else 4)


def small_model_is_one_graph():
    backend, _ = compare(Stack, bucket_cap_mb=None)
    assert (backend.runs, len(backend.graphs)) == (3, 1)


def used_with_and_without_a_wrapper():
    backend = CountingBackend("aot_eager")
    compiled = magneto.compile(Stack(), backend=backend)
    for _ in range(2):
        compiled(batch(0))
    assert backend.runs == 1
    wrapped = DDP(compiled, bucket_cap_mb=BLOCK_MB)
    for _ in range(2):
        wrapped(batch(0)).sum().backward()
    assert (backend.runs, magneto.stats(compiled).recordings) == (5, 1)


def whole_step_with_accumulation():
    def make_step(model):
        optimizer = torch.optim.SGD(model.parameters(), lr=0.05)

        def step(first, second):
            with model.no_sync():
                model(first).square().mean().backward()
            loss = model(second).square().mean()
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            return loss.detach()

        return step

    plain, model = (DDP(each, bucket_cap_mb=BLOCK_MB) for each in twins(Stack))
    backend = CountingBackend("aot_eager")
    eager, compiled = make_step(plain), magneto.compile(make_step(model), backend=backend)
    for step in range(4):
        runs, given = backend.runs, (batch(step), batch(step + 10))
        assert_alike(compiled(*given), eager(*given))
    assert_alike(model.state_dict(), plain.state_dict())
    assert backend.runs - runs >= 8 and magneto.stats(compiled).recordings == 1


class Normalised(nn.Module):
    """Buffers, and writes and aliases that reach across any cut."""

    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList(Block() for _ in range(3))
        self.norm = nn.BatchNorm1d(WIDTH)
        self.register_buffer("total", torch.zeros(WIDTH))

    def forward(self, x):
        tally = torch.zeros(2, WIDTH)
        row, early = tally[0], self.blocks[0](x)
        self.total += early.detach().mean(0)
        kept = early * 2
        x = self.norm(self.blocks[1](early))
        row += x.detach().sum(0)
        kept += x
        with torch.no_grad():
            scale = self.blocks[2](x).abs().mean()
        x = self.blocks[2](nn.functional.relu(x * 3, True))
        kept[0] = x[1]
        self.total *= 0.5
        return x * scale + kept + tally.sum(0) * 0.01 + self.total


def buffers_writes_and_aliases():
    backend, counts = compare(Normalised, gradient_as_bucket_view=True)
    assert counts.recordings == 1 and backend.runs >= 6


class Mixed(Stack):
    def forward(self, x):
        with torch.autocast("cpu", torch.bfloat16):
            return super().forward(x).float()


def autocast_inside_the_model():
    backend, counts = compare(Mixed, inner="eager")
    assert (counts.recordings, backend.runs) == (1, 8)


class Branching(nn.Module):
    """Only `used` gets gradients from the first result."""

    def __init__(self):
        super().__init__()
        self.side, self.used, self.dropped, self.idle = (Stack(2) for _ in range(4))

    def forward(self, x):
        side = self.side(x)
        self.dropped(x)
        return self.used(x), side * 2


def unused_parameters():
    first = lambda output: output[0].square().mean()
    _, counts = compare(Branching, loss_of=first, find_unused_parameters=True)
    assert counts.recordings == 1


def static_graph(order):
    both = lambda output: (output[0] + output[1]).square().mean()
    for cap in (BLOCK_MB, None):
        magneto.reset()
        _, counts = compare(
            Branching, None, order, "aot_eager", both, static_graph=True, bucket_cap_mb=cap
        )
        assert counts.recordings == 1


class Flattening(Stack):
    def forward(self, x):
        rows, length, _ = x.shape
        x = self.blocks[0](x.reshape(rows * length, WIDTH))
        for block in self.blocks[1:]:
            x = block(x) / length
        return x.view(rows, length, WIDTH)


def ranks_see_different_shapes():
    """They record again at different steps."""
    rows = [[3, 3, 3, 4, 5, 6, 1, 7], [2, 5, 5, 5, 5, 3, 4, 6]][dist.get_rank()]
    batches = [batch(step, count, 3, WIDTH) for step, count in enumerate(rows)]
    backend, counts = compare(lambda: Flattening(2), batches)
    assert counts.recordings == 2 and backend.runs >= 6


def uneven_inputs_under_join():
    results = []
    for model, compiles in zip(twins(lambda: Stack(2)), (False, True)):
        wrapped = DDP(model, bucket_cap_mb=BLOCK_MB)
        call = magneto.compile(wrapped, backend="aot_eager") if compiles else wrapped
        with Join([wrapped]):
            seen, _ = train(call, [batch(step) for step in range(3 + dist.get_rank())])
        results.append((seen, model.state_dict()))
    assert_alike(*results)
    assert magneto.stats(call).graph_runs == 2 + dist.get_rank()


def an_error_leaves_the_wrapper_usable():
    wrapped, _ = wrap(Stack(1), "outside", "eager")
    for width in (WIDTH, 3, WIDTH):
        with pytest.raises(RuntimeError) if width == 3 else contextlib.nullcontext():
            wrapped(torch.ones(2, width)).sum().backward()
        assert DDP._get_active_ddp_module() is None
    with pytest.raises(magneto.GraphBreakError, match="Compile the module, and wrap"):
        magneto.compile(DDP(Stack(1)), backend="eager", fullgraph=True)(batch(0))


def agree_on_dynamic_dimensions():
    """Rank 1 learns from rank 0 that the rows vary, and tells it of the columns."""
    compiled = magneto.compile(lambda x: x.sin() + 1, backend="eager")
    turns = [(0, (2, 3), 1), (0, (4, 3), 2), (1, (5, 3), 1), (1, (6, 3), 1), (1, (6, 7), 2)]
    turns += [(0, (4, 3, torch.float64), 3), (0, (8, 9, torch.float64), 3)]
    for rank, (rows, columns, *dtype), recordings in turns:
        if rank == dist.get_rank():
            x = torch.ones(rows, columns, dtype=dtype[0] if dtype else None)
            assert_alike(compiled(x), x.sin() + 1)
            assert magneto.stats(compiled).recordings == recordings
        dist.barrier()  # only to fix the order of the test's own calls


class Doubling(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight):
        ctx.save_for_backward(x, weight)
        return x @ weight

    @staticmethod
    def backward(ctx, gradient):
        x, weight = ctx.saved_tensors
        return 2 * gradient @ weight.t(), 2 * x.t() @ gradient


class Assorted(Stack):
    def forward(self, x):
        x = self.blocks[0](x)
        kept, count = x[x[:, 0] > -0.5], (x > 0).sum().item()
        for block in self.blocks[1:]:
            kept = Doubling.apply(block(kept), block.up.weight)
        return kept * count / 50


def sizes_from_values_and_custom_functions():
    backend, counts = compare(lambda: Assorted(3), [batch(step, 9, WIDTH) for step in range(6)])
    assert counts.recordings == 1 and backend.runs >= 2 * 4


def marked_sizes():
    batches = [batch(step, rows, WIDTH) for step, rows in enumerate([4, 8, 8, 8, 5, 6])]
    for x in batches:
        magneto.mark_dynamic(x, 0, specialize_on=[8])
    backend, counts = compare(lambda: Stack(3), batches, order="inside")
    # The general graph and the one for 8 rows each have a first run that is watched.
    assert (counts.recordings, len(backend.graphs), backend.runs) == (1, 4, 3 * 3)


def convolutions_in_place(backend):
    def make():
        stage = lambda: [nn.Conv2d(4, 4, 3, padding=1), nn.BatchNorm2d(4), nn.ReLU(inplace=True)]
        return nn.Sequential(*stage(), *stage(), *stage()).to(memory_format=torch.channels_last)

    batches = [batch(step, 2 + step // 3, 4, 5, 5) for step in range(6)]
    counter, counts = compare(make, batches, inner=backend, bucket_cap_mb=0.0005)
    assert (counts.recordings, counter.runs) == (2, 2 * 3)
