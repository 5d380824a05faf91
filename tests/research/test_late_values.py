"""What is known only once a graph has run: numbers from tensors, ranks, lengths and the time."""

import copy
import math
import time

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import rnn

import magneto
from support import CountingBackend, assert_same

SLOW = [pytest.param(name, marks=pytest.mark.slow) for name in ("aot_eager", "inductor")]
every_backend = pytest.mark.parametrize("backend", ["eager", *SLOW])
USES = {
    "int to a float": lambda x, v: 2**v,
    "int to an int": lambda x, v: 2 ** math.ceil(v),
    "int to a negative int": lambda x, v: 2 ** -math.ceil(v),
    "float to an int": lambda x, v: 0.5 ** int(v),
    "np.sqrt": lambda x, v: np.sqrt(v),
    "np.mean": lambda x, v: np.mean([v, v * 2, 1]),
    "np.array": lambda x, v: torch.from_numpy(np.array([[v, 1], [2, v]], np.float32)),
    "np.float32": lambda x, v: np.float32(3) * v,
    "threshold": lambda x, v: F.threshold(x + 1, v, v * 2),
    "leaky_relu": lambda x, v: F.leaky_relu(-x, v),
    "hardtanh": lambda x, v: F.hardtanh(x * 3, 0.0, v),
}


def outcome(call, *args):
    try:
        return call(*args)
    except (ArithmeticError, AssertionError, RuntimeError, TypeError, ValueError) as error:
        return type(error)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@every_backend
@pytest.mark.parametrize("name", USES)
def test_uses_of_an_item(name, backend):
    def fn(x):
        result = USES[name](x, x.sum().item())
        return x * result, result

    counter = CountingBackend(backend)
    compiled = magneto.compile(fn, backend=counter, fullgraph=backend == "eager")
    for value in (1.5, 3.5, 0.25, 2.0, 0.0, -2.5, 70.0, 2e3, math.inf, math.nan, 6.5):
        x = torch.tensor([value], dtype=torch.float64)
        assert_same(outcome(compiled, x), outcome(fn, x), loose=True)
    assert counter.runs >= 3
    assert backend != "eager" or magneto.stats(compiled).recordings == 1


def test_an_exponent_that_changes_its_sign_makes_the_power_a_break():
    def fn(x):
        return x * 2 ** x.sum().item() + 1

    compiled = magneto.compile(fn, backend="eager")
    for value in (2, 3, -1, -2, 2, -3, 4):
        assert_same(compiled(torch.tensor([value])), fn(torch.tensor([value])))
    before = magneto.stats(compiled).graph_runs
    assert_same(compiled(torch.tensor([-4])), fn(torch.tensor([-4])))
    assert magneto.stats(compiled).graph_runs == before + 2


def positives(x):
    kept = x[(x > 0).nonzero().squeeze()]
    return kept * 2, kept.dim()


def with_positives(count):
    return torch.arange(6.0) - 5 + count


@every_backend
def test_squeezed_indices_are_one_graph_unless_there_is_just_one(backend):
    compiled = magneto.compile(positives, backend=backend, fullgraph=True)
    for count in (3, 2, 0, 1, 5):
        assert_same(compiled(with_positives(count)), positives(with_positives(count)))
    stats = magneto.stats(compiled)
    assert (stats.recordings, stats.graph_runs) == (1, 3)


@every_backend
def test_squeezed_indices_may_select_fill_and_be_returned_for_any_count(backend):
    def fn(x):
        index = torch.nonzero(x > 0).squeeze()
        return torch.index_select(x, 0, index), x.clone().index_fill_(0, index, -1.0), [index] * 2

    compiled = magneto.compile(fn, backend=backend, fullgraph=True)
    for count in (1, 3, 0, 1, 5):
        assert_same(got := compiled(with_positives(count)), fn(with_positives(count)))
        assert got[2][0] is got[2][1]
    stats = magneto.stats(compiled)
    assert (stats.recordings, stats.graph_runs) == (1, 4)


@pytest.mark.parametrize("first", [1, 3])
@pytest.mark.parametrize(
    "use",
    [
        len,
        list,
        str,
        int,
        copy.deepcopy,
        nn.Buffer,
        torch.autograd.Variable,
        lambda i: (i.shape, i.ndim, i.numel(), i.tolist(), i.numpy(), i.grad, i.is_leaf),
        lambda i: (i.unsqueeze_(0) is i, i),
        lambda i: (i.add_(1), i.data, torch.arange(9)[i]),
        lambda i: (setattr(i, "data", i * 2), i.requires_grad_(False)),
        lambda i: (setattr(i, "note", 1), i + i.note, i.resize_(0)),
        lambda i: (magneto.graph_break(), i.dim()),
    ],
)
def test_any_other_use_of_squeezed_indices_is_right(use, first):
    def fn(x):
        return use((x > 0).nonzero().squeeze())

    compiled = magneto.compile(fn, backend="eager")
    for count in (first, first, 2, 1, 0, 4, 1):
        assert_same(outcome(compiled, with_positives(count)), outcome(fn, with_positives(count)))
    assert magneto.stats(compiled).graph_runs > 0


def test_a_single_squeezed_index_makes_the_squeeze_a_break():
    compiled = magneto.compile(positives, backend="eager")
    for count in (3, 2, 1, 1, 2, 3, 4):
        assert_same(compiled(with_positives(count)), positives(with_positives(count)))
    before = magneto.stats(compiled)
    assert before.graph_breaks > 0
    for count in (1, 4):
        assert_same(compiled(with_positives(count)), positives(with_positives(count)))
    assert magneto.stats(compiled).graph_runs == before.graph_runs + 4


@every_backend
def test_packed_sequences_follow_their_lengths(backend):
    lstm, gru = nn.LSTM(2, 3, bidirectional=True), nn.GRU(6, 2)

    def fn(x, lengths):
        out, (hidden, _) = lstm(rnn.pack_padded_sequence(x.sin(), lengths, enforce_sorted=False))
        padded, sizes = rnn.pad_packed_sequence(gru(out)[0])
        return padded.cos(), padded.size(0), sizes, hidden

    counter = CountingBackend(backend)
    compiled = magneto.compile(fn, backend=counter, fullgraph=backend == "eager")
    for lengths in ([4, 2, 1], [1, 3, 3], [2, 2, 2], [0, 1, 2], [1, 1, 4]):
        args = torch.randn(4, 3, 2), torch.tensor(lengths)
        assert_same(outcome(compiled, *args), outcome(fn, *args), loose=True)
    assert counter.runs >= 3
    assert backend != "eager" or magneto.stats(compiled).recordings == 1


PAUSE = 0.02


def slow_backend(gm, examples):
    def run(*inputs):
        time.sleep(PAUSE)
        return gm(*inputs)

    return run


def test_clocks_are_read_on_their_own_side_of_the_graph():
    def fn(x, log):
        log["start"] = start = time.perf_counter()
        y = x.sin()
        log["took"] = [time.perf_counter() - start]
        return y

    compiled = magneto.compile(fn, backend=slow_backend, fullgraph=True)
    compiled(torch.ones(2), {})
    for _ in range(2):
        before = time.perf_counter()
        compiled(torch.ones(2), log := {})
        assert before <= log["start"]
        assert PAUSE <= log["took"][0] <= time.perf_counter() - before
    assert magneto.stats(compiled).graph_runs == 2


def test_a_clock_between_tensor_operations_is_a_break():
    def fn(x):
        start, y = time.perf_counter(), x.sin()
        middle, y = time.perf_counter(), y.cos().exp()
        return middle - start, time.perf_counter() - middle, y

    with pytest.raises(magneto.GraphBreakError, match="a clock is read between"):
        magneto.compile(fn, backend="eager", fullgraph=True)(torch.ones(2))
    compiled = magneto.compile(fn, backend=slow_backend)
    for _ in range(2):  # the second call finds that the times vary
        compiled(torch.ones(2))
    assert min(compiled(torch.ones(2))[:2]) >= PAUSE
