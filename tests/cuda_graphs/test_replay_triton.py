"""A user's own Triton kernel inside a replayed graph."""

import pytest
import torch
from replay_helpers import real, work  # noqa: F401

from support import assert_same

# ruff: noqa: F811
pytestmark = pytest.mark.gpu
triton = pytest.importorskip("triton")
tl = pytest.importorskip("triton.language")


@triton.jit
def _next_row(row, out, WIDTH: tl.constexpr):
    columns = tl.arange(0, WIDTH)
    tl.store(out + columns, tl.load(row + WIDTH + columns))


def test_a_kernel_may_read_beyond_the_view_that_it_is_given(real):
    def fn(row):
        out = torch.empty_like(row)
        _next_row[(1,)](row, out, WIDTH=16)
        return work(out)

    compiled, table = real.compile(fn), real.randn(2, 16)
    for _ in range(6):
        table.normal_()
        assert_same(compiled(table[0]), work(table[1]))
    real.expect(captures=1, replays=4)
