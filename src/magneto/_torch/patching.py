"""Changes to torch that last for one block."""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import Any


@contextmanager
def replaced(owner: Any, name: str, value: Any) -> Iterator[None]:
    """`owner` has the attribute itself, and not by inheritance."""
    original = vars(owner)[name]
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, original)


@contextmanager
def wrapped_kernels(op: Any, wrapper: Callable[..., Any]) -> Iterator[None]:
    """Each Python kernel that a tracer would use for `op` becomes `wrapper(kernel, ...)`."""
    kernels = {key: partial(wrapper, kernel) for key, kernel in op.py_kernels.items()}
    try:
        with replaced(op, "py_kernels", kernels):
            op._dispatch_cache.clear()
            yield
    finally:
        op._dispatch_cache.clear()


def quiet_fakes() -> AbstractContextManager[None]:
    """An operation that fails on fake tensors logs its traceback, besides raising."""
    return replaced(logging.getLogger("torch._subclasses.fake_tensor"), "disabled", True)
