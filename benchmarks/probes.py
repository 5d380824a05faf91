"""What the benchmarks share: fresh processes, empty caches and peak memory."""

from __future__ import annotations

import argparse
import contextlib
import gc
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Collection, Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import torch

# For measuring memory. A fixed threshold makes glibc return each freed tensor to the system, so
# that resident memory follows live memory.
WHILE_RECORDING = {"MALLOC_MMAP_THRESHOLD_": "65536", "MAGNETO_CACHE": "0"}


@contextlib.contextmanager
def empty_caches() -> Iterator[None]:
    """For the processes that are started in the block."""
    with tempfile.TemporaryDirectory() as cache:
        folders = {"TORCHINDUCTOR_CACHE_DIR": f"{cache}/inductor", "MAGNETO_CACHE_DIR": cache}
        with mock.patch.dict(os.environ, folders):
            yield


def in_fresh_process(script: str, *arguments: str, **variables: str) -> dict[str, Any]:
    """The JSON object that `script` prints last, or its error."""
    env = os.environ | {"MAGNETO_STRICT": "1"} | variables
    command = [sys.executable, script, *arguments]
    done = subprocess.run(command, env=env, capture_output=True, text=True)
    if done.returncode:
        lines = done.stderr.strip().splitlines() or [f"exit status {done.returncode}"]
        return {"error": lines[-1][:200]}
    return json.loads(done.stdout.strip().splitlines()[-1])


def report(row: dict[str, Any]) -> None:
    rounded = {key: round(v, 4) if isinstance(v, float) else v for key, v in row.items()}
    print(json.dumps(rounded), flush=True)


def measure_each(
    measure: Callable[[str, str], dict[str, float]], kind: str, known: Collection[str]
) -> None:
    """The command line of a script that runs `measure(name, device)` in a process for each name."""
    script = sys.modules[measure.__module__]
    parser = argparse.ArgumentParser(description=str(script.__doc__).splitlines()[0])
    option, choices = f"--{kind}s", f"of: {', '.join(known)}"
    parser.add_argument(option, dest="names", default=",".join(known), help=choices)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--child", action="store_true", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.child:
        with torch.no_grad():
            print(json.dumps(measure(args.names, args.device)))
        return
    for name in args.names.split(","):
        flags = ["--child", option, name, "--device", args.device]
        report({kind: name} | in_fresh_process(str(script.__file__), *flags))


def status_mb(field: str) -> float:
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith(f"{field}:")) / 1024


def profile(call: Callable[[], Any], device: str = "cpu") -> tuple[Any, dict[str, float]]:
    """The call's result, and its seconds, peak memory and rise of that peak above the start.

    Memory is the process's resident size on CPU (Linux only), and torch's allocations on CUDA.
    """
    gc.collect()
    if device == "cpu":
        Path("/proc/self/clear_refs").write_text("5")  # restarts the high-water mark
        before = status_mb("VmRSS")
    else:
        torch.cuda.synchronize(device)
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_allocated(device) / 2**20
    start = time.perf_counter()
    result = call()
    if device != "cpu":
        torch.cuda.synchronize(device)
    seconds = time.perf_counter() - start
    cpu = device == "cpu"
    peak = status_mb("VmHWM") if cpu else torch.cuda.max_memory_allocated(device) / 2**20
    return result, {"seconds": seconds, "peak_mb": peak, "rise_mb": peak - before}
