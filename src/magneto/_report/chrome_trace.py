"""Compiles in the Trace Event Format, which Perfetto and chrome://tracing open."""

from __future__ import annotations

import json
from collections.abc import Iterator
from typing import Any

from magneto._journal import RECORDED
from magneto._report.collection import Collection, Entry
from magneto._report.text import visible

Event = dict[str, Any]


def render(collection: Collection) -> str:
    tracks = _Tracks(collection)
    events = [event for entry in collection.entries for event in _compile_events(entry, tracks)]
    events += _build_events(collection.entries, tracks)
    events = [{**event, "pid": collection.process} for event in [*tracks.names, *events]]
    about = {"started": collection.started, "left_out": collection.seen - len(collection.entries)}
    whole = {"traceEvents": events, "displayTimeUnit": "ms", "otherData": about}
    return json.dumps(whole) + "\n"


class _Tracks:
    """Slices on a track must nest, so one that would overlap the last goes on another track."""

    def __init__(self, collection: Collection) -> None:
        self._collection = collection
        self._free_from: dict[int | None, dict[int, int]] = {}  # by thread, then by track
        rank = "" if collection.rank is None else f", rank {collection.rank}"
        self.names = [_naming("process_name", 0, f"Magneto: {collection.program}{rank}")]

    def microseconds(self, moment: float) -> int:
        return max(round((moment - self._collection.started) * 1e6), 0)

    def place(self, thread: int | None, start: int, length: int) -> int:
        """`thread` is None for a build. Slices are placed in the order in which they start."""
        free_from = self._free_from.setdefault(thread, {})
        track = next((track for track, free in free_from.items() if free <= start), None)
        if track is None:
            track = len(self.names)
            name = "Kernels" if thread is None else self._collection.thread_names.get(thread, "")
            name += f" ({len(free_from) + 1})" * bool(free_from)
            self.names.append(_naming("thread_name", track, name))
        free_from[track] = start + length
        return track


def _naming(kind: str, track: int, name: str) -> Event:
    return {"ph": "M", "name": kind, "tid": track, "args": {"name": visible(name)}}


def _event(phase: str, category: str, name: str, track: int, start: int, **args: Any) -> Event:
    args = {key: visible(value) if type(value) is str else value for key, value in args.items()}
    name = visible(name)
    return {"ph": phase, "cat": category, "name": name, "tid": track, "ts": start, "args": args}


def _length(seconds: float) -> int:
    return max(round(seconds * 1e6), 1)


def _compile_events(entry: Entry, tracks: _Tracks) -> Iterator[Event]:
    record = entry.record
    start, tracing = tracks.microseconds(record.started), _length(record.trace_seconds)
    waiting = _length(record.backend_seconds) if record.backend_seconds else 0
    track = tracks.place(record.thread, start, tracing + waiting)
    facts = {
        "trace": record.number,
        "from": f"{record.filename}:{record.line}",
        "backend": record.backend,
        "operations": record.op_count,
        "guards": record.guard_count,
    }
    causes = {"recompile": record.recompile, "graph_break": record.graph_break}
    facts |= {name: cause for name, cause in causes.items() if cause}
    whole = _event("X", "compile", record.function, track, start, **facts)
    yield whole | {"dur": tracing + waiting}
    verb = "record" if record.origin == RECORDED else "load"
    yield _event("X", verb, verb, track, start) | {"dur": tracing}
    if waiting:
        yield _event("X", "backend", "backend", track, start + tracing) | {"dur": waiting}
    if cause := record.recompile:
        yield _event("i", "recompile", "recompile", track, start, cause=cause) | {"s": "t"}
    if cause := record.graph_break:
        yield _event("i", "break", "graph break", track, start + tracing, cause=cause) | {"s": "t"}


def _build_events(entries: list[Entry], tracks: _Tracks) -> Iterator[Event]:
    builds = [(build, entry.record) for entry in entries for build in entry.compile.builds]
    for build, record in sorted(builds, key=lambda each: each[0]):
        start, length = tracks.microseconds(build.started), _length(build.seconds)
        name = f"{'load' if build.is_cached else 'build'} kernels: {record.function}"
        track = tracks.place(None, start, length)
        yield _event("X", "kernels", name, track, start, trace=record.number) | {"dur": length}
