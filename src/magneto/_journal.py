"""One record for each compile. It holds text and numbers alone, so it keeps nothing alive."""

from __future__ import annotations

import contextlib
import copy
import io
import itertools
import os
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from dataclasses import asdict, astuple, dataclass, field, fields
from typing import Any, NamedTuple

from magneto._config import config
from magneto._marks import control

RECORDED, LOADED = "recorded", "loaded"
_STARTS_A_FORMULA = ("=", "+", "-", "@", "\t", "\r", "\n")


@dataclass
class Record:
    """One trace that was recorded, or loaded from the disk cache."""

    function: str
    backend: str
    origin: str  # RECORDED or LOADED
    filename: str  # with `line`, where the trace begins
    line: int
    recompile: str = ""  # why the earlier traces would not do
    graph_break: str = ""  # why it ends before the call does
    op_count: int = 0
    guard_count: int = 0
    trace_seconds: float = 0.0  # to record or load it
    backend_seconds: float = 0.0  # for which the call then waited for the backend
    kernel_seconds: float = 0.0  # from asking for Inductor's kernels until they came
    kernels: str = ""  # "built" or "cached", once they have come
    started: float = field(default_factory=time.time)
    process: int = field(default_factory=os.getpid)
    thread: int = field(default_factory=threading.get_native_id)
    number: int = 0


class Records(list[Record]):
    """Oldest first. Both exports give the text, and write it too if they are given a path."""

    def to_json(self, path: str | os.PathLike[str] | None = None) -> str:
        import json

        return _written(json.dumps([asdict(record) for record in self], indent=1) + "\n", path)

    def to_csv(self, path: str | os.PathLike[str] | None = None) -> str:
        import csv

        text = io.StringIO()
        writer = csv.writer(text)
        writer.writerow(column.name for column in fields(Record))
        writer.writerows(map(_as_cell, astuple(record)) for record in self)
        return _written(text.getvalue(), path)


def _as_cell(value: Any) -> Any:
    """A spreadsheet shows what follows an apostrophe as text."""
    is_formula = type(value) is str and (
        value.startswith(_STARTS_A_FORMULA) or value.lstrip().startswith(_STARTS_A_FORMULA)
    )
    return f"'{value}" if is_formula else value


def _written(text: str, path: str | os.PathLike[str] | None) -> str:
    if path is not None:
        name = os.fspath(path)  # `open` would take a number for a file descriptor
        with open(name, "w", encoding="utf-8", errors="backslashreplace", newline="") as file:
            file.write(text)
    return text


@dataclass
class Costs:
    """The sums over the compiles of one callable. Each is a field of `Stats` too."""

    cached_traces: int = 0
    cached_kernels: int = 0
    built_kernels: int = 0
    record_seconds: float = 0.0
    load_seconds: float = 0.0
    backend_seconds: float = 0.0
    kernel_seconds: float = 0.0


class Build(NamedTuple):
    started: float
    seconds: float
    is_cached: bool


@dataclass(eq=False)
class Compile:
    """A record, and what is still added to it when kernels come."""

    record: Record
    costs: Costs
    builds: list[Build] = field(default_factory=list)
    read_at: list[tuple[str, int]] = field(default_factory=list)  # the values that had changed


# Each is called as a compile ends, with the `_runtime.traces.Trace` that it has made.
listeners: list[Callable[[Compile, Any], None]] = []
_records: deque[Record] = deque()
_numbers = itertools.count(1)
_under_way: ContextVar[Compile | None] = ContextVar("compile", default=None)


@contextlib.contextmanager
def under_way(compile: Compile) -> Iterator[None]:
    token = _under_way.set(compile)
    try:
        yield
    finally:
        _under_way.reset(token)


def current() -> Compile | None:
    """The compile that is handing a graph to its backend in this thread."""
    return _under_way.get()


def note_kernels(compile: Compile | None, started: float, seconds: float, is_cached: bool) -> None:
    """Kernels have come for a graph, `seconds` after they were asked for at `time.time()`.

    `compile` is what `current()` gave when the graph was handed over.
    """
    if compile is not None:
        compile.builds.append(Build(started, seconds, is_cached))
        compile.record.kernel_seconds += seconds
        compile.record.kernels = "cached" if all(b.is_cached for b in compile.builds) else "built"
        compile.costs.kernel_seconds += seconds
        compile.costs.cached_kernels += is_cached
        compile.costs.built_kernels += not is_cached


def add(record: Record) -> None:
    record.number = next(_numbers)
    _records.append(record)
    _trim()


def _trim() -> None:
    limit = config.record_limit
    with contextlib.suppress(IndexError):  # another thread was quicker
        while len(_records) > limit:
            _records.popleft()


@control
def records() -> Records:
    """A record of each of the latest compiles, up to `config.record_limit`, oldest first.

    The list has `to_json(path=None)` and `to_csv(path=None)`.
    """
    _trim()
    return Records(map(copy.copy, _records.copy()))


@control
def clear_records() -> None:
    """Forgets what `records()` would give. Traces and counts stay."""
    _records.clear()
