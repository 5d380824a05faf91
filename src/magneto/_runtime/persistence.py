"""Saves what is recorded, two calls later or once the program has paused.

The call that records owes its result, and the next one prepares the guards. A thread that saved
beside them would hold them up for several times its own work, as they share the GIL. It is no
daemon, so Python lets it finish at exit. Saving runs no code of the user's or of a backend's.
"""

from __future__ import annotations

import atexit
import os
import threading
import time
from collections import defaultdict, deque
from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, NamedTuple

import torch

from magneto._backends import GraphInput
from magneto._collector import collecting_seldom
from magneto._errors import keep_status_of_interrupt, report_fault
from magneto._interp.frames import Position
from magneto._runtime.shelves import Stock, log
from magneto._store import index, layout, location
from magneto._store.fingerprints import Unsavable
from magneto._torch import tensors
from magneto._trace.segment import Arrival, Segment

if TYPE_CHECKING:
    from magneto._runtime.program import Program, Site

_CALLS_BEFORE_SAVING = 3  # the one that records is the first
_PATIENCE = 1.0  # seconds after the end of the last of them
_LONGEST_CALL = 10.0  # seconds to wait for that end
_GLANCE = 0.05  # seconds between looks at whether the program has ended


class Extras(NamedTuple):
    """What is stored with a segment: its graph's inputs, and its site's hints."""

    inputs: list[GraphInput]
    history: index.History
    concrete: bool
    no_guesses: bool


class _Recorded(NamedTuple):
    positions: tuple[Position, ...]
    arrival: Arrival
    segment: Segment | None
    extras: Extras


class _Saver:
    def __init__(self) -> None:
        self.saving = threading.RLock()
        self.pending: deque[tuple[Stock, _Recorded | None]] = deque()
        self._calls_left = 0
        self._deadline = 0.0
        self._has_thread = threading.Lock()
        self._fault: Exception | None = None

    def add(self, stock: Stock, recorded: _Recorded | None) -> None:
        if not self.pending:
            self._calls_left = _CALLS_BEFORE_SAVING
            self._deadline = time.monotonic() + _LONGEST_CALL
        self.pending.append((stock, recorded))
        if self._has_thread.acquire(blocking=False):
            try:
                threading.Thread(target=self._run, name="magneto-cache", daemon=False).start()
            except RuntimeError:  # Python is exiting, or has no threads left
                self._has_thread.release()
                self._save_pending()

    def note_end_of_call(self) -> None:
        self._calls_left -= 1
        self._deadline = time.monotonic() + _PATIENCE
        if self._calls_left <= 0:
            self._save_pending()

    def _run(self) -> None:
        while True:
            try:
                while self.pending:
                    # Unlike `sleep`, this shows a CUDA capture that the thread is idle.
                    threading.Event().wait(_GLANCE)
                    if time.monotonic() > self._deadline or not threading.main_thread().is_alive():
                        self._save_pending()
            finally:
                self._has_thread.release()
            if not (self.pending and self._has_thread.acquire(blocking=False)):
                return

    def flush(self) -> None:
        self._save_pending()
        fault, self._fault = self._fault, None
        if fault:
            report_fault("Magneto failed to save a trace", fault, "The next process records it.")

    def _save_pending(self) -> None:
        with self.saving, collecting_seldom():
            jobs: dict[Stock, list[_Recorded]] = defaultdict(list)
            while self.pending:
                stock, recorded = self.pending.popleft()
                jobs[stock] += [recorded] if recorded else []
            for stock, own in jobs.items():
                try:
                    if location.usable_folder(create=False) == stock.folder:
                        self._save(stock, own)
                except Exception as fault:
                    self._note_fault(stock, fault)

    def _save(self, stock: Stock, recordings: list[_Recorded]) -> None:
        newer, unused = index.Index(), set()
        for recorded in recordings:
            try:
                _save_recording(stock, recorded, newer)
            except (Unsavable, RecursionError) as refusal:
                log.debug("A trace of %s is not saved: %s", stock.name, str(refusal))
            except Exception as fault:
                self._note_fault(stock, fault)
        newer.rows = {site: list(rows.values()) for site, rows in stock.used.copy().items()}
        if recordings and not stock.has_aged:
            stock.has_aged, unused = True, stock.found.digests() - newer.digests()
        if newer.rows or newer.histories or unused:
            index.update(stock.key, newer, unused)

    def _note_fault(self, stock: Stock, fault: Exception) -> None:
        log.debug("Saving a trace of %s failed: %s", stock.name, repr(fault))
        self._fault = fault


_saver = _Saver()
atexit.register(keep_status_of_interrupt)
if hasattr(os, "register_at_fork"):
    # A child must inherit no lock that a save holds, and what is pending is the parent's to save.
    os.register_at_fork(
        before=lambda: _saver.saving.acquire(),
        after_in_parent=lambda: _saver.saving.release(),
        after_in_child=_saver.__init__,  # type: ignore[misc]
    )


def flush() -> None:
    """Returns once all that has been recorded is on disk, or has been found unfit for it."""
    _saver.flush()


def note_end_of_call() -> None:
    if _saver.pending:
        _saver.note_end_of_call()


def counts_calls() -> bool:
    """While it does, calls must end by way of `note_end_of_call`."""
    return bool(_saver.pending)


def note_use(stock: Stock, site_key: str, row: index.Row) -> None:
    stock.note_use(site_key, row)
    if row.age:
        _saver.add(stock, None)


def keep(
    program: Program,
    site: Site,
    segment: Segment | None,
    inputs: list[GraphInput],
    is_concrete: bool,
) -> None:
    """With no segment, it still keeps the site's history."""
    if (stock := program.shelf.stock()) is None:
        return
    try:
        inputs = _without_data(segment, inputs) if segment else []
    except Unsavable as refusal:
        log.debug("A trace of %s is not saved: %s", stock.name, str(refusal))
        segment, inputs = None, []
    hints = site.hints
    history = index.History(frozenset(hints.varying_values), dict(hints.varying_dims))
    extras = Extras(inputs, history, is_concrete, hints.no_guesses)
    _saver.add(stock, _Recorded(site.positions, site.arrival, segment, extras))


def _without_data(segment: Segment, inputs: Sequence[GraphInput]) -> list[GraphInput]:
    drawn, kept = set(segment.draws), []
    for source, described in zip(segment.inputs, inputs, strict=True):
        example = described.example
        if source not in drawn or described.is_float:
            example = None
        elif isinstance(example, torch.Tensor):
            with tensors.no_overrides():
                if _shares_with_written(described, inputs):
                    raise Unsavable("a new tensor shares storage with one that is written")
                example = layout.Blank(*tensors.layout_of(example)[:4])
        kept.append(replace(described, example=example))
    return kept


def _shares_with_written(new: GraphInput, inputs: Sequence[GraphInput]) -> bool:
    storage = tensors.storage_id(new.example)
    others = (each for each in inputs if each.written and each is not new)
    return any(tensors.storage_id(other.example) == storage for other in others)


def _save_recording(stock: Stock, recorded: _Recorded, newer: index.Index) -> None:
    from magneto._store import encoding  # a process that only loads has no need of it

    site_key = index.site_key(recorded.positions, recorded.arrival)
    if any(history := recorded.extras.history):
        newer.histories[stock.script, site_key] = history
    if segment := recorded.segment:
        data = encoding.encode(segment, recorded.positions, recorded.extras)
        is_wary = recorded.extras.concrete or recorded.extras.no_guesses
        if digest := index.write_segment(stock.key, site_key, data):
            stock.note_use(site_key, index.Row(digest, repr(tuple(segment.ambient)), is_wary))
