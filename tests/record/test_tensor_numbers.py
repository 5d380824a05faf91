"""Floats that come out of tensors and go back into operations, on AOTAutograd's backends."""

from unittest import mock

import pytest
import torch

import magneto
from magneto._backends import variants
from support import CountingBackend

BACKENDS = ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)]


def assert_exact(function, backend, calls, recordings=1):
    counter = CountingBackend(backend)
    compiled = magneto.compile(function, backend=counter, fullgraph=True)
    for args in calls:
        torch.testing.assert_close(compiled(*args), function(*args), rtol=1e-13, atol=0)
    assert magneto.stats(compiled).recordings == recordings
    assert counter.runs == len(calls) - recordings


@pytest.mark.parametrize("backend", BACKENDS)
def test_they_keep_their_precision_range_and_fractions(backend):
    def scale(x, numbers):
        first, second = numbers[0].item(), numbers[1].item()
        return x * first, x * max(0.001, second), x.add(x, alpha=min(first, second, 0.75))

    pairs = [(0.1, 0.3), (1e300, 0.7), (1 + 2**-40, 1e-9), (2.5, 1.5)]
    x = torch.rand(20, dtype=torch.float64)
    assert_exact(scale, backend, [(x, torch.tensor(each, dtype=x.dtype)) for each in pairs])


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_float_that_varies_beside_one_causes_no_compile(backend):
    def move(x, rate):
        return x.add(x, alpha=max(0.5, x.sum().item()) * rate)

    calls = [(torch.full((4,), n / 8, dtype=torch.float64), 0.9**n) for n in range(1, 7)]
    with mock.patch.object(variants, "call_backend", wraps=variants.call_backend) as compiles:
        assert_exact(move, backend, calls, recordings=2)
    assert compiles.call_count == 2
