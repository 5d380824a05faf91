"""Workers and stored kernels, as whole scripts meet them. None has a `__main__` guard."""

import json
import os
import subprocess
import sys
import time

import pytest

from support import run_python

SCRIPT = """
import json, os, sys, torch, magneto
from magneto._workers.pool import pool
print("started", file=sys.stderr)
compiled = magneto.compile(lambda x: (x.sin() * 3).relu())
compiled(torch.ones(8))
workers = lambda: [worker.pid for worker in list(pool.workers)]
"""
REPORT = """
magneto.wait()
with torch.profiler.profile() as profile:
    result = compiled(torch.ones(8))
assert torch.allclose(result, torch.ones(8).sin() * 3)
ran_eagerly = any(event.name == "aten::sin" for event in profile.events())
print(json.dumps([ran_eagerly, workers(), magneto.stats().recordings, loaded]))
"""
LOADED = """
loaded = [name for name in ("torch._inductor", "torch._dynamo", "sympy") if name in sys.modules]
"""


def has_ended(pid):
    for _ in range(200):
        try:
            os.kill(pid, 0)
            with open(f"/proc/{pid}/stat") as status:
                if status.read().rpartition(")")[2].split()[0] == "Z":
                    return True
        except ProcessLookupError:
            return True
        except FileNotFoundError:
            pass
        time.sleep(0.1)
    return False


def test_a_second_process_neither_records_nor_compiles(tmp_path):
    source = SCRIPT + REPORT.replace("magneto.wait()", "magneto.wait()" + LOADED)
    cache = {"MAGNETO_CACHE_DIR": str(tmp_path / "cache")}
    cold = run_python(source, tmp_path, **cache)
    assert cold.stderr.count("started") == 1, cold.stderr
    ran_eagerly, [worker], recordings, loaded = json.loads(cold.stdout)
    assert (ran_eagerly, recordings, loaded) == (False, 1, [])
    assert has_ended(worker)

    # Here the first call is already the kernels', so the second is the recorded graph's turn.
    source = source.replace("magneto.wait()", "compiled(torch.ones(8)); magneto.wait()")
    warm = run_python(source, tmp_path, **cache, TORCHINDUCTOR_CACHE_DIR=str(tmp_path / "empty"))
    assert json.loads(warm.stdout) == [False, [], 0, []], warm.stderr


@pytest.mark.parametrize("ending", ["", "os._exit(0)", "os.kill(os.getpid(), 9)"])
def test_no_worker_outlives_its_script(tmp_path, ending):
    source = f"{SCRIPT}\nwhile not workers(): pass\nprint(workers(), flush=True)\n{ending}"
    done = run_python(source, tmp_path, MAGNETO_CACHE_DIR=str(tmp_path / "cache"))
    [worker] = json.loads(done.stdout)
    assert has_ended(worker)


def test_code_with_no_file_and_no_cache(tmp_path):
    """As in a notebook."""
    done = subprocess.run(
        [sys.executable, "-"],
        input=SCRIPT + LOADED + REPORT,
        env=os.environ | {"MAGNETO_CACHE": "0"},
        cwd=tmp_path,
        capture_output=True,
        text=True,
    )
    assert json.loads(done.stdout)[0] is False, done.stderr


@pytest.mark.gpu
def test_the_first_attention_of_a_process_is_recorded_and_built_once(tmp_path):
    source = """
        import sys, torch, magneto
        from torch.nn.functional import scaled_dot_product_attention as attend
        compiled = magneto.compile(lambda x: attend(x, x, x).sin(), background=False)
        for _ in range(3):
            compiled(torch.ones(1, 2, 16, 16, device="cuda"))
        from magneto._workers.pool import pool
        print(magneto.stats().recordings, len(pool.workers), "torch._inductor" in sys.modules)
    """
    cache = {"MAGNETO_CACHE_DIR": str(tmp_path / "cache")}
    cold, warm = (run_python(source, tmp_path, **cache) for _ in range(2))
    assert (cold.stdout, warm.stdout) == ("1 1 False\n", "0 0 False\n"), cold.stderr + warm.stderr
