"""Shared set-up. It imports no torch, so that the interpreter's tests run on a bare Python."""

import os
import sys

import pytest

import magneto

# A fault that Magneto would survive with a warning must fail the test.
os.environ["MAGNETO_STRICT"] = "1"

pytest.register_assert_rewrite("support")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not pytest.importorskip("torch").cuda.is_available():
        pytest.skip("needs CUDA")


@pytest.fixture(autouse=True)
def fresh_magneto():
    if "magneto._runtime" in sys.modules:
        magneto.reset()
    if "torch" in sys.modules:
        sys.modules["torch"].manual_seed(0)
