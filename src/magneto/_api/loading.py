"""Imports the runtime on first use, or its substitute on a Python that Magneto cannot trace."""

from __future__ import annotations

import importlib
import sys
from types import ModuleType

from magneto._collector import collecting_seldom
from magneto._errors import warn_once


def _can_trace() -> bool:
    from magneto._bytecode import versions

    return versions.SUPPORTED


def runtime() -> ModuleType:
    name = "magneto._runtime" if _can_trace() else "magneto._api.untraced"
    with collecting_seldom():
        return importlib.import_module(name)


def warn_if_unsupported() -> None:
    if not _can_trace():
        python = f"{sys.implementation.name} {sys.version_info.major}.{sys.version_info.minor}"
        warn_once(
            "unsupported Python",
            f"This release of Magneto cannot trace {python}, so everything runs uncompiled. "
            "Upgrade torch-magneto, or use a Python version that it supports.",
        )
