"""Research code is one graph, and leaves what eager leaves: results, state and gradients.

PYTHONPATH=tests python tests/research/test_research_models.py [--torch-compile] [name or file ...]
"""

import collections
import copy
import importlib
import random
import sys
import warnings

import numpy as np
import pytest
import torch
from research_cases import CASES
from torch.utils import _pytree as pytree

import magneto
from support import CountingBackend, assert_same

for theme in "losses layers functions models assorted branching vision sequences".split():
    importlib.import_module(f"research_{theme}")

pytestmark = pytest.mark.filterwarnings("ignore")

CALLS = 4
BRANCHING = [name for name, case in CASES.items() if case.branches]
BREAKING = [name for name, case in CASES.items() if case.breaks]
WHOLE = [name for name in CASES if name not in BRANCHING + BREAKING]
# One graph for the recorder, which PyTorch's compilers refuse: they ask for a tensor's values.
NEEDING_VALUES = {"AlignmentFreeLoss", "KernelDensity", "MeanOverLengths"}
NEEDING_VALUES |= {"DurationExpander", "HardExampleMining", "SortedEncoder", "PaddedTagger"}
NEEDING_VALUES |= {"PowerOfTwoScale", "PrototypeLoss", "ThresholdByQuantile", "StripeMasking"}
NEEDING_VALUES_IN_INDUCTOR = {"BilinearPooling", "ContrastivePairs", "MemoryQueue", "RandomShift"}
NEEDING_VALUES_IN_INDUCTOR |= {"MessagePassing", "OneHotByLoop", "TemperedContrast"}
MODES = [
    ("eager", True),
    pytest.param("eager", False, marks=pytest.mark.slow),
    pytest.param("aot_eager", True, marks=pytest.mark.slow),
    pytest.param("inductor", True, marks=pytest.mark.slow),
]


def seed(value=0):
    """For the CPU alone, which is several times faster."""
    random.seed(value)
    np.random.seed(value)
    torch.default_generator.manual_seed(value)


def frozen(value):
    if isinstance(value, torch.Tensor):
        return value.detach().clone().requires_grad_(value.requires_grad)
    return (
        copy.copy(value) if isinstance(value, (np.ndarray, np.generic, int, float)) else type(value)
    )


def attributes(model):
    """Parameters, buffers and whatever else `forward` may have set."""
    return {
        name: {key: value for key, value in vars(module).items() if "hook" not in key}
        for name, module in model.named_modules()
    }


def history(case, model, call, training):
    seen = []
    for step in range(CALLS):
        seed(step)
        inputs = case.draw()
        inputs[0].requires_grad_(training)
        with torch.set_grad_enabled(training):
            result = call(*inputs)
        tensors = [each for each in pytree.tree_leaves(result) if isinstance(each, torch.Tensor)]
        if training and (losses := [t.square().mean() for t in tensors if t.requires_grad]):
            sum(losses).backward()
        state = {
            "result": result,
            "inputs": inputs,
            "attributes": attributes(model),
            "gradients": [each.grad for each in (*model.parameters(), *inputs)],
            "next draws": (torch.rand(1), np.random.rand()),
        }
        seen.append(pytree.tree_map(frozen, state))
        model.zero_grad()
    return seen


def is_identical(got, want):
    """A quick way past `assert_same`, which it implies."""
    if type(got) is not type(want):
        return False
    if isinstance(want, torch.Tensor):
        alike = (got.dtype, got.requires_grad) == (want.dtype, want.requires_grad)
        return alike and torch.equal(got, want)
    if isinstance(want, dict):
        return is_identical(list(got.items()), list(want.items()))
    if isinstance(want, (list, tuple)):
        return len(got) == len(want) and all(map(is_identical, got, want))
    if isinstance(want, np.ndarray):
        return got.dtype == want.dtype and np.array_equal(got, want)
    return got == want


def compare(case, backend, training, **settings):
    def build():
        seed()
        return case.build().train(training)

    reference, model, counter = build(), build(), CountingBackend(backend)
    compiled = magneto.compile(model, backend=counter, **settings)
    want = history(case, reference, reference, training)
    got = history(case, model, compiled, training)
    if not is_identical(got, want):
        assert_same(got, want, loose=backend == "inductor")
    return counter, magneto.stats(compiled)


@pytest.mark.parametrize(("backend", "training"), MODES)
@pytest.mark.parametrize("name", WHOLE)
def test_model_is_one_graph(name, backend, training):
    needing = NEEDING_VALUES | (NEEDING_VALUES_IN_INDUCTOR if backend == "inductor" else set())
    if backend != "eager" and name in needing:
        assert compare(CASES[name], backend, training)[0].runs > 0
        return
    counter, stats = compare(CASES[name], backend, training, fullgraph=True)
    assert stats.recordings <= CASES[name].recordings
    assert counter.runs == stats.graph_runs == CALLS - stats.recordings


@pytest.mark.parametrize(("backend", "training"), MODES)
@pytest.mark.parametrize("name", BRANCHING)
def test_model_that_branches_on_values_is_right(name, backend, training):
    counter, _ = compare(CASES[name], backend, training)
    assert counter.runs > 0


@pytest.mark.parametrize(("backend", "training"), MODES)
@pytest.mark.parametrize("name", BREAKING)
def test_model_that_still_breaks_is_right(name, backend, training):
    _, stats = compare(CASES[name], backend, training)
    assert stats.recordings > 0


@pytest.mark.parametrize("name", BREAKING)
def test_model_still_breaks_for_the_reason_given(name):
    with pytest.raises(magneto.GraphBreakError, match=CASES[name].breaks):
        compare(CASES[name], "eager", True, fullgraph=True)


def run_magneto(case):
    counter, stats = compare(case, "eager", True, fullgraph=True)
    if not 0 < counter.runs == stats.graph_runs == CALLS - stats.recordings:
        raise RuntimeError(f"not every replay ran the graph to its end: {stats}")


def run_torch_compile(case):
    torch.compiler.reset()
    seed()
    model = case.build().train()
    history(case, model, torch.compile(model, backend="eager", fullgraph=True), True)


def count_whole_models(run, chosen):
    """Prints the counts, without the models that branch on values. Gives how many are wrong."""
    whole, tried, wrong = collections.Counter(), collections.Counter(), 0
    for name, case in CASES.items():
        file = case.build.__module__
        if case.branches or (chosen and name not in chosen and file not in chosen):
            continue
        tried[file] += 1
        try:
            run(case)
        except Exception as error:
            wrong += (differs := run is run_magneto and isinstance(error, AssertionError))
            detail = " ".join(str(error).split())[:260]
            print(f"{'wrong' if differs else 'split'}: {name}: {detail}", flush=True)
        else:
            whole[file] += 1
    for file, count in tried.items():
        print(f"{file}: {whole[file]} of {count} in one graph")
    print(f"total: {whole.total()} of {tried.total()} in one graph")
    return wrong


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    run = run_torch_compile if "--torch-compile" in sys.argv else run_magneto
    sys.exit(count_whole_models(run, [arg for arg in sys.argv[1:] if arg[0] != "-"]) > 0)
