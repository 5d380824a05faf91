"""Shared set-up. It imports no torch, so that the interpreter's tests run on a bare Python."""

import atexit
import os
import shutil
import signal
import sys
import tempfile

import pytest

import magneto
from magneto._store import upkeep

# A fault that Magneto would survive with a warning must fail the test.
os.environ["MAGNETO_STRICT"] = "1"
# Otherwise a test of Inductor would be over before its kernels were built.
os.environ["MAGNETO_BACKGROUND"] = "0"

# The user's own cache is never touched. Registered first, the removal runs after every save.
os.environ["MAGNETO_CACHE_DIR"] = tempfile.mkdtemp(prefix="magneto-tests-")
os.environ.pop("MAGNETO_CACHE", None)
atexit.register(shutil.rmtree, os.environ["MAGNETO_CACHE_DIR"], ignore_errors=True)
# Nor is the folder for debug folders and scripts.
os.environ["MAGNETO_DEBUG_DIR"] = tempfile.mkdtemp(prefix="magneto-tests-debug-")
os.environ.pop("MAGNETO_REPRO", None)
atexit.register(shutil.rmtree, os.environ["MAGNETO_DEBUG_DIR"], ignore_errors=True)

# A shell's background job ignores Ctrl-C, and would pass that on to the programs that tests start.
signal.signal(signal.SIGINT, signal.default_int_handler)

pytest.register_assert_rewrite("support")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not pytest.importorskip("torch").cuda.is_available():
        pytest.skip("needs CUDA")


@pytest.fixture(autouse=True)
def fresh_magneto():
    if "magneto._runtime" in sys.modules:
        magneto.reset()
        sys.modules["magneto._runtime.persistence"].flush()
    upkeep.clear("index")  # so that no child process finds another test's traces
    if "torch" in sys.modules:
        sys.modules["torch"].manual_seed(0)
