"""Scenarios for collectives inside a graph. Each runs on both ranks."""

import contextlib

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as funcol
from rank_helpers import Block, Nudge, assert_alike, batch, opened, twins
from torch.distributed.device_mesh import init_device_mesh
from torch.utils.checkpoint import checkpoint

import magneto
from support import CountingBackend

STEPS = 6


def collectives_made():
    return dist.group.WORLD._get_sequence_number_for_group()


def compare(function, backend, make_arguments=lambda step: [batch(step, 4, 6)], after=None):
    """Each call makes eager's collectives, though each rank records again at a step of its own."""
    nudge = Nudge()

    def nudged(*args):
        nudge.read()
        return function(*args)

    def observe(call, step):
        args, before = make_arguments(step), collectives_made()
        result = call(*args)
        seen = opened([result, after(result, *args) if after else None, args])
        return seen, collectives_made() - before

    counter = CountingBackend(backend)
    compiled = magneto.compile(nudged, backend=counter, fullgraph=True)
    for step in range(STEPS):
        nudge.at(step)
        assert_alike(observe(compiled, step), observe(function, step))
    counts = magneto.stats(compiled)
    assert (counts.recordings, counts.graph_runs) == (2, STEPS - 2)
    return counter


def every_collective(backend):
    mesh, group = init_device_mesh("cpu", (2,)), dist.new_group([0, 1])

    def exchange(x):
        world = dist.group.WORLD
        total = funcol.all_reduce(x * (dist.get_rank() + 1), "sum", world)
        rows = funcol.all_gather_tensor(total + x, 0, mesh)
        columns = funcol.all_gather_tensor(x, 1, (mesh, 0))
        part = funcol.reduce_scatter_tensor(rows.cos(), "max", 0, world)
        part = part + funcol.reduce_scatter_tensor(columns, "sum", 1, group.group_name)
        swapped = funcol.all_to_all_single(part, None, None, group)
        first = funcol.wait_tensor(funcol.broadcast(swapped, 1, mesh.get_group()))
        mean = funcol.all_reduce(x, "sum", group).wait() / dist.get_world_size(group)
        pair = funcol.all_reduce_coalesced([x, first], "sum", world)
        return first + mean, columns * mesh.size() + mesh.get_local_rank(), pair, group.rank()

    counter = compare(exchange, backend)
    assert (len(counter.graphs), counter.runs) == (1, STEPS - 2)


def unused_repeated_and_constant(backend):
    def exchange(x, weight):
        world = dist.group.WORLD
        funcol.wait_tensor(funcol.all_reduce(x.sin(), "sum", world))
        count = funcol.all_reduce(torch.tensor(dist.get_rank() + 1.0), "sum", world)
        twice = funcol.all_reduce(x, "sum", world) * funcol.all_reduce(x, "sum", world)
        return (twice * weight).sum() / count

    def arguments(step):
        return batch(step, 4, 6), torch.ones(6, requires_grad=True)

    gradient = lambda loss, x, weight: torch.autograd.grad(loss, weight)
    assert compare(exchange, backend, arguments, gradient).runs == STEPS - 2
    magneto.reset()
    with torch.no_grad():
        assert compare(exchange, backend, arguments).runs == STEPS - 2


def gradients_through_collectives(backend):
    def loss_of(x):
        rows = funcol.all_gather_tensor_autograd(x.sin(), 0, dist.group.WORLD)
        return (rows * rows.cos()).sum()

    arguments = lambda step: [batch(step, 4, 6).requires_grad_()]
    gradient = lambda loss, x: torch.autograd.grad(loss, x)
    assert compare(loss_of, backend, arguments, gradient).runs == STEPS - 2

    def with_a_report(x):
        loss = x.square().sum()
        return loss, funcol.all_gather_tensor_autograd(x * 2, 0, dist.group.WORLD)

    magneto.reset()
    gradient = lambda results, x: torch.autograd.grad(results[0], x)
    assert compare(with_a_report, backend, arguments, gradient).runs == 0


def in_place_collectives(backend):
    def exchange(x):
        whole, part, copy = torch.empty(8, 6), torch.empty(4, 6), x.clone()
        dist.all_reduce(x)
        dist.all_reduce(copy, op=dist.ReduceOp.MAX, group=dist.group.WORLD)
        dist.all_gather_into_tensor(whole, copy + dist.get_rank())
        dist.reduce_scatter_tensor(part, whole * 2)
        dist.broadcast(part, src=1)
        return whole, part

    assert compare(exchange, backend).runs == STEPS - 2
    compiled = magneto.compile(exchange, backend="eager")
    for step in range(2):
        assert_alike(compiled(batch(step, 4, 6)), exchange(batch(step, 4, 6)))
    assert magneto.stats(compiled).graph_breaks == 5


def sizes_vary(backend):
    def exchange(x):
        rows = funcol.all_gather_tensor(x, 0, dist.group.WORLD)
        return rows.view(rows.shape[0] // 2, -1).sum(1) / rows.shape[0]

    counter = CountingBackend(backend)
    compiled = magneto.compile(exchange, backend=counter, fullgraph=True)
    for rows in (3, 4, 5, 6):
        assert_alike(compiled(batch(rows, rows, 2)), exchange(batch(rows, rows, 2)))
    assert magneto.stats(compiled).recordings <= 2 and counter.runs >= 2


def a_backend_that_runs_its_examples():
    def trying(gm, example_inputs):
        assert gm(*example_inputs)[0].shape == (8, 6)
        return gm.forward

    def exchange(x):
        return funcol.all_gather_tensor(
            funcol.all_reduce(x, "sum", dist.group.WORLD), 0, dist.group.WORLD
        )

    assert compare(exchange, trying).runs == STEPS - 2


def a_failed_run_is_not_repeated(backend):
    def look_up(x, index):
        return funcol.all_reduce(x * 2, "sum", dist.group.WORLD)[index]

    compiled = magneto.compile(look_up, backend=backend, fullgraph=True)
    for step in range(4):
        fails, before = step == 2 and dist.get_rank() == 1, collectives_made()
        with pytest.raises((IndexError, RuntimeError)) if fails else contextlib.nullcontext():
            result = compiled(torch.ones(3) * step, torch.tensor([9 if fails else 1]))
            assert result.item() == 4 * step
        assert collectives_made() - before == 1
    assert magneto.stats(compiled).recordings == 1


def a_test_of_values_raises_the_programs_error():
    def checked(x):
        assert (x < 100).all()
        total = funcol.all_reduce(x, "sum", dist.group.WORLD)
        if total.sum() + dist.get_rank() > 10:
            raise OverflowError
        return total + 1

    compiled = magneto.compile(checked, backend="aot_eager")
    for value in (1.0, 1.0, 5.0, 1.0):
        fails, before = value == 5 and dist.get_rank() == 1, collectives_made()
        with pytest.raises(OverflowError) if fails else contextlib.nullcontext():
            assert compiled(torch.tensor([value])).item() == 2 * value + 1
        assert collectives_made() - before == 1
    assert magneto.stats(compiled).graph_runs >= 6


def double_backward_does_not_repeat_them():
    def loss_of(x, weight):
        return (funcol.all_reduce(x, "sum", dist.group.WORLD) * weight**3).sum()

    compiled = magneto.compile(loss_of, backend="aot_eager", fullgraph=True)
    weight = torch.ones(3, requires_grad=True)
    loss = [compiled(torch.ones(3), weight) for _ in range(2)][1]
    before = collectives_made()
    (gradient,) = torch.autograd.grad(loss, weight, create_graph=True)
    assert gradient.tolist() == [6] * 3 and collectives_made() == before
    with pytest.raises(RuntimeError, match="talks to other ranks"):
        gradient.sum().backward()


def inside_branches_and_checkpoints():
    """The recorder would run both branches, and the checkpoint's function twice."""

    def gather(x):
        return funcol.all_gather_tensor_autograd(x, 0, dist.group.WORLD).sin()

    def reduce(x):
        return funcol.all_reduce(x, "sum", dist.group.WORLD) + 1

    def loss_of(x, flag):
        total = funcol.all_reduce(x.detach(), "sum", dist.group.WORLD)
        total = torch.cond(flag, reduce, lambda t: t * 2, (total * 1,))
        return (checkpoint(gather, x * total, use_reentrant=False) * 2).sum()

    nudge = Nudge()
    compiled = magneto.compile(lambda *args: nudge.read() or loss_of(*args), backend="aot_eager")
    for step in range(STEPS):
        nudge.at(step)
        found = []
        for call in (compiled, loss_of):
            x, before = batch(step, 4, 6).requires_grad_(), collectives_made()
            call(x, torch.tensor(step % 2 == 1)).backward()
            found.append((x.grad, collectives_made() - before))
        assert_alike(*found)
    assert magneto.stats(compiled).graph_runs >= 3


def pending_results_as_inputs(backend):
    def use(pending):
        return pending.view(-1) * 2, pending.wait().sum()

    arguments = lambda step: [funcol.all_reduce(batch(step, 4, 6), "sum", dist.group.WORLD)]
    assert compare(use, backend, arguments).runs == STEPS - 2


def whole_step_in_one_graph(backend):
    def make_step(model):
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)

        def step(x):
            loss = model(x).square().mean()
            loss.backward()
            for weight in model.parameters():
                dist.all_reduce(weight.grad)
                weight.grad /= dist.get_world_size()
            optimizer.step()
            optimizer.zero_grad()
            return loss

        return step

    (plain, model), counter = twins(Block), CountingBackend(backend)
    eager, compiled = (
        make_step(plain),
        magneto.compile(make_step(model), backend=counter, fullgraph=True),
    )
    for step in range(4):
        assert_alike(compiled(batch(step)), eager(batch(step)))
    assert_alike(model.state_dict(), plain.state_dict())
    assert (magneto.stats(compiled).recordings, counter.runs) == (1, 3)
