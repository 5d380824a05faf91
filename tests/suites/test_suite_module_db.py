"""torch's own module samples, recorded on some values and replayed on others.

PYTHONPATH=tests python tests/suites/test_suite_module_db.py [--backend NAME] [name ...]
"""

import sys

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

SAMPLES = 3


def samples(entry, training, seed):
    torch.manual_seed(seed)
    found = entry.module_inputs_func(
        entry, device="cpu", dtype=torch.float32, requires_grad=False, training=training
    )
    found = [each for each in found if each.forward_input is not None]
    return found[:: max(1, (len(found) - 1) // (SAMPLES - 1))][:SAMPLES]


def call(module, args, kwargs):
    result = module(*args, **kwargs)
    return result, sizes_in(result)


def state_of_module(seen):
    module, *rest = seen["args"]
    return seen | {"args": [dict(module.state_dict()), *rest]}


def verdicts(names=(), backend="eager"):
    from torch.testing._internal.common_modules import module_db

    for entry in module_db:
        if names and entry.module_cls.__name__ not in names:
            continue
        for training in (True, False):
            for pair in zip(samples(entry, training, 0), samples(entry, training, 1)):
                made_with = pair[0].constructor_input
                module = entry.module_cls(*made_with.args, **made_with.kwargs).train(training)
                first, second = ((s.forward_input.args, s.forward_input.kwargs) for s in pair)
                second = with_other_tensors(first, second)
                with torch.set_grad_enabled(training):
                    calls = (module, *first), (module, *second)
                    verdict = judge(call, *calls, state_of_module, backend)
                yield entry.name, *verdict


@pytest.mark.slow
def test_no_module_sample_is_wrong():
    counts = report(verdicts())
    assert counts[WRONG] == 0
    assert counts[ONE_GRAPH] >= 0.9 * (counts.total() - counts[UNUSABLE]) > 400


if __name__ == "__main__":
    sys.exit(main(verdicts))
