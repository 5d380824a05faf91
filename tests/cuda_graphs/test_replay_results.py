"""What goes into a replay and what comes out are as in eager."""

import copy

import pytest
import torch
from replay_helpers import rig, work  # noqa: F401

import magneto
from support import assert_same

# ruff: noqa: F811


def sharing(tensors):
    storages = [each.untyped_storage().data_ptr() for each in tensors]
    objects = [id(each) for each in tensors]
    return [storages.index(each) for each in storages], [objects.index(each) for each in objects]


def layout(tensor):
    bits = tensor.is_conj(), tensor.is_inference(), tensor.requires_grad
    return tensor.shape, tensor.stride(), tensor.storage_offset(), bits


def test_the_third_call_is_replayed_and_held_results_survive(rig):
    model = rig.mlp()
    compiled = rig.compile(model)
    inputs = [rig.randn(4, 16) for _ in range(6)]
    results = [compiled(x) for x in inputs]
    assert_same(results, [model(x) for x in inputs])
    rig.expect(captures=1, replays=4)
    assert magneto.stats(compiled).recordings == 1


def _many(x):
    y = work(x)
    return y, y + 1, y.half(), y > 0, y.sum(), y.double(), y.t() * 2, y.new_zeros(0, 3)


def _views(x):
    y = work(x)
    return y[1:], y, y.t(), y[:, ::2], y, y.detach(), y[0].expand(3, -1)


def _views_alone(x):
    y, z = work(x), work(x + 1)
    return y[1:3, 1], y[2], z[-1], z.view(torch.int32)[1]


def _of_the_input(x):
    return work(x), x.contiguous(), x[1:], x.t(), x.detach()


def _conjugated(x):
    y = torch.complex(work(x), x)
    return y.conj(), y.imag


def _in_inference_mode(x):
    with torch.inference_mode():
        return work(x), work(x + 1).t()


def _large(x):
    y = work(x)
    return y.repeat(128, 128), y + 1, y + 2


@pytest.mark.parametrize(
    "fn", [_many, _views, _views_alone, _of_the_input, _conjugated, _in_inference_mode, _large]
)
def test_results_keep_their_layout_and_aliasing(rig, fn):
    compiled = rig.compile(fn)
    inputs = [rig.randn(9, 6)[offset : offset + 4] for offset in range(5)]
    results = [compiled(x) for x in inputs]
    for x, got in zip(inputs, results):
        want = fn(x)
        assert_same(got, want)
        assert list(map(layout, got)) == list(map(layout, want))
        assert sharing([x, *got]) == sharing([x, *want])
    rig.expect(captures=1, replays=3)


@pytest.mark.parametrize(
    "shape",
    [
        lambda x: x.t(),
        lambda x: x[1:, ::2],
        lambda x: x[2].expand(3, -1),
        lambda x: x[1, 1],
        lambda x: x[:0],
        lambda x: x.unfold(1, 3, 1),
    ],
)
def test_inputs_of_any_layout_are_copied_in(rig, shape):
    def fn(x, y, n):
        return work(x) + work(y).sum() + n.sum()

    compiled = rig.compile(fn)
    for index in range(5):
        args = shape(rig.randn(4, 6)), rig.randn(3), torch.full((2,), index, device=rig.device)
        got, want = compiled(*args), fn(*args)
        assert_same(got, want)
        assert got.stride() == want.stride()
    rig.expect(captures=1, replays=3)


def test_aliases_of_a_weight_keep_their_place_in_autograd(rig):
    def fn(weight, x):
        aliases = weight[1], weight.detach(), weight.detach()[1], weight.data, weight.data[1]
        return work(x), *aliases

    def ties(results):
        found = []
        for each in results[1:]:
            before = weight._version
            torch.autograd.graph.increment_version(each)
            found.append((layout(each), each._base is weight, weight._version - before))
        return found

    compiled, weight = rig.compile(fn), torch.nn.Parameter(rig.randn(4, 4))
    for _ in range(4):
        x, before = rig.randn(4), weight._version
        got, want = compiled(weight, x), fn(weight, x)
        assert weight._version == before
        assert_same(got, want)
        assert ties(got) == ties(want)
    rig.expect(captures=1, replays=2)


def test_a_custom_backward_runs_on_every_call(rig):
    class Reverse(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return work(x)

        @staticmethod
        def backward(ctx, gradient):
            return -gradient

    compiled = rig.compile(lambda x: Reverse.apply(x))
    with torch.enable_grad():
        for _ in range(5):
            x = rig.randn(4).requires_grad_()
            compiled(x).sum().backward()
            assert_same(x.grad, -torch.ones_like(x))
    rig.expect(captures=0)
    assert magneto.stats(compiled).graph_runs == 4


def test_written_inputs_and_their_versions(rig):
    def fn(state, window, x):
        state.mul_(0.5).add_(work(x))
        return state, window * 2

    compiled = rig.compile(fn)
    ours = rig.randn(4, 4)
    theirs = ours.clone()
    for _ in range(6):
        x = rig.randn(4, 4)
        got, want = compiled(ours, ours[1], x), fn(theirs, theirs[1], x)
        assert_same(got, want)
        assert got[0] is ours
        assert ours._version == theirs._version
    rig.expect(captures=1, replays=4)


def test_running_statistics_are_updated_once_a_call(rig):
    model = torch.nn.Sequential(rig.mlp(), torch.nn.BatchNorm1d(16)).to(rig.device)
    twin = copy.deepcopy(model)
    compiled = rig.compile(model)
    for _ in range(5):
        x = rig.randn(8, 16)
        assert_same(compiled(x), twin(x))
    assert_same(dict(model.state_dict()), dict(twin.state_dict()))
    rig.expect(captures=1, replays=3)


def test_tensors_made_from_python_data(rig):
    def fn(x):
        made = torch.tensor([[1.0], [2.0]], device=x.device).add_(work(x).sum())
        zeros = [torch.as_tensor(zero, device=x.device) for zero in (0.0, -0.0, 0, False)]
        return made, 1 / zeros[0], 1 / zeros[1], zeros[2], zeros[3]

    compiled = rig.compile(fn)
    for _ in range(5):
        x = rig.randn(4)
        assert_same(compiled(x), fn(x))
    rig.expect(captures=1, replays=3)


def test_seeded_draws(rig):
    def fn(x):
        return torch.nn.functional.dropout(work(x), 0.5) + torch.randn_like(x)

    def draws(call):
        torch.manual_seed(3)
        found = [(call(x), torch.rand(3, device=rig.device)) for _ in range(5)]
        torch.manual_seed(4)
        return found, call(x)

    x = rig.randn(64)
    assert_same(draws(rig.compile(fn)), draws(fn))
    rig.expect(captures=1, replays=4)


def test_weights_that_change_or_move(rig):
    model, x = rig.mlp(), rig.randn(4, 16)
    compiled = rig.compile(model)
    kept = []
    for change in (
        lambda: None,
        lambda: model[0].weight.mul_(2),
        lambda: (kept.append(model[2].bias.data), setattr(model[2].bias, "data", rig.randn(16))),
        lambda: setattr(model[4], "weight", torch.nn.Parameter(rig.randn(16, 16))),
        lambda: model.half().float(),
    ):
        change()
        for _ in range(6):
            replays = rig.counts["replays"]
            assert_same(compiled(x), model(x))
        assert rig.counts["replays"] == replays + 1
    assert magneto.stats(compiled).recordings == 1


def test_like_blocks_share_a_trace_and_have_a_capture_each(rig):
    def fn(blocks, x):
        for block in blocks:
            x = block(x)
            magneto.graph_break()
        return x

    blocks = torch.nn.ModuleList(rig.mlp() for _ in range(6))
    compiled = rig.compile(fn)
    for _ in range(6):
        x, replays = rig.randn(4, 16), rig.counts["replays"]
        assert_same(compiled(blocks, x), fn(blocks, x))
    assert rig.counts["replays"] == replays + 6
    rig.expect(captures=6)


def test_state_that_is_replaced_on_each_call(rig):
    class Cell(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("state", torch.zeros(8))

        def forward(self, x):
            self.state = work(self.state + x)
            return self.state

    cell, twin = Cell().to(rig.device), Cell().to(rig.device)
    compiled, held = rig.compile(cell), []
    for _ in range(45):
        x, replays = rig.randn(8), rig.counts["replays"]
        held.append((compiled(x), twin(x)))
    assert_same(*map(list, zip(*held)))
    assert rig.counts["replays"] == replays + 1
    rig.expect(captures=1)


def test_only_sizes_that_recur_are_captured(rig):
    def fn(past, x):
        return torch.cat([past, work(x)]), past.shape[0] * x

    compiled = rig.compile(fn, dynamic=True)
    for prompt in range(4):
        past = rig.randn(2, 4)
        for _ in range(12):
            x, replays = rig.randn(1, 4), rig.counts["replays"]
            got = compiled(past, x)
            assert_same(got, fn(past, x))
            past = got[0]
        assert (rig.counts["captures"] == 0) == (prompt < 2)
    assert rig.counts["replays"] == replays + 1
    rig.expect(captures=12)
    assert magneto.stats(compiled).recordings == 1


def test_strides_of_a_dynamic_input_are_noticed(rig):
    compiled = rig.compile(work, dynamic=True)
    for _ in range(4):
        for x in (rig.randn(4, 6), rig.randn(6, 4).t()):
            got = compiled(x)
            assert_same(got, work(x))
            assert got.stride() == x.stride()
    rig.expect(captures=2)


def test_an_int_that_varies_is_never_stale(rig):
    def fn(x, n):
        return work(x) + n

    compiled, x = rig.compile(fn, dynamic=True), rig.randn(4)
    for n in (2, 3, 3, 3, 3, 4, 3, 5):
        assert_same(compiled(x, n), fn(x, n))
    rig.expect(captures=1, replays=3)


def test_casts_that_autocast_has_cached_are_not_captured(rig):
    model, x = rig.mlp(), rig.randn(4, 16)
    compiled = rig.compile(model)
    for _ in range(5):
        with torch.autocast(rig.device, torch.bfloat16):
            assert_same(compiled(x), model(x))
            assert torch.is_autocast_cache_enabled()
        model[0].weight.add_(0.25)
    rig.expect(captures=1, replays=3)


def test_inference_mode_then_no_grad(rig):
    model, x = rig.mlp(), rig.randn(4, 16)
    compiled = rig.compile(model)
    for mode in (torch.inference_mode, torch.no_grad):
        with mode():
            for _ in range(4):
                got, want = compiled(x), model(x)
                assert_same(got, want)
                assert layout(got) == layout(want)
    rig.expect(captures=2, replays=4)


def test_history_is_left_to_autograd(rig):
    model, x = rig.mlp(), rig.randn(4, 16)
    compiled = rig.compile(model)
    with torch.enable_grad():
        want = torch.autograd.grad(model(x).sum(), model[0].weight)
        for _ in range(4):
            assert_same(torch.autograd.grad(compiled(x).sum(), model[0].weight), want)
    rig.expect(captures=0)
    assert magneto.stats(compiled).graph_runs == 3


def test_a_function_that_turns_grad_off_is_replayed(rig):
    model, x = rig.mlp(), rig.randn(4, 16)

    def fn(x):
        with torch.no_grad():
            return model(x)

    compiled = rig.compile(fn)
    with torch.enable_grad():
        for _ in range(4):
            assert_same(compiled(x), fn(x))
            assert torch.is_grad_enabled()
    rig.expect(captures=1, replays=2)


def test_a_failed_capture_repeats_no_effect(rig):
    def fn(state):
        with torch.autocast(state.device.type, torch.bfloat16):
            state.add_(work(torch.rand_like(state)))
            return state * state.new_tensor([1.0, 2.0])

    def run(call):
        torch.manual_seed(1)
        state = torch.zeros(2, device=rig.device)
        return [call(state) for _ in range(5)], state, state._version, rig.randn(2)

    assert_same(run(rig.compile(fn)), run(fn))
    assert not torch.is_autocast_enabled(rig.device)
    rig.expect(captures=0, failures=1)
    compiled, x = rig.compile(work), rig.randn(4)
    for _ in range(4):
        assert_same(compiled(x), work(x))
    rig.expect(captures=1, replays=2, failures=1)
