"""Tells of one compile: to the journal, the logs, the profiler and whoever else has asked."""

from __future__ import annotations

import contextlib
import logging
import time
from collections.abc import Iterator
from typing import TYPE_CHECKING

from magneto import _journal, _logs
from magneto._errors import report_fault
from magneto._runtime import comparing
from magneto._runtime.comparing import Change
from magneto._runtime.program import Counts, Program, Site
from magneto._runtime.traces import Trace
from magneto._torch import profiling
from magneto._trace.segment import Break, Segment
from magneto._trace.steps import Guard
from magneto._trace.wording import one_line

if TYPE_CHECKING:
    from magneto._record.reading_places import Places

_breaks, _recompiles, _guards, _graphs = map(
    _logs.logger, ("breaks", "recompiles", "guards", "graphs")
)


@contextlib.contextmanager
def _surviving() -> Iterator[None]:
    try:
        yield
    except Exception as fault:
        report_fault("Magneto failed to describe a trace", fault, "The trace is not affected.")


class Report:
    def __init__(self, program: Program, site: Site, counts: Counts, origin: str) -> None:
        _logs.follow_config()
        self.changes: list[Change] = []
        self._program, self._counts = program, counts
        self._origin = site.origin(counts.origin)
        function, filename, line, _ = self._origin
        backend = program.settings.backend.name
        self._record = _journal.Record(function, backend, origin, filename, line)
        self._compile = _journal.Compile(self._record, counts.costs)

    @contextlib.contextmanager
    def tracing(self) -> Iterator[None]:
        verb = "record" if self._record.origin == _journal.RECORDED else "load"
        with self._timed(verb, "trace_seconds"):
            yield

    @contextlib.contextmanager
    def compiling(self) -> Iterator[None]:
        with self._timed("compile", "backend_seconds"), _journal.under_way(self._compile):
            yield

    @contextlib.contextmanager
    def _timed(self, verb: str, total: str) -> Iterator[None]:
        started = time.perf_counter()
        with profiling.named_range(f"Magneto {verb}: {self._record.function}"):
            yield
        vars(self._record)[total] += time.perf_counter() - started

    def finish(self, segment: Segment | None, reason: Break | None, places: Places) -> None:
        record, costs, program = self._record, self._counts.costs, self._program
        with _surviving():
            self.changes = [comparing.placed(change, places) for change in self.changes]
        record.recompile = comparing.summary(self.changes)
        if reason:
            record.graph_break = one_line(f"{reason.filename}:{reason.line}: {reason.cause}")
        if segment:
            record.op_count = len(segment.graph.nodes) if segment.graph else 0
            record.guard_count = [*map(type, segment.checks)].count(Guard)
        costs.backend_seconds += record.backend_seconds
        if record.origin == _journal.RECORDED:
            costs.record_seconds += record.trace_seconds
        else:
            costs.load_seconds += record.trace_seconds
            costs.cached_traces += 1

        is_new_break = reason is not None and reason not in program.break_hits
        trace = Trace(self._origin, segment, reason, program.break_hits)
        self._compile.read_at = [change.place for change in self.changes if change.place]
        if not program.settings.is_rehearsal:
            _journal.add(record)
            with _surviving():
                self._log(trace, is_new_break)
                for listener in _journal.listeners.copy():
                    listener(self._compile, trace)
        if self._counts.watcher:
            self._counts.watcher(record, trace)

    def _log(self, trace: Trace, is_new_break: bool) -> None:
        record = self._record
        name = one_line(f"{record.function} from {record.filename}:{record.line}")
        if record.recompile:
            _recompiles.info("%s: %s", one_line(record.function), record.recompile)
        if is_new_break and _breaks.isEnabledFor(logging.INFO):
            _breaks.info("%s", trace.graph_break)
        if _guards.isEnabledFor(logging.DEBUG):
            _guards.debug("%s", "\n    ".join([f"{name}:", *trace.guards]))
        if record.op_count and _graphs.isEnabledFor(logging.DEBUG):
            _graphs.debug("%s:\n%s", name, trace.graph_source)
