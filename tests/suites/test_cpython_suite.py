"""CPython's own tests pass under Magneto, but for those in `cpython_failures.toml`."""

import os
import subprocess
import sys

import cpython_suite
import pytest

pytestmark = pytest.mark.slow


def run_suite(*arguments):
    if not cpython_suite.find_tests():
        pytest.skip("this Python has no `test` package; MAGNETO_CPYTHON_TESTS can name a copy")
    # In a process of its own, since the tests patch builtins and change limits.
    command = [sys.executable, cpython_suite.__file__, "-v", *arguments]
    run = subprocess.run(command, capture_output=True, text=True, env=os.environ)
    assert run.returncode == 0, run.stdout + run.stderr
    passed, _, total = run.stdout.splitlines()[-1].split()[:3]
    return int(passed), int(total)


def test_the_language():
    passed, total = run_suite("language")
    assert total > 1000 and passed >= 0.99 * total
