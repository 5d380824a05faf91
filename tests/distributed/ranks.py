"""Runs scenarios on two ranks under torchrun. A launch is slow, so one serves many of them.

To try some by hand: `python tests/distributed/ranks.py ranks_ddp.buffers ...`.
"""

import datetime
import faulthandler
import importlib
import os
import signal
import socket
import subprocess
import sys
import tempfile
import traceback
from pathlib import Path

HERE = Path(__file__).parent
PATIENCE = 600  # seconds for one scenario, after which it counts as hung
PASSED = "passed"


def torchrun(*arguments, timeout=PATIENCE, processes=2):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    command = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={processes}"]
    command += ["--master-addr=127.0.0.1", f"--master-port={port}", *map(str, arguments)]
    path = os.pathsep.join([str(HERE.parent), *filter(None, [os.environ.get("PYTHONPATH")])])
    loopback = next(name for _, name in socket.if_nameindex() if name.startswith("lo"))
    env = os.environ | {"GLOO_SOCKET_IFNAME": loopback, "OMP_NUM_THREADS": "1", "PYTHONPATH": path}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, env=env, **pipes) as launcher:
        try:
            output, errors = launcher.communicate(timeout=timeout)
        except BaseException:
            launcher.send_signal(signal.SIGTERM)  # which it passes on to the ranks
            raise
    return subprocess.CompletedProcess(command, launcher.returncode, output, errors)


def outcomes(names):
    """For each scenario, PASSED or what went wrong. A failure ends a launch, and another begins."""
    found = {}
    while left := [name for name in names if name not in found]:
        with tempfile.TemporaryDirectory() as folder:
            done = torchrun(__file__, folder, *left, timeout=PATIENCE * len(left))
            for name in left:
                reports = [path.read_text() for path in sorted(Path(folder).glob(f"{name}-?"))]
                if reports != [PASSED] * 2:
                    found[name] = "\n".join(reports) if any(reports) else done.stderr[-6000:]
                    found[name] += f"\n(reports from {len(reports)} ranks)"
                    break
                found[name] = PASSED
    return found


def _run_as_rank(folder, names):
    import torch
    import torch.distributed as dist

    import magneto

    dist.init_process_group("gloo", timeout=datetime.timedelta(seconds=PATIENCE))
    for name in names:
        faulthandler.dump_traceback_later(PATIENCE, exit=True)
        report = Path(folder, f"{name}-{dist.get_rank()}")
        module, function, *arguments = name.split(".")
        magneto.reset()
        torch.manual_seed(0)
        try:
            getattr(importlib.import_module(module), function)(*arguments)
            dist.barrier()
        except BaseException:
            report.write_text(traceback.format_exc())
            os._exit(1)
        report.write_text(PASSED)
        dist.barrier()  # so that a failure of the next one cannot end a rank before it has written
    dist.destroy_process_group()


if __name__ == "__main__":
    if "RANK" in os.environ:
        _run_as_rank(sys.argv[1], sys.argv[2:])
    else:
        for scenario, outcome in outcomes(sys.argv[1:]).items():
            print(f"{scenario}: {outcome}")
