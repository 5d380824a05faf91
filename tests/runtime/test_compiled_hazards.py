"""Where a compiler's own rules differ from eager's, and where a backend misbehaves."""

import pytest
import torch

import magneto
from support import assert_same

BACKENDS = ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)]


def agree(fn, calls, backend, **settings):
    compiled = magneto.compile(fn, backend=backend, **settings)
    for make in calls:
        assert_same(compiled(*make()), fn(*make()), loose=True)
    return magneto.stats(compiled)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("fn", [lambda x, k: x * (k * k * k % 11), lambda x, k: x + k % 7])
def test_ints_do_not_wrap_at_64_bits(fn, backend):
    numbers = (2, 3, 4, -9, 2**31, 2**40, 2**70, 2**71)
    calls = [lambda k=k: (torch.ones(2, dtype=torch.long), k) for k in numbers]
    stats = agree(fn, calls, backend)
    assert stats.recordings <= 4 <= stats.graph_runs


def is_positive_definite(x, _):
    try:
        torch.linalg.cholesky(x)
    except torch.linalg.LinAlgError:
        return x * 0
    return x + 1


def is_in_range(x, index):
    try:
        x[index].sum()
    except IndexError:
        return x * 0
    return x + 1


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("fn", [is_positive_definite, is_in_range])
def test_an_unused_operation_still_raises(fn, backend):
    def good():
        return torch.eye(2), torch.tensor([0])

    stats = agree(fn, [good, good, lambda: (-torch.eye(2), torch.tensor([5])), good], backend)
    assert (stats.recordings, stats.graph_runs) == (1, 2)


@pytest.mark.filterwarnings("ignore:An output with one or more elements")
def test_an_out_tensor_of_other_sizes_is_resized():
    def fn(x, out):
        torch.add(x, 1, out=out)
        return out.shape, out * 2

    rows = [(2, 2), (3, 3), (3, 1), (4, 2), (5, 5)]
    calls = [lambda a=a, b=b: (torch.ones(a, 3), torch.zeros(b, 3)) for a, b in rows]
    assert agree(fn, calls, "aot_eager", dynamic=True).replays == 2


def test_a_call_outside_a_mode_follows_one_inside():
    compiled, x = magneto.compile(lambda x: x + torch.ones(1), backend="eager"), torch.ones(2)
    with torch.device("cpu"):
        compiled(x)
    assert [compiled(x).tolist() for _ in range(2)] == [[2, 2]] * 2
    assert magneto.stats(compiled).graph_runs == 1


def test_lazy_buffers():
    model = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.LazyBatchNorm1d())
    compiled, x = magneto.compile(model, backend="eager"), torch.randn(4, 2)
    for _ in range(4):
        assert_same(compiled(x), model(x))
    assert model[1].num_batches_tracked == 8 and magneto.stats(compiled).graph_runs >= 2


def test_a_backend_that_gives_too_few_results_costs_one_warning(monkeypatch):
    monkeypatch.delenv("MAGNETO_STRICT")
    compiled = magneto.compile(lambda x: x * 2, backend=lambda gm, _: lambda *args: ())
    with pytest.warns(magneto.MagnetoWarning, match="0 results") as caught:
        assert [compiled(torch.ones(1)).item() for _ in range(3)] == [2, 2, 2]
    assert len(caught) == 1


@pytest.mark.parametrize("backend", ["eager", "aot_eager"])
def test_an_unknown_mode_is_refused_by_backends_that_have_none(backend):
    with pytest.raises(ValueError, match="reduce-overhead"):
        magneto.compile(torch.sin, backend=backend, mode="fast")


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(
    "fn", [lambda x, k: x * (k.item() * 2654435761 % 11), lambda x, k: x * k.item() * k.item()]
)
def test_items_do_not_wrap_and_may_be_taken_twice(fn, backend):
    calls = [lambda k=k: (torch.ones(2), torch.tensor(k)) for k in (2, 3, 4, 5, 2**40)]
    assert agree(fn, calls, backend).graph_runs >= 1


def replaces_data(x, y):
    y.data = x * 3
    return x + 1


def freezes(x, y):
    y.requires_grad_(False)
    return x + 1


def sets_grad(x, y):
    y.grad = torch.ones(2)
    return x + (x.grad is None)


@pytest.mark.parametrize("fn", [replaces_data, freezes, sets_grad])
def test_a_change_to_one_tensor_object_reaches_only_its_other_names(fn):
    def sharing():
        x = torch.ones(2)
        return x.detach().requires_grad_(), x.detach().requires_grad_()

    def same():
        return (torch.ones(2, requires_grad=True),) * 2

    assert agree(fn, [sharing, same, sharing, same], "eager").replays == 2


@pytest.mark.parametrize("calls", [[(2, 0.5), (0, 0.5), (5, 0.5)], [(5, 0.5), (5, 0.0), (5, 0.25)]])
def test_dropout_that_once_gave_its_operand_back(calls):
    compiled = magneto.compile(lambda x, p: (torch.dropout(x, p, True), x + 1)[1], backend="eager")
    for rows, p in calls * 2:
        assert torch.equal(compiled(torch.ones(rows, 9), p), torch.full((rows, 9), 2.0))
    assert magneto.stats(compiled).graph_runs >= 3


@pytest.mark.parametrize("backend", ["eager", *BACKENDS])
def test_a_slice_of_a_weight_is_set_without_gradients(backend):
    def fn(weight):
        with torch.no_grad():
            weight[:, 1] = -1.5
        return weight * 2

    calls = [lambda: (torch.ones(2, 3, requires_grad=True),)] * 3
    assert agree(fn, calls, backend, fullgraph=True).graph_runs == 2
