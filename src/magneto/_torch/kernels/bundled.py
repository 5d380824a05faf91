"""A compiled graph with AOTAutograd's own wrappers. Loading it imports Inductor."""

from __future__ import annotations

import contextlib
import os
import pickle
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any


@dataclass
class BundledKernels:
    entry: bytes
    binaries: dict[str, bytes]  # by their paths in Inductor's cache, where it looks first

    def load(self) -> Callable[..., Sequence[Any]]:
        """Call it under the grad and autocast state in which the graph will run."""
        from torch._functorch._aot_autograd.aot_autograd_result import (
            deserialize_bundled_cache_entry,
        )
        from torch._inductor import config
        from torch._inductor.runtime.runtime_utils import cache_dir

        from magneto._torch import aot, aot_repairs

        for name, binary in self.binaries.items():
            with contextlib.suppress(OSError):
                _put_back(Path(cache_dir(), name), binary)
        with (
            aot.aot_settings("", {}),
            aot_repairs.unwatched_first_run(),
            config.patch({"triton.cudagraphs": False}),
        ):
            return deserialize_bundled_cache_entry(pickle.loads(self.entry))


def _put_back(path: Path, binary: bytes) -> None:
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        partial = path.with_name(f"{path.name}.{os.getpid()}")
        partial.write_bytes(binary)
        partial.replace(path)
