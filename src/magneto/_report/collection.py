"""What is kept of each compile until the program ends, within bounds."""

from __future__ import annotations

import os
import sys
import threading
import time
from collections import Counter
from typing import TYPE_CHECKING, NamedTuple

from magneto._journal import Compile, Record
from magneto._report.destination import rank
from magneto._report.snapshots import Snapshots

if TYPE_CHECKING:
    from magneto._runtime.traces import Trace

MOST_COMPILES = 10_000
MOST_BREAKS = 10_000
# Whole traces cost memory now, and time to print at the end.
MOST_TRACES = 200
MOST_TRACES_FROM_A_LINE = 24
MOST_STEPS = 150_000  # operations and guards, in all of them


class Entry(NamedTuple):
    compile: Compile
    trace: Trace | None  # None if there was no room for it
    ending: Trace | None  # holds its break and nothing else

    @property
    def record(self) -> Record:
        return self.compile.record


class Collection:
    def __init__(self) -> None:
        self.process, self.rank, self.folder = os.getpid(), rank(), _working_folder()
        self.started = self.ended = time.time()
        self.program = ""
        self.entries: list[Entry] = []
        self.seen = 0  # compiles, with those that have no entry
        self.endings: dict[object, Trace] = {}  # one for each count of a break's hits
        self.thread_names: dict[int, str] = {}
        self.sources = Snapshots()
        self._traces_from: Counter[tuple[str, str, int]] = Counter()
        self._steps = 0
        self._is_closed = False
        self._lock = threading.RLock()

    def add(self, compile: Compile, trace: Trace) -> None:
        if os.getpid() != self.process:  # a fork, which writes nothing
            return
        with self._lock:
            if self._is_closed:
                return
            self.seen += 1
            try:
                self._add(compile, trace)
            except Exception:  # the call must go on; the page counts the compile as left out
                return

    def _add(self, compile: Compile, trace: Trace) -> None:
        record, ending = compile.record, self._ending(trace)
        if len(self.entries) < MOST_COMPILES:
            self.entries.append(Entry(compile, trace if self._admit(record) else None, ending))
            self.thread_names[record.thread] = threading.current_thread().name
            for filename, _ in [(record.filename, record.line), *compile.read_at]:
                self.sources.take(filename)

    def _ending(self, trace: Trace) -> Trace | None:
        from magneto._runtime.traces import Origin, Trace

        reason, hits = trace._reason, trace._hits
        if reason is None:
            return None
        key = id(hits), reason
        if key not in self.endings and len(self.endings) < MOST_BREAKS:
            self.endings[key] = Trace(Origin(trace.function, "", 0), None, reason, hits)
            self.sources.take(reason.filename)
        return self.endings.get(key)

    def _admit(self, record: Record) -> bool:
        start = record.function, record.filename, record.line
        steps = self._steps + record.op_count + record.guard_count
        if steps > MOST_STEPS or self._traces_from[start] >= MOST_TRACES_FROM_A_LINE:
            return False
        if self._traces_from.total() >= MOST_TRACES:
            return False
        self._steps = steps
        self._traces_from[start] += 1
        return True

    def close(self) -> None:
        with self._lock:
            self._is_closed = True
        self.ended = time.time()
        self.entries.sort(key=lambda entry: entry.record.started)
        self.program = _program_name()


def _working_folder() -> str:
    try:
        return os.getcwd()
    except OSError:  # it has been deleted
        return ""


def _program_name() -> str:
    """Without its arguments, which may hold secrets."""
    spec = getattr(sys.modules.get("__main__"), "__spec__", None)
    module = getattr(spec, "name", "").removesuffix("__main__").removesuffix(".")
    script = next(iter(getattr(sys, "argv", None) or ()), "")
    return module or os.path.basename(str(script)) or "python"
