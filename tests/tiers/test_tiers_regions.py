"""Marked regions reach the worker, and what it builds of them needs no compiler to load."""

import torch

import magneto
from magneto._torch.kernels.lean import LeanKernels


def test_a_worker_compiles_a_region_once(kernels, monkeypatch):
    sources, load = [], LeanKernels.load

    def keeping_source(self, *args):
        sources.append(self.source)
        return load(self, *args)

    monkeypatch.setattr(LeanKernels, "load", keeping_source)
    layer = magneto.nested_compile_region(lambda x, w: (x @ w).tanh() + x)

    def stack(x, *weights):
        for weight in weights:
            x = layer(x, weight)
        return x

    def args():
        return torch.randn(4, 8), *(torch.randn(8, 8) for _ in range(3))

    compiled = magneto.compile(stack, background=False, fullgraph=True)
    compiled(*args())
    kernels.agree(compiled, stack, args)
    assert kernels.forms == ["LEAN"]
    assert sources[0].count("extern_mm(") == 1
