"""Helpers for any test that compiles something."""

import copy
import dataclasses
import os
import random
import subprocess
import sys
import textwrap

import numpy as np
import torch

import magneto

ROUNDING = {"rtol": 1e-4, "atol": 1e-5}  # for float32 results of generated kernels


class CountingBackend:
    """Keeps the graphs that it is handed, and counts how often they run."""

    def __init__(self, inner="eager"):
        self.inner = inner
        self.graphs = []
        self.runs = 0

    def __call__(self, gm, example_inputs, **settings):
        self.graphs.append(gm)
        compiled = magneto.lookup_backend(self.inner)(gm, example_inputs, **settings)

        def run(*values):
            self.runs += 1
            return compiled(*values)

        return run


def seed(value=0):
    random.seed(value)
    np.random.seed(value)
    torch.manual_seed(value)


def assert_same(got, want, loose=False, where="result"):
    """Deep equality of types, values and tensor metadata. `loose` allows kernels' rounding."""
    if isinstance(want, torch.Tensor):
        assert isinstance(got, torch.Tensor), f"{where}: {type(got).__name__} for a tensor"
        assert got.requires_grad == want.requires_grad, f"{where}: requires_grad differs"
        limits = ROUNDING if loose and want.dtype == torch.float32 else {}
        torch.testing.assert_close(
            got, want, equal_nan=True, msg=lambda message: f"{where}: {message}", **limits
        )
        return
    # By name, since a case that runs twice defines its classes twice.
    assert type(got).__name__ == type(want).__name__, f"{where}: {type(got)} for {type(want)}"
    if isinstance(want, np.ndarray):
        assert got.dtype == want.dtype, f"{where}: {got.dtype} for {want.dtype}"
        np.testing.assert_allclose(got, want, rtol=1e-5, atol=1e-6, err_msg=where)
    elif isinstance(want, dict):
        assert list(got) == list(want), f"{where}: keys {list(got)} for {list(want)}"
        for key in want:
            assert_same(got[key], want[key], loose, f"{where}[{key!r}]")
    elif isinstance(want, (list, tuple)):
        assert len(got) == len(want), f"{where}: length {len(got)} for {len(want)}"
        for index, pair in enumerate(zip(got, want)):
            assert_same(*pair, loose, f"{where}[{index}]")
    elif isinstance(want, (float, np.floating)):
        assert np.isclose(got, want, rtol=1e-5, atol=1e-7, equal_nan=True), (
            f"{where}: {got!r} for {want!r}"
        )
    elif got is not want and (fields := _fields(want)) is not None:
        assert_same(_fields(got), fields, loose, f"vars({where})")
    else:
        assert got == want, f"{where}: {got!r} for {want!r}"


def _fields(value):
    """The state of an object whose `==` would compare identity or choke on tensors."""
    if callable(value) and not isinstance(value, torch.nn.Module):
        return None
    if dataclasses.is_dataclass(value):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    if isinstance(value, BaseException):
        return {"args": value.args, **vars(value)}
    if type(value).__eq__ is object.__eq__ and hasattr(value, "__dict__"):
        return dict(vars(value))
    return None


def check(fn, *args, kwargs=None, backend="eager", graphs=1, recordings=1, **settings):
    """Runs `fn` natively, while recording and on replay, and asserts that all three agree.

    Each run has the same seeds and its own deep copy of the arguments, which are compared
    afterwards too. `graphs` (None: any number but 0) and `recordings` are the expected totals.
    Returns the CountingBackend.
    """

    def observe(call):
        own_args, own_kwargs = copy.deepcopy((args, kwargs or {}))
        seed()
        result = call(*own_args, **own_kwargs)
        return {"result": result, "args": own_args, "kwargs": own_kwargs, "next": torch.rand(1)}

    counter = CountingBackend(backend)
    compiled = magneto.compile(fn, backend=counter, **settings)
    loose = backend == "inductor"
    want = observe(fn)
    for _ in range(recordings):
        assert_same(observe(compiled), want, loose, "recording")
    for _ in range(2):
        runs = counter.runs
        assert_same(observe(compiled), want, loose, "replay")
        assert counter.runs > runs or graphs == 0, "the replay ran no graph"
    assert graphs in (None, len(counter.graphs)), f"{len(counter.graphs)} graphs for {graphs}"
    assert magneto.stats(compiled).recordings == recordings
    return counter


def run_python(source, folder, **environment):
    """Runs `source` as a script in a new process, where a variable set to None is removed."""
    script = folder / "script.py"
    script.write_text(textwrap.dedent(source))
    env = {key: value for key, value in (os.environ | environment).items() if value is not None}
    return subprocess.run([sys.executable, script], env=env, capture_output=True, text=True)
