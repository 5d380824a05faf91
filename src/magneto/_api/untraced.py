"""The runtime's interface on a Python that Magneto cannot trace: calls run eagerly, uncounted."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from magneto._stats import Stats


@dataclass(frozen=True)
class Settings:
    backend: object
    fullgraph: bool
    dynamic: bool | None
    verify: bool


class Dispatcher:
    def __init__(self, target: object, settings: Settings, watcher: object, limit: object) -> None:
        pass

    def call(self, fn: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return fn(*args, **kwargs)

    def stats(self) -> Stats:
        return Stats()

    def traces(self) -> list[Any]:
        return []

    def reset(self) -> None:
        pass


Borrower = Dispatcher


def reset_all() -> None:
    pass


def reset_target(fn: object) -> None:
    pass


def total_stats() -> Stats:
    return Stats()


def target_stats(fn: object) -> Stats:
    return Stats()


def target_traces(fn: object) -> list[Any]:
    return []
