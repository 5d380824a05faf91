"""Longer runs: the example, and the fine-tuning of a pretrained model."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


def output_of(script, *arguments):
    done = subprocess.run(
        [sys.executable, ROOT / script, *arguments], capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    return done.stdout.splitlines()


def test_the_example():
    assert output_of("examples/training.py")[-1] == "2 recordings, 198 runs of a graph"


@pytest.mark.slow
def test_fine_tuning_follows_eager():
    row = json.loads(output_of("benchmarks/fine_tuning.py", "--backends", "inductor")[-1])
    assert float(row["loss_error"]) < 1e-3
    assert float(row["weight_error"]) < 1e-2
    assert row["graphs"] <= 3
    assert row["graph_runs"] >= 45
