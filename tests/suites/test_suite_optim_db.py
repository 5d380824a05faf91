"""torch's own optimizer samples, as whole steps with a scheduler.

PYTHONPATH=tests python tests/suites/test_suite_optim_db.py [--backend NAME] [name ...]
"""

import argparse
import copy
import itertools
import sys
import warnings

import pytest
import torch
from sample_runs import ONE_GRAPH, SPLIT, UNUSABLE, WRONG, report

import magneto
from support import assert_same

STEPS = 9


def train(entry, options, dtype, jit):
    torch.manual_seed(0)
    shapes = [(3, 4), (4, 2)] if entry.name == "Muon" else [(3, 4), (4,)]
    params = [torch.randn(shape, dtype=dtype, requires_grad=True) for shape in shapes]
    optimizer = entry.optim_cls(params, **copy.deepcopy(options))
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)

    def step(x):
        def closure():
            optimizer.zero_grad()
            loss = (x @ params[0] @ params[1]).abs().square().mean()
            loss.backward()
            for param in params if entry.only_supports_sparse_grads else ():
                param.grad = param.grad.to_sparse()
            return loss

        return optimizer.step(closure).detach()

    compiled, losses = jit(step), []
    for index in range(STEPS):
        losses.append((compiled if index else step)(torch.randn(5, 3, dtype=dtype)))
        scheduler.step()
    return compiled, (losses, params, optimizer.state_dict()["state"])


def judge(entry, options, dtype, backend):
    magneto.reset()
    try:
        _, want = train(entry, options, dtype, lambda step: step)
    except Exception as error:
        return UNUSABLE, repr(error)
    try:
        compiled, got = train(entry, options, dtype, lambda f: magneto.compile(f, backend=backend))
        assert_same(got, want, loose=backend != "eager")
    except Exception as error:
        return WRONG, repr(error)
    stats = magneto.stats(compiled)
    # One optimizer changes its formula after a few steps.
    is_one = not (stats.graph_breaks or stats.native_calls) and stats.recordings <= 2
    return (ONE_GRAPH if is_one and stats.graph_runs else SPLIT), f"{options} {stats}"


def verdicts(backend, names=(), limit=None):
    from torch.testing._internal.common_optimizers import optim_db

    for entry in optim_db:
        if names and entry.name not in names:
            continue
        forms = [{}, *({form: True} for form in entry.supported_impls if form != "differentiable")]
        dtypes = [torch.float32, *[torch.complex64] * entry.supports_complex]
        samples = entry.optim_inputs_func(device="cpu")[-(limit or 0) :]
        for sample, form, dtype in itertools.product(samples, forms, dtypes[: limit or None]):
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                verdict = judge(entry, sample.kwargs | form, dtype, backend)
            yield " ".join([entry.name, *form]), *verdict


def test_a_sample_of_each_optimizer_is_right():
    counts = report(verdicts("eager", limit=1))
    assert counts[WRONG] == 0
    assert counts[ONE_GRAPH] >= 22


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["eager", "aot_eager"])
def test_no_optimizer_sample_is_wrong(backend):
    counts = report(verdicts(backend))
    assert counts[WRONG] == 0
    assert counts[ONE_GRAPH] >= 0.85 * (counts.total() - counts[UNUSABLE]) > 200


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("names", nargs="*")
    parser.add_argument("--backend", default="eager")
    parser.add_argument("--limit", type=int, help="samples of each optimizer")
    args = parser.parse_args()
    magneto.config.background = False  # or a sample ends before its kernels are built
    sys.exit(report(verdicts(args.backend, args.names, args.limit))[WRONG] > 0)
