"""Changes to torch that last for one block."""

from __future__ import annotations

import logging
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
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


def quiet_fakes() -> AbstractContextManager[None]:
    """An operation that fails on fake tensors logs its traceback, besides raising."""
    return replaced(logging.getLogger("torch._subclasses.fake_tensor"), "disabled", True)
