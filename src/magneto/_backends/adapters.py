"""Layers that only change the arguments of compiled code."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

Compiled = Callable[..., Sequence[Any]]


def adapted(compiled: Compiled, adapt: Compiled) -> Compiled:
    def run(*args: Any) -> Sequence[Any]:
        return compiled(*adapt(*args))

    run.adaptation = compiled, adapt  # type: ignore[attr-defined]
    return run


def take_apart(run: Compiled) -> tuple[Compiled, list[Compiled]]:
    """The code under the outermost adapters, and those in the order in which they apply."""
    adapters = []
    while parts := getattr(run, "adaptation", None):
        run = parts[0]
        adapters.append(parts[1])
    return run, adapters
