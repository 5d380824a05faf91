"""What a trace takes to be fixed about tensors, tried with calls for which it is not."""

import math
import random

import pytest
import torch

import magneto
from support import CountingBackend, assert_same, seed

BACKENDS = ["eager", "aot_eager"]


def numbered(*shape):
    return torch.arange(float(math.prod(shape))).view(shape)


def agree(function, calls, backend="eager"):
    """`calls` makes each call's arguments. The last is made twice, and has to run a graph."""

    def observe(call):
        seen = []
        for index, args in enumerate([*calls(), calls()[-1]]):
            seed(index)
            runs = counter.runs
            seen.append((call(*args), args))
        return seen, counter.runs > runs

    counter = CountingBackend(backend)
    compiled = magneto.compile(function, backend=counter)
    (got, ran), (want, _) = observe(compiled), observe(function)
    assert_same(got, want)
    assert ran
    return magneto.stats(compiled)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("make", [torch.rand, torch.randn, torch.ones])
def test_a_new_tensor_follows_the_size_that_it_is_given(make, backend):
    def function(x):
        noise = make(x.shape[0], 2)
        return noise.sum() / len(noise)

    stats = agree(function, lambda: [(numbered(size),) for size in (3, 4, 5, 6)], backend)
    assert stats.recordings == 2


def test_a_number_on_the_left_of_a_bitwise_operator_may_vary():
    stats = agree(lambda x, n: x.__rand__(n), lambda: [(torch.arange(8), n) for n in (3, 4, 5)])
    assert stats.recordings == 2


@pytest.mark.parametrize("as_given", [int, torch.tensor])
@pytest.mark.parametrize(
    "function",
    [
        lambda x, dim: x.sum() * x.size(dim),
        lambda x, dim: x.sum() * x.stride(dim),
        lambda x, dim: x.sum() * len(x.split(2, dim)),
        lambda x, dim: x.sum() * len(x.chunk(4, dim)),
        lambda x, dim: x.sum() * len(torch.unbind_copy(x, dim)),
        lambda x, dim: x.sum() * x.flatten(dim).ndim,
        lambda x, count: x.sum() * torch.combinations(x[0, 0], 2 - count).ndim,
    ],
)
def test_a_number_that_decides_a_size_a_rank_or_how_many_results_there_are(function, as_given):
    agree(function, lambda: [(numbered(1, 3, 8), as_given(dim)) for dim in (0, 1, 2, 0)])


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_size_that_depends_on_values_outlasts_a_reshape_in_place(backend):
    def function(x):
        chosen = x[x > 1]
        before = chosen.size(0)
        chosen.unsqueeze_(0)
        between = chosen.shape
        return before, between, chosen.t_().shape, chosen

    stats = agree(function, lambda: [(numbered(5) * scale,) for scale in (1, 2, 0.4)], backend)
    assert (stats.recordings, stats.graph_breaks) == (1, 0)


def test_reshaping_in_place_what_may_be_the_input():
    def function(x):
        (x + 1).sum()
        x.contiguous().unsqueeze_(0)
        return x * 2, x.shape

    agree(function, lambda: [(numbered(size),) for size in (3, 4, 5)])


@pytest.mark.parametrize(
    "are_one", [lambda a, b: id(a) == id(b), lambda a, b: a in {b}, lambda a, b: id(a) in {id(b)}]
)
def test_whether_a_result_is_its_operand_can_depend_on_sizes(are_one):
    def function(x):
        turned = x.t()
        return turned + are_one(turned.contiguous(), turned)

    agree(function, lambda: [(numbered(rows, 3),) for rows in (2, 3, 4, 1)])


def test_a_random_size_after_a_write_that_is_too_large_to_save():
    def function(x):
        x.add_(1)
        return x[: random.randint(2, 9)].view(-1, 1).sum()

    assert agree(function, lambda: [(torch.zeros(100_000),) for _ in range(3)]).recordings == 1


def test_data_for_a_tensor_that_mixes_tensors_with_a_range():
    stats = agree(lambda x: torch.tensor([range(2), [x.sum(), 1]]), lambda: [(numbered(3),)])
    assert stats.graph_breaks == 0


def test_a_template_that_reads_a_tensors_attributes():
    def with_gradient(scale):
        weight = torch.nn.Parameter(numbered(2))
        weight.grad = numbered(2) * scale
        return (weight,)

    template = "{0.grad} {0.is_leaf}"
    stats = agree(template.format, lambda: [with_gradient(scale) for scale in (1, 2)])
    assert (stats.recordings, stats.graph_breaks) == (1, 0)


@pytest.mark.parametrize(
    "operands", [lambda x: ("a", x.sum()), lambda x: (x, x.sum().item())], ids=["tensor", "number"]
)
def test_a_format_that_fails_for_some_values_fails_in_its_place(operands):
    def function(x):
        try:
            return "%s %d" % operands(x)
        except ValueError:
            return "not a number"

    agree(function, lambda: [(numbered(2) * scale,) for scale in (1, 2, math.nan, 3)])


def test_item_takes_no_argument():
    with pytest.raises(TypeError, match="takes no arguments"):
        magneto.compile(lambda x: x.sum().item(1), backend="eager")(numbered(2))
