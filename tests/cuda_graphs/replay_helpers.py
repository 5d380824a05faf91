"""Compiles with the recorded graph under CUDA graphs, on a real GPU or a simulated one."""

import collections
import gc

import pytest
import torch
from simulated_gpu import SimulatedGpu

import magneto
from magneto._backends import Backend
from magneto._cuda_graphs import replaying, runner
from magneto._cuda_graphs.experience import Experience
from magneto._cuda_graphs.facts import GraphFacts, graph_facts
from magneto._cuda_graphs.inputs import InputRoles
from magneto._record.tensors.builder import GraphBuilder
from magneto._torch import ambient


class Rig:
    """While it is in place, the "eager" backend replays."""

    def __init__(self, monkeypatch, device, simulated=None):
        self.device, self.simulated = device, simulated
        self.may_time = False
        self.facts = []
        self.counts = collections.Counter()
        finish, finished = GraphBuilder.finish, []

        def finish_and_note(builder, *args):
            graph, traits, _ = outcome = finish(builder, *args)
            finished[:] = graph, traits
            return outcome

        def compile_with_replay(backend, gm, inputs):
            modes = ambient.Ambient(*ambient.current())
            self.facts.append(graph_facts(*finished, modes, may_time=self.may_time))
            wrap = replaying(*finished, modes, inputs, may_time=self.may_time)
            return wrap(gm.forward) if wrap else gm.forward

        monkeypatch.setattr(GraphBuilder, "finish", finish_and_note)
        monkeypatch.setattr(Backend, "compile", compile_with_replay)
        monkeypatch.setattr(runner, "counts", self.counts)
        monkeypatch.delenv("MAGNETO_CUDA_GRAPH_MB", raising=False)

    def compile(self, fn, **settings):
        return magneto.compile(fn, backend="eager", **settings)

    def randn(self, *sizes):
        return torch.randn(*sizes, device=self.device)

    def mlp(self, width=16):
        layers = [(torch.nn.Linear(width, width), torch.nn.Tanh()) for _ in range(3)]
        return torch.nn.Sequential(*sum(layers, ())).to(self.device)

    def expect(self, captures, replays=None, failures=0):
        found = self.counts["captures"], self.counts["replays"], self.counts["failures"]
        assert found == (captures, found[1] if replays is None else replays, failures), (
            found,
            self.facts,
        )


def _in_place(rig):
    with torch.no_grad():
        yield rig
    magneto.reset()
    gc.collect(1)


@pytest.fixture(params=["simulated", pytest.param("cuda", marks=pytest.mark.gpu)])
def rig(request, monkeypatch):
    if request.param == "cuda":
        yield from _in_place(Rig(monkeypatch, "cuda"))
    else:
        yield from _in_place(Rig(monkeypatch, "cpu", SimulatedGpu(monkeypatch)))


@pytest.fixture
def simulated(monkeypatch):
    yield from _in_place(Rig(monkeypatch, "cpu", SimulatedGpu(monkeypatch)))


@pytest.fixture
def real(monkeypatch):
    yield from _in_place(Rig(monkeypatch, "cuda"))


def wrapper(*inputs, **facts):
    """Puts any function of such inputs under CUDA graphs."""
    experience = Experience(GraphFacts(operations=10, **facts), InputRoles(inputs))
    return lambda run: runner.Replayer(run, experience).call


def work(x):
    """Enough operations to be worth capturing."""
    return ((x.sin() + 1).cos() * 2).tanh() - x
