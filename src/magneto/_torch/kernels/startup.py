"""Gets a worker ready to compile."""

from __future__ import annotations

import contextlib
import os
import re
import threading

import torch


def registered_operators() -> frozenset[str]:
    return frozenset(name.partition(".")[0] for name in torch._C._dispatch_get_all_op_names())


def import_compiler(uses_cuda: bool) -> None:
    from torch._inductor.async_compile import maybe_warm_pool

    _make_builds_atomic()
    if uses_cuda:
        maybe_warm_pool()
    else:
        # It mostly waits for child processes, so it can overlap with imports and tracing.
        threading.Thread(target=_probe_processor, daemon=True).start()

    import torch._inductor.compile_fx  # noqa: F401


def _probe_processor() -> None:
    from torch._inductor.cpu_vec_isa import pick_vec_isa

    with contextlib.suppress(Exception):  # a compile that needs the answer reports the error
        pick_vec_isa()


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
