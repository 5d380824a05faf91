"""The runtime's interface on a Python that Magneto cannot trace: calls run eagerly, uncounted."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import astuple, dataclass
from typing import Any


@dataclass(frozen=True)
class Settings:
    backend: object
    fullgraph: bool
    dynamic: bool | None


@dataclass(frozen=True)
class Stats:
    calls: int = 0
    recordings: int = 0
    replays: int = 0
    native_calls: int = 0
    graphs: int = 0
    graph_runs: int = 0
    graph_breaks: int = 0

    def __add__(self, other: Stats) -> Stats:
        return Stats(*map(sum, zip(astuple(self), astuple(other), strict=True)))


class Dispatcher:
    def __init__(self, target: object, settings: Settings) -> None:
        pass

    def call(self, fn: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return fn(*args, **kwargs)

    def stats(self) -> Stats:
        return Stats()

    def reset(self) -> None:
        pass


def reset_all() -> None:
    pass


def reset_target(fn: object) -> None:
    pass


def total_stats() -> Stats:
    return Stats()


def target_stats(fn: object) -> Stats:
    return Stats()
