"""Gets a worker ready to compile."""

from __future__ import annotations

import contextlib
import os
import re
import threading
from collections.abc import Callable

import torch


def registered_operators() -> frozenset[str]:
    return frozenset(name.partition(".")[0] for name in torch._C._dispatch_get_all_op_names())


def import_compiler(gpu: int | None) -> None:
    """Chores that wait for a driver, a disk or a child process run in threads meanwhile."""
    chores = [] if gpu is None else _start_gpu_chores(gpu)

    from torch._inductor.cpu_vec_isa import pick_vec_isa

    _make_builds_atomic()
    if gpu is None:
        _in_thread(pick_vec_isa)

    import torch._inductor.compile_fx  # noqa: F401

    for chore in chores:
        chore.join()
    if chores:
        _fork_triton_compilers()


def _in_thread(chore: Callable[[], object]) -> threading.Thread:
    def run() -> None:
        with contextlib.suppress(Exception):  # a compile that needs it will report the error
            chore()

    thread = threading.Thread(target=run, daemon=True)
    thread.start()
    return thread


def _start_gpu_chores(gpu: int) -> list[threading.Thread]:
    try:
        from triton.runtime import cache, driver
    except ImportError:
        return []

    def start_drivers() -> None:
        torch.cuda.set_device(gpu)
        square = torch.ones(8, 8, device="cuda")
        torch.addmm(square[0], square, square)
        driver.active.get_current_target()

    return [_in_thread(start_drivers), _in_thread(lambda: cache.triton_key())]


def _fork_triton_compilers() -> None:
    """Inductor would start them from a new interpreter, which takes seconds to import torch."""
    from torch._inductor import config
    from torch._inductor.async_compile import maybe_warm_pool

    method = os.environ.get("TORCHINDUCTOR_WORKER_START", "fork")
    with contextlib.suppress(Exception), config.patch(worker_start_method=method):
        maybe_warm_pool()


def _make_builds_atomic() -> None:
    """A worker can be ended at any moment, and Inductor trusts any file that it finds."""
    from torch._inductor import cpp_builder

    original = cpp_builder.run_compile_cmd

    def run_compile_cmd(cmd_line: str, cwd: str) -> None:
        output = re.search(r" -o (/[^\s'\"]+\.(?:so|o|gch|pch))(?= |$)", cmd_line)
        if output is None:
            return original(cmd_line, cwd)
        partial = f"{output[1]}.partial"  # Inductor holds a lock on the name
        original(cmd_line[: output.start(1)] + partial + cmd_line[output.end(1) :], cwd)
        os.replace(partial, output[1])

    cpp_builder.run_compile_cmd = run_compile_cmd
