"""Runs one function eagerly and compiled, on equal states that are made afresh for each call."""

import torch

import magneto
from support import assert_same


def agree(fn, *makers, recordings, **settings):
    """Calls `fn(x, *make())` twice for each maker, and compares the results and the arguments.

    The second call of each pair has to be a replay that runs a graph.
    """
    compiled = magneto.compile(fn, backend="eager", **settings)

    def observe(call, make):
        args = make()
        try:
            return call(torch.arange(3.0), *args), args
        except Exception as error:
            return error, args

    for make in makers or [tuple]:
        want = observe(fn, make)
        assert_same(observe(compiled, make), want)
        before = magneto.stats(compiled)
        assert_same(observe(compiled, make), want)
        after = magneto.stats(compiled)
        assert after.replays == before.replays + 1
        assert after.graph_runs > before.graph_runs
    assert magneto.stats(compiled).recordings == recordings
    return compiled


def replayed(fn, backend="eager", **settings):
    """Wraps `fn` so that a call asserts that it was a replay; `.record` makes any other call."""
    compiled = magneto.compile(fn, backend=backend, **settings)

    def replay(*args):
        before = magneto.stats(compiled)
        try:
            return compiled(*args)
        finally:
            assert magneto.stats(compiled).replays == before.replays + 1

    replay.record = compiled
    return replay


class Key:
    def __init__(self, name):
        self.name = name

    def __hash__(self):
        return hash(self.name)

    def __eq__(self, other):
        return isinstance(other, Key) and self.name == other.name

    def __repr__(self):
        return f"Key({self.name!r})"


class Box:
    def __init__(self, **fields):
        vars(self).update(fields)
