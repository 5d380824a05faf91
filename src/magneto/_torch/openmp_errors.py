"""Lets a failed check in one of Inductor's parallel C++ kernels raise instead of aborting.

An exception that leaves an OpenMP loop iteration terminates the process. We catch it inside the
iteration, skip the work that remains, and throw it again after the parallel region.
"""

from __future__ import annotations

import re
from contextlib import AbstractContextManager
from typing import Any

from magneto._torch.patching import replaced

_THROWS = re.compile(r"TORCH_CHECK\(|\bthrow\b")
_OPEN_REGION = "{ std::atomic<bool> region_failed{false}; std::exception_ptr region_error;"
_CLOSE_REGION = "if (region_error) std::rethrow_exception(region_error); }"
_OPEN_WORK = "if (!region_failed.load(std::memory_order_relaxed)) try {"
_CLOSE_WORK = (
    "} catch (...) { if (!region_failed.exchange(true)) region_error = std::current_exception(); }"
)


def errors_leave_parallel_regions() -> AbstractContextManager[None]:
    from torch._inductor.codegen.cpp import KernelGroup

    original = KernelGroup.codegen_group

    def codegen_group(*args: Any, **kwargs: Any) -> str:
        return catch_in_parallel_regions(original(*args, **kwargs))

    return replaced(KernelGroup, "codegen_group", codegen_group)


def catch_in_parallel_regions(source: str) -> str:
    lines = source.split("\n")
    before: dict[int, str] = {}
    after: dict[int, str] = {}
    for start, line in enumerate(lines):
        if not line.lstrip().startswith("#pragma omp parallel"):
            continue
        region = _block_after(lines, start, 1)
        if region is None or not _THROWS.search("\n".join(lines[start : region[1]])):
            continue
        before[start], after[region[1]] = _OPEN_REGION, _CLOSE_REGION
        for index in range(start, region[1]):
            if shared := re.match(r"\s*#pragma omp (parallel for|for|single)\b", lines[index]):
                collapsed = re.search(r"collapse\((\d+)\)", shared.string)
                if work := _block_after(lines, index, int(collapsed[1]) if collapsed else 1):
                    after[work[0]], before[work[1]] = _OPEN_WORK, _CLOSE_WORK
    if not before:
        return source
    result = ["#include <atomic>", "#include <exception>"]
    for index, line in enumerate(lines):
        result += filter(None, (before.get(index), line, after.get(index)))
    return "\n".join(result) + "\n"


def _block_after(lines: list[str], start: int, depth: int) -> tuple[int, int] | None:
    """The lines of the braces of the block that is nested `depth` deep after line `start`."""
    openings = [index for index in range(start, len(lines)) if lines[index].strip() == "{"]
    if len(openings) < depth:
        return None
    first, level = openings[depth - 1], 0
    for index in range(first, len(lines)):
        level += lines[index].count("{") - lines[index].count("}")
        if level == 0:
            return first, index
    return None
