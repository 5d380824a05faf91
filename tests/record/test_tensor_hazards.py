"""Where a captured idiom could go wrong on a later call: aliases, failures and changing state."""

import copy
import warnings

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.autograd import Variable
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.utils import rnn

import magneto
from support import CountingBackend, assert_same, check, seed

BACKENDS = ["eager", "aot_eager"]
ALL_BACKENDS = [*BACKENDS, pytest.param("inductor", marks=pytest.mark.slow)]


def compare(function, make_calls, backend="eager", **settings):
    """Makes the same calls natively and compiled, and gives the stats of the latter."""

    def observe(call):
        seed()
        seen = []
        for args in make_calls():
            try:
                result = call(*args)
            except Exception as error:
                result = error
            seen.append((result, [arg for arg in args if type(arg) is not torch.Generator]))
        return seen, torch.rand(1)

    counter = CountingBackend(backend)
    compiled = magneto.compile(function, backend=counter, **settings)
    assert_same(observe(compiled), observe(function), loose=backend == "inductor")
    assert counter.runs > 0
    return magneto.stats(compiled)


@pytest.mark.parametrize("backend", ALL_BACKENDS)
@pytest.mark.parametrize("grad", [False, True])
def test_an_assumed_test_that_fails_later_raises_the_programs_error(backend, grad):
    def function(x, total, log):
        total.add_(torch.rand(()))
        log.append("before")
        if (x < 0).any():
            raise ValueError(f"negative: {x.min().item()}")
        total.add_(1)
        return x * 2

    def calls():
        return [
            (torch.tensor([1.0, last], requires_grad=grad), torch.zeros(()), [])
            for last in (1.0, 2.0, -3.0, 4.0, -5.0)
        ]

    stats = compare(function, calls, backend, fullgraph=True)
    assert stats.recordings == 1


def test_an_assertion_of_closeness_is_checked_on_every_call():
    def function(x, y):
        if not torch.allclose(x, y, atol=0.5) or x.equal(y):
            raise ValueError("too far, or too near")
        return x + y, torch.equal(x, x + 0), x.allclose(y)

    def calls():
        return [(torch.zeros(2), torch.full((2,), v)) for v in (0.1, 0.2, 0.0, 1.0, 1e-9)]

    assert compare(function, calls, fullgraph=True).recordings == 1


def test_a_branch_with_two_live_arms_is_not_assumed():
    def function(x):
        return x + 1 if x.sum() > 0 else x - 1

    stats = compare(function, lambda: [(torch.full((2,), v),) for v in (1.0, -1.0, 2.0, -2.0)])
    assert stats.graph_breaks == 1


def test_a_distribution_still_validates_its_arguments():
    def function(scale):
        return torch.distributions.Normal(0.0, scale).entropy()

    calls = [(torch.tensor([value]),) for value in (1.0, 2.0, -1.0, 3.0)]
    assert compare(function, lambda: calls, fullgraph=True).recordings == 1


def test_the_encoder_zeroes_padding_as_in_eager_inference():
    layer = nn.TransformerEncoderLayer(4, 2, 8, batch_first=True)
    encoder = nn.TransformerEncoder(layer, 1).eval()
    padding = torch.tensor([[False, False, True], [False, False, False]])
    with torch.no_grad(), warnings.catch_warnings(action="ignore"):
        compare(
            lambda x: encoder(x * 2, src_key_padding_mask=padding),
            lambda: [(torch.randn(2, 3, 4),) for _ in range(3)],
        )


def test_an_encoder_mask_may_stop_being_causal():
    encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(4, 2, 8, 0.0, batch_first=True), 1)
    causal = nn.Transformer.generate_square_subsequent_mask(3)

    def calls():
        return [(torch.randn(2, 3, 4), mask) for mask in (causal, causal, causal.T.contiguous())]

    assert compare(lambda x, mask: encoder(x, mask), calls, fullgraph=True).recordings == 1


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_new_leaf_shares_storage_with_its_data(backend):
    def function(x):
        data = x * 2
        leaf = nn.Parameter(data)
        data.add_(1)
        return leaf * 1, leaf, data

    compiled = magneto.compile(function, backend=backend, fullgraph=True)
    for value in (1.0, 2.0, 3.0):
        product, leaf, data = compiled(torch.tensor([value]))
        assert product.item() == leaf.item() == 2 * value + 1
        assert type(leaf) is nn.Parameter and leaf.is_leaf and leaf.data_ptr() == data.data_ptr()
    assert magneto.stats(compiled).graph_runs == 2


def test_a_leaf_over_shared_storage_breaks_the_graph():
    def function(x):
        base = x * 2
        leaf = Variable(base[:1], requires_grad=True)
        base.add_(1)
        return leaf * 1

    assert compare(function, lambda: [(torch.randn(2),) for _ in range(3)]).graph_breaks == 1


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_leaf_over_an_input_sees_writes_through_an_alias(backend):
    def function(x, other):
        leaf = Variable(x, requires_grad=True)
        other.add_(1)
        return leaf * 1

    def calls():
        shared = torch.randn(2), torch.randn(2)
        apart = [(torch.randn(2), torch.randn(2)) for _ in range(2)]
        return apart + [(each, each[:]) for each in shared]

    compare(function, calls, backend)


@pytest.mark.parametrize("backend", BACKENDS)
def test_replacing_data_leaves_the_old_storage_and_reaches_the_same_object(backend):
    def function(weight, other):
        old = weight.data
        weight.data = old * 2
        weight.data.add_(1)
        return old, weight + other

    def calls():
        apart = [(nn.Parameter(torch.randn(2)), nn.Parameter(torch.randn(2))) for _ in range(2)]
        return apart + [(nn.Parameter(torch.randn(2)),) * 2 for _ in range(2)]

    assert compare(function, calls, backend, fullgraph=True).recordings == 2


def test_data_of_another_shape_breaks_the_graph():
    def function(x):
        x.data = torch.cat([x, x])
        return x + 1

    assert compare(function, lambda: [(torch.randn(2),) for _ in range(3)]).graph_breaks == 1


def test_a_generator_is_rewound_when_the_graph_fails():
    def function(x, index, generator):
        return x[index] + torch.rand(1, generator=generator), torch.rand(1, generator=generator)

    def calls():
        generator = torch.Generator().manual_seed(1)
        return [(torch.ones(2), torch.tensor([i]), generator) for i in (0, 1, 5, 0)]

    assert compare(function, calls, fullgraph=True).recordings == 1


def test_the_default_generator_given_by_name_keeps_its_order():
    def function(generator):
        return torch.rand(2) * 2, torch.rand(2, generator=generator), torch.rand(2)

    def calls():
        return [(torch.Generator(),), (torch.Generator(),)] + [(torch.default_generator,)] * 3

    compare(function, calls)


@pytest.mark.parametrize("draws_first", [False, True])
def test_seeding_inside_the_function(draws_first):
    def function(x, value):
        x = x + torch.rand(2) if draws_first else x
        torch.manual_seed(value)
        return x + torch.rand(2)

    stats = compare(function, lambda: [(torch.ones(2), value) for value in (1, 1, 2, 3, 4)])
    assert bool(stats.graph_breaks) == draws_first


def test_deep_copies_of_aliases_are_aliases():
    def function(x):
        first, second = copy.deepcopy([x, x[:1]])
        first.add_(1)
        return second * 1

    compare(function, lambda: [(torch.randn(2),) for _ in range(3)])


def test_lengths_that_change_give_the_right_packed_sequence():
    gru = nn.GRU(2, 2)

    def function(x, lengths):
        out, hidden = gru(rnn.pack_padded_sequence(x * 2, lengths, enforce_sorted=False))
        return rnn.pad_packed_sequence(out), hidden

    lists = [[3, 1], [3, 1], [1, 2], [2, 2], [0, 1], [3, 3]]
    compare(function, lambda: [(torch.randn(3, 2, 2), each) for each in lists])
    compare(function, lambda: [(torch.randn(3, 2, 2), torch.tensor(each)) for each in lists])


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_computed_index_gives_a_view_and_eagers_error(backend):
    def function(x, index):
        x[:, index] = 0
        x[index].add_(1)
        return x[None, index].size()

    compare(function, lambda: [(torch.ones(2, 2), torch.tensor(i)) for i in (0, 1, -1, 2)], backend)


def test_broadcasting_that_did_nothing_may_do_something_later():
    def function(x, mask):
        picked, _ = torch.broadcast_tensors(x[:1], x[mask])
        return picked * 1, picked.size(0)

    masks = [[True, False], [False, True], [True, True]]
    compare(function, lambda: [(torch.randn(2), torch.tensor(mask)) for mask in masks])


def test_an_output_tensor_may_be_resized_by_later_values():
    def function(x, out):
        torch.masked_select(x * 1, x > 0, out=out)
        return out.size(0)

    def calls():
        return [(torch.tensor([1.0, last]), torch.zeros(1)) for last in (-1.0, -1.0, 1.0)]

    with warnings.catch_warnings(action="ignore"):
        compare(function, calls)


def test_being_a_leaf_is_guarded_after_a_conversion_that_does_nothing():
    def calls():
        leaf = torch.ones(1, requires_grad=True)
        return [(leaf,), (leaf,), (leaf * 2,)]

    compare(lambda x: (x.float() + 1, x.is_leaf), calls)


def test_the_choice_of_attention_kernels_holds_in_the_graph_and_is_put_back():
    def function(q):
        with sdpa_kernel(SDPBackend.MATH):
            return F.scaled_dot_product_attention(q, q, q)

    q = torch.randn(1, 1, 2, 8, requires_grad=True)
    compiled = magneto.compile(function, backend="eager", fullgraph=True)
    assert {compiled(q).grad_fn.name() for _ in range(2)} == {function(q).grad_fn.name()}
    assert torch.backends.cuda.flash_sdp_enabled()
    assert magneto.stats(compiled).graph_runs == 1


def test_a_profiler_sees_labels():
    def function(x):
        with torch.profiler.record_function("my label"):
            return x + 1

    compiled = magneto.compile(function, backend="eager")
    compiled(torch.ones(1))
    with torch.profiler.profile() as profile:
        for _ in range(3):
            compiled(torch.ones(1))
    assert [event.name for event in profile.events()].count("my label") == 3


@pytest.mark.parametrize("backend", BACKENDS)
def test_warnings_from_torchs_python_come_on_every_call(backend):
    def function(x):
        return F.softmax(x), F.mse_loss(x, x[0], size_average=False), F.upsample(x[None], 4)

    def warnings_of(call):
        with warnings.catch_warnings(record=True, action="always") as caught:
            call(torch.ones(2, 2))
        return [(str(w.message), w.filename, w.lineno) for w in caught if w.category is UserWarning]

    compiled = magneto.compile(function, backend=backend, fullgraph=True)
    want = warnings_of(function)
    assert len(want) == 4
    assert [warnings_of(compiled) for _ in range(3)] == [want] * 3
    assert magneto.stats(compiled).graph_runs == 2


def test_a_script_function_that_converts_its_argument_runs_as_a_script():
    @torch.jit._script.script
    def scale(x: torch.Tensor, factor: float):
        return x * factor

    check(lambda x: scale(x + 1, 2) + 1, torch.arange(3), graphs=2)


@torch.library.custom_op("hazards::unfaked", mutates_args=())
def unfaked(x: torch.Tensor) -> torch.Tensor:
    return x[x > 0].clone()


def test_a_custom_operator_without_a_fake_kernel_breaks_the_graph():
    check(lambda x: unfaked(x + 1) * 2, torch.randn(3), backend="aot_eager", graphs=2)


class Counted(torch.Tensor):
    calls = 0

    @staticmethod
    def __new__(cls, inner):
        wrapper = torch.Tensor._make_wrapper_subclass(cls, inner.shape, dtype=inner.dtype)
        wrapper.held = inner
        return wrapper

    @classmethod
    def __torch_dispatch__(cls, op, types, args=(), kwargs=None):
        cls.calls += 1
        return op(*(arg.held if isinstance(arg, cls) else arg for arg in args), **(kwargs or {}))


def test_a_dispatching_subclass_sees_each_of_its_operations():
    compiled = magneto.compile(lambda x, y: (x * (y + 1)).sum(), backend="eager")
    Counted.calls = 0
    for value in (1.0, 2.0, 3.0):
        assert compiled(Counted(torch.full((2,), value)), torch.ones(2)) == 4 * value
    assert Counted.calls == 3
    assert magneto.stats(compiled).graph_runs >= 2


def test_a_constant_tensor_stops_being_one_when_any_alias_is_written():
    def function(x):
        whole = x.new_zeros(2)
        part = whole[:1]
        whole.copy_(x)
        whole[1:].fill_(1)
        filled = x * 1
        filled[1:].zero_()
        return (
            (x + 1 if part > 0 else x - 1),
            (1 if filled.sum() > 0 else 2),
            x.type_as(part).tolist(),
        )

    compare(function, lambda: [(torch.full((2,), v),) for v in (1.0, 2.0, -1.0, -2.0)])


@pytest.mark.parametrize("backend", ALL_BACKENDS)
def test_an_assumed_test_of_an_item_is_checked_on_every_call(backend):
    def function(x, count):
        if x.max().item() > 5 or not count.item() >= 0 or x.isnan().any().item():
            raise ValueError("out of range")
        return x * 2

    def calls():
        pairs = [(1.0, 1), (2.0, 2), (6.0, 1), (1.0, -1), (float("nan"), 1), (3.0, 0)]
        return [(torch.tensor([x], requires_grad=True), torch.tensor(n)) for x, n in pairs]

    assert compare(function, calls, backend, fullgraph=True).recordings == 1


def test_an_assumed_test_may_be_made_by_a_helper():
    def is_positive(x):
        return bool((x > 0).all())

    def function(x):
        if not is_positive(x):
            raise ValueError("out of range")
        return x * 2

    calls = [(torch.tensor([value]),) for value in (1.0, 2.0, -1.0, 3.0)]
    assert compare(function, lambda: calls, fullgraph=True).recordings == 1
