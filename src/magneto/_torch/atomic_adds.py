"""Up to torch 2.13, a vectorised C++ kernel cannot be written if all its lanes add to one place.

The backward of `interpolate` from a single pixel can have such a kernel.
"""

from __future__ import annotations

from contextlib import AbstractContextManager
from typing import Any
from unittest import mock

from magneto._torch.patching import replaced


def an_index_for_each_lane() -> AbstractContextManager[None]:
    from torch._inductor.codegen.cpp import CppVecKernel
    from torch._inductor.virtualized import ops

    original: Any = CppVecKernel.store
    index_expr = ops.index_expr

    def store(kernel: Any, name: str, index: Any, value: Any, mode: Any = None) -> Any:
        def vector_expr(*args: Any) -> Any:
            made = index_expr(*args)
            return made if made.value.is_vec else type(made)(kernel.broadcast(made.value))

        if mode != "atomic_add":
            return original(kernel, name, index, value, mode)
        with mock.patch.object(ops, "index_expr", vector_expr):
            return original(kernel, name, index, value, mode)

    return replaced(CppVecKernel, "store", store)
