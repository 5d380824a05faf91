"""Magneto: a tracing JIT front end for PyTorch.

>>> model = magneto.compile(model)
"""

from typing import TYPE_CHECKING

from magneto._api.compiling import compile
from magneto._api.control import reset, stats, traces, wait
from magneto._api.explaining import explain
from magneto._api.exporting import capture, export
from magneto._api.function_marks import (
    allow_in_graph,
    assume_constant_result,
    disable,
    disallow_in_graph,
    skip,
    substitute_in_graph,
)
from magneto._api.installing import install, uninstall
from magneto._api.loading import is_supported
from magneto._api.marks import mark_dynamic, mark_static, mark_static_address, maybe_mark_dynamic
from magneto._api.optimizing import optimize, optimize_assert, run
from magneto._api.packs import load_cache, pack_cache
from magneto._api.regions import nested_compile_region
from magneto._api.stances import set_stance
from magneto._api.stored import _load_compiled as _load_compiled
from magneto._config import config
from magneto._errors import ExportError, GraphBreakError, MagnetoWarning, ShapeMarkError
from magneto._intrinsics import graph_break, is_compiling
from magneto._journal import clear_records, records

__version__ = "0.1.0"

__all__ = [
    "ExportError",
    "GraphBreakError",
    "MagnetoWarning",
    "ShapeMarkError",
    "Stats",
    "allow_in_graph",
    "assume_constant_result",
    "capture",
    "clear_records",
    "compile",
    "config",
    "disable",
    "disallow_in_graph",
    "explain",
    "export",
    "graph_break",
    "install",
    "is_compiling",
    "is_supported",
    "list_backends",
    "load_cache",
    "lookup_backend",
    "mark_dynamic",
    "mark_static",
    "mark_static_address",
    "maybe_mark_dynamic",
    "nested_compile_region",
    "optimize",
    "optimize_assert",
    "pack_cache",
    "passes",
    "records",
    "register_backend",
    "reset",
    "run",
    "set_stance",
    "skip",
    "stats",
    "substitute_in_graph",
    "traces",
    "uninstall",
    "wait",
]

if TYPE_CHECKING:
    from magneto import passes
    from magneto._backends import list_backends, lookup_backend, register_backend
    from magneto._stats import Stats
else:
    # These names need torch, which `import magneto` alone does not load.

    def __getattr__(name: str) -> object:
        if name == "passes":
            import importlib

            return importlib.import_module("magneto.passes")
        if name == "Stats":
            from magneto._stats import Stats

            return Stats
        if name in ("list_backends", "lookup_backend", "register_backend"):
            from magneto import _backends

            return getattr(_backends, name)
        raise AttributeError(f"module 'magneto' has no attribute {name!r}")

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})


del TYPE_CHECKING
