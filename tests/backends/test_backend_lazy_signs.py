"""Inputs that are lazily conjugated or negated, under AOTAutograd."""

import pytest
import torch

import magneto
from support import assert_same


def numbers(size):
    return torch.arange(1.0, size + 1) * (1 + 2j)


@pytest.mark.parametrize(
    "views", [lambda x: (x, x.conj()), lambda x: (x.conj(), x), lambda x: (x.imag, x.conj().imag)]
)
def test_a_write_shows_with_the_right_sign_in_an_alias(views):
    def function(written, alias):
        written.mul_(2)
        return alias + 1

    compiled = magneto.compile(function, backend="aot_eager", fullgraph=True)
    for _ in range(3):
        got, want = numbers(4), numbers(4)
        assert_same((compiled(*views(got)), got), (function(*views(want)), want))
    assert (magneto.stats(compiled).recordings, magneto.stats(compiled).graph_runs) == (1, 2)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x.resolve_conj().mul_(2),
        lambda x: x.imag * 2,
        lambda x: torch.view_as_real(x.conj()) * 2,
    ],
)
def test_a_size_may_vary(function):
    compiled = magneto.compile(function, backend="aot_eager", fullgraph=True, dynamic=True)
    for size in (3, 4, 5):
        got, want = numbers(size).conj(), numbers(size).conj()
        assert_same((compiled(got), got), (function(want), want))
    assert (magneto.stats(compiled).recordings, magneto.stats(compiled).graph_runs) == (1, 2)
