"""What a graph's runner tells of its tier, and of when its kernels came."""

import torch

import magneto
from magneto import _journal
from magneto._runtime.graphs import GraphRunner


def test_the_tier_and_the_journal_follow_the_kernels(kernels, monkeypatch):
    runners, arrivals, compile = [], [], GraphRunner.compile

    def noting(self, *args, **kwargs):
        runners.append(self)
        return compile(self, *args, **kwargs)

    monkeypatch.setattr(GraphRunner, "compile", noting)
    monkeypatch.setattr(_journal, "note_kernels", lambda *args: arrivals.append(args[2:]))

    def fn(x):
        return x.sin() * 3

    kernels.gate.clear()
    magneto.compile(fn)(torch.ones(8))
    assert (runners[0].tier, arrivals) == (1, [])
    kernels.gate.set()
    magneto.wait()
    assert runners[0].tier == 2

    magneto.reset()
    magneto.compile(fn)(torch.ones(8))
    assert runners[1].tier == 2
    (building, first_is_cached), (loading, second_is_cached) = arrivals
    assert building > 0 and loading > 0 and second_is_cached and not first_is_cached
