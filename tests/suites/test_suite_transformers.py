"""`transformers` architectures, recorded on one batch and replayed on another.

PYTHONPATH=tests python tests/suites/test_suite_transformers.py [--torch-compile] [name ...]
"""

import sys

import pytest
import torch
from architectures import ARCHITECTURES, build
from sample_runs import ONE_GRAPH, SPLIT, WRONG, judge, report


def verdicts(names=()):
    for name in names or ARCHITECTURES:
        model, inputs = build(name)
        with torch.no_grad():
            yield name, *judge(lambda kwargs, model=model: model(**kwargs), [inputs()], [inputs()])


def verdicts_of_torch_compile(names=()):
    for name in names or ARCHITECTURES:
        model, inputs = build(name)
        torch.compiler.reset()
        try:
            with torch.no_grad():
                torch.compile(model, backend="eager", fullgraph=True)(**inputs())
        except Exception as error:
            yield name, SPLIT, str(error)
        else:
            yield name, ONE_GRAPH, ""


@pytest.mark.slow
def test_no_architecture_is_wrong_and_most_are_one_graph():
    pytest.importorskip("transformers")
    counts = report(verdicts())
    assert counts[WRONG] == 0
    assert counts[ONE_GRAPH] >= 0.9 * len(ARCHITECTURES)


if __name__ == "__main__":
    run = verdicts_of_torch_compile if "--torch-compile" in sys.argv else verdicts
    sys.exit(report(run([arg for arg in sys.argv[1:] if arg[0] != "-"]))[WRONG] > 0)
