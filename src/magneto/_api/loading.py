"""Imports the runtime on first use, or its substitute on a Python that Magneto cannot trace."""

from __future__ import annotations

import importlib
import sys
from types import ModuleType

from magneto._collector import collecting_seldom
from magneto._config import misspelt_variables
from magneto._errors import warn_once


def is_supported() -> bool:
    """Whether Magneto can trace this version of Python. If not, everything runs uncompiled."""
    from magneto._bytecode import versions

    return versions.SUPPORTED


def runtime() -> ModuleType:
    name = "magneto._runtime" if is_supported() else "magneto._api.untraced"
    with collecting_seldom():
        return importlib.import_module(name)


def why_unsupported() -> str:
    python = f"{sys.implementation.name} {sys.version_info.major}.{sys.version_info.minor}"
    return (
        f"This release of Magneto cannot trace {python}, so everything runs uncompiled. "
        "Upgrade torch-magneto, or use a Python version that it supports."
    )


def warn_of_set_up() -> None:
    if not is_supported():
        warn_once("unsupported Python", why_unsupported())
    for message in misspelt_variables():
        warn_once(message, message)
