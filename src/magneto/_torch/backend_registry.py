"""The backends that are registered with PyTorch. Listing or finding one imports `torch._dynamo`."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any


def registered_names() -> list[str]:
    from torch._dynamo.backends.registry import list_backends

    return list_backends(exclude_tags=())


def find_registered(name: str) -> Callable[..., Any] | None:
    from torch._dynamo.backends.registry import lookup_backend

    return lookup_backend(name) if name in registered_names() else None


def is_aot_compiler(compiler: object) -> bool:
    """Whether this is `compile_fx` or was made by `aot_autograd`. Imports neither."""
    inductor = sys.modules.get("torch._inductor.compile_fx")
    common = sys.modules.get("torch._dynamo.backends.common")
    return (inductor is not None and compiler is inductor.compile_fx) or (
        common is not None and isinstance(compiler, common.AotAutograd)
    )
