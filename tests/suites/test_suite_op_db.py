"""torch's own operator samples, recorded on some values and replayed on others.

PYTHONPATH=tests python tests/suites/test_suite_op_db.py [--backend NAME] [name ...]
"""

import itertools
import sys
from unittest import mock

import pytest
import torch
from sample_runs import (
    ONE_GRAPH,
    UNUSABLE,
    WRONG,
    judge,
    main,
    report,
    sizes_in,
    with_other_tensors,
)

SAMPLES = 3  # spread over the first 30 of an entry


def samples(entry, dtype, seed):
    torch.manual_seed(seed)
    found = list(itertools.islice(entry.sample_inputs("cpu", dtype, set_seed=False), 30))
    step = max(1, (len(found) - 1) // (SAMPLES - 1))
    return [((each.input, *each.args), each.kwargs) for each in found[::step][:SAMPLES]]


def with_gradients(sample):
    (first, *rest), kwargs = sample
    if isinstance(first, torch.Tensor) and first.is_floating_point():
        first = first.detach().requires_grad_()
    return (first, *rest), kwargs


def without_contents(seen):
    return seen | {"result": (seen["result"][1:] or [None])}


def verdicts(names=(), backend="eager"):
    from torch.testing._internal import common_methods_invocations as database

    def unseeded(function, *args, **kwargs):
        return function(*args, **kwargs)

    # The entries for random operators reseed around each call, which would hide a lost draw.
    with mock.patch.object(database, "wrapper_set_seed", unseeded):
        for entry in database.op_db:
            if not names or entry.name in names:
                yield from verdicts_of(entry, backend)


def verdicts_of(entry, backend):
    supported = entry.supported_dtypes("cpu")
    dtype = next((t for t in (torch.float32, torch.int64, torch.cfloat) if t in supported), None)
    if dtype is None:
        return
    view = without_contents if "empty" in entry.name else lambda seen: seen
    variants = {"": entry.op, " method": entry.method_variant, " in place": entry.inplace_variant}
    for first, second in zip(samples(entry, dtype, 0), samples(entry, dtype, 1)):
        for label, variant in variants.items():
            if variant is not None:

                def call(args, kwargs, variant=variant):
                    result = variant(*args, **kwargs)
                    return result, sizes_in(result)

                calls = first, with_other_tensors(first, second)
                if not label and dtype in entry.supported_backward_dtypes("cpu"):
                    calls = map(with_gradients, calls)
                yield entry.full_name + label, *judge(call, *calls, view, backend)


@pytest.mark.slow
def test_no_operator_sample_is_wrong():
    counts = report(verdicts())
    assert counts[WRONG] == 0
    assert counts[ONE_GRAPH] >= 0.95 * (counts.total() - counts[UNUSABLE]) > 2000


if __name__ == "__main__":
    sys.exit(main(verdicts))
