"""Keeps a Python float from `item()` a double inside Inductor's C++ kernels.

Inductor passes it as a C `float`, and torch 2.11 takes the `max` or `min` of such as of integers.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any
from unittest import mock

_NARROW, _WIDE = "const float", "const double"
# Inductor's binding, which follows the kernel in one file, has no way to read a double.
_READS_A_DOUBLE = """
#ifndef MAGNETO_READS_A_DOUBLE
#define MAGNETO_READS_A_DOUBLE
#define PY_SSIZE_T_CLEAN
#include <Python.h>
template <typename T> static inline T parse_arg(PyObject* args, size_t n);
template <> inline double parse_arg<double>(PyObject* args, size_t n) {
    double number = PyFloat_AsDouble(PyTuple_GET_ITEM(args, n));
    if (PyErr_Occurred()) throw std::runtime_error("a kernel takes a float here");
    return number;
}
#endif
"""


@contextmanager
def floats_as_doubles() -> Iterator[None]:
    from torch._inductor.codegen.common import KernelArgs
    from torch._inductor.codegen.cpp import KernelGroup
    from torch._inductor.codegen.cpp_utils import CppPrinter

    with ExitStack() as patches:

        def wrap(owner: type, name: str, wrapper: Any) -> None:
            original = getattr(owner, name)
            method = lambda *args, **kwargs: wrapper(original, *args, **kwargs)  # noqa: E731
            patches.enter_context(mock.patch.object(owner, name, method))

        wrap(KernelArgs, "cpp_argdefs", _widened_parameters)
        wrap(KernelGroup, "codegen_group", _with_reader)
        wrap(CppPrinter, "_print_Max", partial(_extreme, "max"))
        wrap(CppPrinter, "_print_Min", partial(_extreme, "min"))
        yield


def _widened_parameters(original: Any, *args: Any, **kwargs: Any) -> tuple[list[str], ...]:
    definitions, operands, types = original(*args, **kwargs)
    for at, kind in enumerate(types):
        if kind == _NARROW:
            definitions[at], types[at] = definitions[at].replace(_NARROW, _WIDE), _WIDE
    return definitions, operands, types


def _with_reader(original: Any, *args: Any, **kwargs: Any) -> str:
    source: str = original(*args, **kwargs)
    return source + _READS_A_DOUBLE if f"{_WIDE} ks" in source else source


def _extreme(name: str, original: Any, printer: Any, expression: Any) -> str:
    if expression.is_integer:
        return str(original(printer, expression))
    operands = ", ".join(f"static_cast<double>({printer._print(arg)})" for arg in expression.args)
    return f"std::{name}<double>({{{operands}}})"
