"""The default backend replays in both tiers, with nothing asked for."""

import collections

import pytest
import torch

import magneto
from magneto._cuda_graphs import experience, runner, trial

pytestmark = pytest.mark.gpu


@pytest.fixture
def counts(monkeypatch, tmp_path):
    monkeypatch.setattr(runner, "counts", collections.Counter())
    monkeypatch.setenv("MAGNETO_CACHE_DIR", str(tmp_path))
    monkeypatch.delenv("MAGNETO_BACKGROUND")
    with torch.no_grad():
        yield runner.counts


def deep_model():
    layers = [(torch.nn.Linear(32, 32), torch.nn.Tanh()) for _ in range(12)]
    return torch.nn.Sequential(*sum(layers, ())).cuda()


def serve(compiled, model, times):
    inputs = [torch.randn(4, 32, device="cuda") for _ in range(times)]
    results = [(compiled(x), torch.cuda.synchronize())[0] for x in inputs]
    torch.testing.assert_close(results, [model(x) for x in inputs])


def test_both_tiers_are_replayed(counts, monkeypatch):
    # However busy the GPU is.
    monkeypatch.setattr(experience.Prospect, "kernels_dominate", lambda self: False)
    monkeypatch.setattr(trial.Trial, "verdict", lambda self: trial.Verdict.KEEP)
    model = deep_model()
    compiled = magneto.compile(model)
    serve(compiled, model, 6)
    assert (counts["captures"], counts["replays"]) == (1, 4)
    magneto.wait()
    serve(compiled, model, 60)
    assert (counts["captures"], counts["failures"]) == (2, 0)
    assert magneto.stats(compiled).recordings == 1


def test_without_the_background_nothing_is_timed(counts):
    model = deep_model()
    serve(magneto.compile(model, background=False), model, 20)
    assert counts["captures"] == 1
    assert counts["replays"] >= 17  # autotuning can put the capture off by a call


def test_a_mode_can_decline(counts):
    model = deep_model()
    serve(magneto.compile(model, options={"triton.cudagraphs": False}), model, 6)
    assert not counts
