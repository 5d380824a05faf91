"""Watches what the tiers load and run."""

import threading

import torch

from magneto._tiers import built
from magneto._workers.pool import Pool, pool
from support import assert_same, seed


class Kernels:
    """The forms of the kernels that were loaded, how often they ran, and how many were built."""

    def __init__(self):
        self.forms, self.runs, self.built = [], 0, 0
        self.gate = threading.Event()  # while it is clear, no worker is given a request
        self.gate.set()

    def agree(self, compiled, fn, make_args, calls=2):
        """Results, arguments and later draws are eager's, and the kernels served each call."""
        for _ in range(calls):
            runs, seen = self.runs, []
            for callee in (compiled, fn):
                seed()
                args = make_args()
                seen.append((callee(*args), args, torch.rand(1)))
            assert_same(*seen, loose=True)
            assert self.runs > runs


def watch(monkeypatch):
    kernels, load, serve = Kernels(), built.Built.load, Pool._serve

    def counting_load(self):
        compiled = load(self)
        kernels.forms.append(self.form.name)

        def run(*args):
            kernels.runs += 1
            return compiled(*args)

        return run

    def gated_serve(self, worker, ticket):
        kernels.gate.wait()
        kernels.built += 1
        return serve(self, worker, ticket)

    pool.drop_queued()
    while pool.pending:
        pool.wait_for_change(pool.pending, 1)
    monkeypatch.setattr(built.Built, "load", counting_load)
    monkeypatch.setattr(Pool, "_serve", gated_serve)
    return kernels
