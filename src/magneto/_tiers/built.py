"""What a worker sends back, and how it becomes a callable."""

from __future__ import annotations

import enum
import pickle
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from magneto._backends.attempt import Compiled, NeedsConcreteValues
from magneto._backends.layers import Layer, with_layers
from magneto._store import folder
from magneto._torch.kernels.bundled import BundledKernels
from magneto._torch.kernels.lean import LeanKernels

KIND = "kernels"


class Form(enum.Enum):
    LEAN = "they load with no compiler"
    BUNDLED = "they load through Inductor"
    UNCOMPILED = "none are better than the recorded graph"
    LOCAL = "this process compiles them, with whatever a worker left in torch's caches"


class CompileFailed(RuntimeError):
    """Inductor raised in a worker process."""


@dataclass
class Failure:
    text: str
    traceback: str
    needs_values: bool

    def error(self) -> Exception:
        error = (NeedsConcreteValues if self.needs_values else CompileFailed)(self.text)
        error.add_note(f"In the worker process:\n{self.traceback}")
        return error


@dataclass
class Built:
    """One variant of a graph."""

    form: Form
    conditions: list[str]
    kernels: bytes = b""
    layers: Sequence[Layer] = ()
    remark: str = ""  # why it is not lean
    is_makeshift: bool = False  # another try may do better, so it is not kept

    def load(self) -> Compiled:
        kernels: LeanKernels | BundledKernels = pickle.loads(self.kernels)
        compiled = load_lean(kernels) if isinstance(kernels, LeanKernels) else kernels.load()
        return with_layers(compiled, self.layers)


def load_lean(kernels: LeanKernels, use_cache: bool = True) -> Compiled:
    if use_cache and kernels.files and (path := folder.unpacked(KIND, "files", kernels.files)):
        try:
            return kernels.load(path)
        except ImportError:
            pass  # the cache may be on a disk that allows no execution
    with tempfile.TemporaryDirectory(prefix="magneto-", ignore_cleanup_errors=True) as temporary:
        for name, binary in kernels.files.items():
            Path(temporary, name).write_bytes(binary)
        return kernels.load(Path(temporary))
