"""What everything in the cache depends on, apart from the user's program."""

from __future__ import annotations

import functools
import hashlib
import os
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING

import magneto

if TYPE_CHECKING:
    import torch


def environment_key(devices: Iterable[torch.device] = ()) -> dict[str, str]:
    """Named parts, none of them a path. Only the GPUs among `devices` are looked at."""
    return _fixed_parts() | gpu_key(devices)


def gpu_key(devices: Iterable[torch.device]) -> dict[str, str]:
    import torch

    parts = {}
    for device in sorted({each for each in devices if each.type == "cuda"}, key=str):
        found = torch.cuda.get_device_properties(device)
        processors = found.multi_processor_count
        parts[str(device)] = f"{found.name} {found.major}.{found.minor} x{processors}"
    return parts


@functools.cache
def _fixed_parts() -> dict[str, str]:
    import torch

    return {
        "python": f"{sys.implementation.name} {sys.version.split()[0]} -O{sys.flags.optimize}",
        "torch": f"{torch.__version__} {torch.version.git_version}",
        "magneto": release(),
        "hardware": f"{sys.platform} {torch.backends.cpu.get_cpu_capability()} {_processor()}",
    }


@functools.cache
def release() -> str:
    return f"{magneto.__version__} {_source_fingerprint()}"


def _source_fingerprint() -> str:
    """By content, since another installation of the same release has other file times."""
    digest = hashlib.sha256()
    for folder, folders, names in os.walk(Path(magneto.__file__).parent):
        folders[:] = sorted(name for name in folders if name != "__pycache__")
        for name in sorted(names):
            if name.endswith((".py", ".c")):
                with open(os.path.join(folder, name), "rb", buffering=0) as source:
                    digest.update(name.encode() + source.read())
    return digest.hexdigest()[:16]


def _processor() -> str:
    """Its instruction sets: kernels are built for the very processor at hand."""
    try:
        with open("/proc/cpuinfo") as lines:
            flags = next(line for line in lines if line.startswith(("flags", "Features")))
    except (OSError, StopIteration):
        import platform

        flags = platform.processor()
    machine = os.uname().machine if hasattr(os, "uname") else ""
    return f"{machine} {hashlib.sha256(flags.encode()).hexdigest()[:16]}"
