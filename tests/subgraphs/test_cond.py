"""`torch.cond` in one graph, against eager."""

import collections
import dataclasses

import pytest
import torch
import torch.nn.functional as F
from subgraph_helpers import agree, backends, both_signs, without_dynamo
from torch import cond, nn

import magneto
from support import CountingBackend


@backends("eager", "aot_eager")
def test_modules_as_arms_with_gradients(backend):
    first, second = nn.Linear(3, 3), nn.Sequential(nn.Linear(3, 3), nn.GELU(), nn.LayerNorm(3))
    agree(
        lambda x: cond(x.sum() > 0, first, second, (x,)) * 2,
        *both_signs(2, 3, grad=True),
        backend=backend,
        holds=["cond"],
        weights=[*first.parameters(), *second.parameters()],
    )


@backends("aot_eager")
def test_arms_whose_gradients_have_unlike_layouts(backend):
    def fn(x):
        return cond(x.sum() > 0, lambda: x.sum(), lambda: (x.t().contiguous() ** 2).sum())

    agree(fn, *both_signs(2, 3, grad=True), backend=backend)


@backends("eager")
@pytest.mark.parametrize("grad", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_sizes_vary_into_and_out_of_the_arms(backend, grad):
    def fn(x):
        rows = x.shape[0]
        y = cond(
            x.sum() > 0,
            lambda t: t.view(rows * 2, 3) * rows,
            lambda t: t.reshape(-1, 3).cos() / t.shape[0],
            (torch.cat([x, x]),),
        )
        return y.view(y.shape[0] * 3) + y.shape[0]

    calls = [call for rows in (2, 4, 7) for call in both_signs(rows, 3, grad=grad)]
    agree(fn, *calls, backend=backend, recordings=2)


@backends()
def test_an_operand_whose_size_is_a_formula(backend):
    def fn(x):
        return cond(x.sum() > 0, torch.sin, torch.cos, (x.flatten()[1:],))

    agree(fn, *both_signs(4, 5), *both_signs(7, 4), backend=backend, dynamic=True)


@backends("eager", "aot_eager")
@pytest.mark.parametrize("numbers", [(0.5, 0.7, 1.5, 2.5), (5, 7, 15, 25)], ids=["float", "int"])
def test_numbers_from_the_closure_vary(backend, numbers):
    def fn(x, scale):
        return cond(x.sum() > 0, lambda t: t * scale, lambda t: t + scale * 2, (x,)) * scale

    def plain(x, scale):
        return (x * scale if x.sum() > 0 else x + scale * 2) * scale

    calls = [(*call, number) for call, number in zip(2 * both_signs(3), numbers)]
    agree(fn, *calls, backend=backend, recordings=2, like=plain)


@backends("eager")
def test_numbers_from_tensors(backend):
    def fn(x):
        most = x.max().item()
        return cond(x.sum() > 0, lambda t: t * most, lambda t: t + t.min().item(), (x,))

    def plain(x):
        return x * x.max() if x.sum() > 0 else x + x.min()

    agree(fn, *both_signs(3), backend=backend, like=plain)


@backends("eager")
def test_cond_in_cond(backend):
    weight = torch.randn(3, requires_grad=True)

    def inner(t):
        doubled = t * 2
        return cond(t.max() > 0.09, lambda: doubled * weight, lambda: t - weight).relu_()

    def fn(x):
        return cond(x.sum() > 0, inner, torch.cos, (x,))

    calls = *both_signs(3, grad=True), (torch.full((3,), 0.01, requires_grad=True),)
    agree(fn, *calls, backend=backend, weights=[weight], holds=["cond", "cond"])


Pair = collections.namedtuple("Pair", "low high")


@dataclasses.dataclass
class Box:
    content: torch.Tensor


torch.utils._pytree.register_dataclass(Box)


@backends("eager")
def test_containers_as_operands_and_results(backend):
    def arm(step):
        return lambda d, pair: {"pair": Pair(d["x"] - step, pair[1] + step), "all": [d["x"].sum()]}

    def fn(x):
        return cond(x.sum() > 0, arm(1), arm(2), [{"x": x}, (x + 1, x + 2)])

    agree(fn, *both_signs(3), backend=backend)


def test_a_registered_class_as_operand_and_result():
    def fn(x):
        arms = lambda box: Box(box.content + 1), lambda box: Box(box.content * 2)
        return cond(x.sum() > 0, *arms, (Box(x),))

    agree(fn, *both_signs(3), like=lambda x: Box(x + 1 if x.sum() > 0 else x * 2))


@backends("eager")
def test_results_whose_sizes_or_ints_depend_on_the_arm(backend):
    def fn(x):
        y, arm, same = cond(x.sum() > 0, lambda: (x[:2] + 1, 1, 7), lambda: (x[x < -0.5], 2, 7))
        return y * 2, y.shape[0], arm, same

    def plain(x):
        y, arm = (x[:2] + 1, 1) if x.sum() > 0 else (x[x < -0.5], 2)
        return y * 2, len(y), arm, 7

    agree(fn, *both_signs(6), backend=backend, like=plain)


@backends("eager")
def test_only_the_arm_that_runs_draws(backend):
    def fn(x):
        noisy = x + torch.rand(6) / 100
        return cond(x.sum() > 0, F.dropout, lambda t: t + torch.randn(6), (noisy,)) + torch.rand(6)

    agree(fn, *both_signs(6), backend=backend)


def test_the_other_arm_runs_no_kernel_on_the_values():
    table = torch.randn(4)

    def fn(index):
        return cond(index.max() < 4, lambda: table[index], lambda: index.float())

    agree(fn, (torch.tensor([9, 1]),), (torch.tensor([3, 1]),))


def test_an_error_in_the_arm_that_runs_is_eagers():
    table = torch.randn(4)

    def fn(index):
        return cond(index.max() > 1, lambda: table[index], lambda: index.float())

    compiled = magneto.compile(fn, backend="eager", fullgraph=True)
    for _ in range(2):  # while recording, and on replay
        with pytest.raises(IndexError):
            compiled(torch.tensor([9]))
        assert torch.equal(compiled(torch.tensor([3])), table[3:])


@backends("eager")
def test_autocast_keeps_no_cast_from_an_arm_that_did_not_run(backend):
    layer = nn.Linear(3, 3)

    def fn(x):
        with torch.autocast("cpu"):
            return cond(x.sum() < 0, layer, lambda t: t.bfloat16(), (x,)) + layer(x)

    with torch.no_grad():
        agree(fn, *both_signs(2, 3), backend=backend)


@backends("eager")
def test_an_arm_switches_grad_mode(backend):
    def arm(t):
        with torch.no_grad():
            doubled = t * 2
        return doubled * t

    def fn(x):
        return cond(x.sum() > 0, arm, torch.sin, (x,)) * x

    def plain(x):
        return (arm(x) if x.sum() > 0 else x.sin()) * x

    agree(fn, *both_signs(3, grad=True), backend=backend, like=plain)


@pytest.mark.parametrize("mode", [torch.inference_mode, lambda: torch.device("cpu")])
def test_under_the_callers_modes(mode):
    def fn(x):
        return cond(x.sum() > 0, lambda: x.reshape(6) + torch.ones(6), lambda: x.flatten() * 2)

    def plain(x):
        return x.flatten() + 1 if x.sum() > 0 else x.flatten() * 2

    with mode():
        agree(fn, *both_signs(2, 3), like=plain)


@backends("eager")
def test_an_operand_is_written_before_and_after(backend):
    def fn(x):
        x.mul_(2)
        y = cond(x.sum() > 0, lambda: x.contiguous() + 1, lambda: x.float() * 3)
        return y + x.add_(1)

    agree(fn, *both_signs(3), backend=backend)


@backends("aot_eager")
def test_operands_share_memory_with_gradients_off(backend):
    def fn(x):
        left, right = x.chunk(2, 1)
        return cond(x.sum() > 0, lambda: left + right, lambda: left - right)

    def plain(x):
        return x[:, :2] + x[:, 2:] * x.sum().sign()

    with torch.no_grad():
        agree(fn, *both_signs(3, 4), backend=backend, like=plain)


@backends()
def test_the_backward_pass_in_the_same_graph(backend):
    def step(x):
        cond(x.sum() > 0, torch.sin, torch.exp, (x,)).sum().backward()
        return x.grad

    def plain(x):
        return (x.cos() if x.sum() > 0 else x.exp()).detach()

    agree(step, *both_signs(3, grad=True), backend=backend, like=plain)


def test_a_python_predicate_takes_one_arm():
    backend = CountingBackend()

    @magneto.compile(backend=backend, fullgraph=True)
    def fn(x):
        return cond(x.shape[0] > 2, lambda t: t + 1, lambda t: 1 / 0, (x,))

    with without_dynamo():
        for _ in range(2):
            assert torch.equal(fn(torch.zeros(3)), torch.ones(3))
    assert backend.runs == 1
    assert not list(backend.graphs[0].children())
