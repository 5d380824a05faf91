"""Tells the program's own code from that of libraries."""

from __future__ import annotations

import io
import os
import types
from typing import Any

import torch

from magneto._trace import checks

_STANDARD_LIBRARY = os.path.dirname(os.__file__) + os.sep, "<frozen"
_TORCH = os.path.dirname(torch.__file__) + os.sep


def is_library(filename: str) -> bool:
    """Whether a message should rather point at the line that called this code."""
    installed = f"{os.sep}site-packages{os.sep}" in filename
    return filename.startswith(_TORCH) or (filename.startswith(_STANDARD_LIBRARY) and not installed)


def short_path(filename: str) -> str:
    """For messages: from the installed package's name on, or from the working folder."""
    within = filename.rpartition(f"-packages{os.sep}")[2]
    try:
        return within.removeprefix(os.getcwd() + os.sep)
    except OSError:  # the folder has been deleted
        return within


def is_stream(file: Any) -> bool:
    """Any other `write` is the program's own, and may change what the program reads next."""
    write = checks.inherited(type(file), "write")
    if not issubclass(type(file), io.IOBase):
        return False
    if type(write) is types.FunctionType:  # as a notebook's is
        return _is_installed(write.__code__.co_filename)
    return type(write) is types.MethodDescriptorType


def _is_installed(filename: str) -> bool:
    return is_library(filename) or f"-packages{os.sep}" in filename
