"""Operations that are not probed, since one just like them was."""

import pytest
import torch
import torch.nn.functional as F

import magneto
from magneto._torch.dispatch import Probe
from support import assert_same, check


@pytest.fixture
def probed(monkeypatch):
    names, run = [], Probe.run

    def spy(self, function, args, kwargs):
        names.append(function.__name__)
        return run(self, function, args, kwargs)

    monkeypatch.setattr(Probe, "run", spy)
    return names


def test_like_layers_are_probed_once(probed):
    def layers(x):
        for _ in range(5):
            x = x.sin()[:, :3].softmax(dim=-1)
        return x

    check(layers, torch.randn(2, 3))
    assert probed == ["sin", "__getitem__", "softmax"]


def test_a_constant_or_metadata_makes_another_form(probed):
    def variants(x, wide, double, turned):
        return x + 1, x + 1.0, x + True, x + 2, wide + 1, double + 1, turned + 1, x + 1

    x = torch.randn(2, 2)
    check(variants, x, torch.randn(2, 3), x.double(), x.t())
    assert probed == ["add"] * 7


def test_a_mode_makes_another_form(probed):
    def twice(x):
        with torch.no_grad():
            quiet = x.sin()
        return quiet, x.sin()

    check(twice, torch.randn(2))
    assert probed == ["sin"] * 2


def test_every_write_is_seen():
    def update(a, b):
        F.relu(a), F.relu(b)
        return F.relu(a, inplace=True) + F.relu(b, inplace=True)

    check(update, -torch.ones(3), -torch.ones(3))


def test_every_draw_is_seen(probed):
    check(lambda x: (F.dropout(x, 0.5, False), F.dropout(x, 0.5), F.dropout(x, 0.5)), torch.ones(9))
    assert probed == ["dropout"] * 3


def test_every_size_that_depends_on_values_is_seen():
    def counts(a, b):
        return a.nonzero().sum(), torch.ones(b.nonzero().shape[0])

    compiled = magneto.compile(counts, backend="eager")
    for b in ([1, 1, 0], [1, 1, 0], [1, 1, 1]):
        args = torch.tensor([0, 1, 1]), torch.tensor(b)
        assert_same(compiled(*args), counts(*args))
    assert magneto.stats(compiled).graph_runs >= 2


def test_a_repeated_operation_may_still_fail(probed):
    def gather(table, first, second, total):
        table.index_select(0, first)
        total += 1
        return table.index_select(0, second)

    compiled = magneto.compile(gather, backend="eager")
    table, good, total = torch.randn(3), torch.tensor([0]), torch.zeros(20_000)
    for _ in range(3):
        compiled(table, good, good.clone(), total)
    with pytest.raises(IndexError):
        compiled(table, good, torch.tensor([7]), total)
    assert probed.count("index_select") == 1
    assert magneto.stats(compiled).recordings == 1
    assert total.unique().tolist() == [4]
