"""Saves what is recorded, in a thread that waits for the call to give its result first.

The thread is no daemon, so Python lets it finish at exit. It runs no code of the user's or of a
backend's, and what it is given holds no tensors.
"""

from __future__ import annotations

import os
import threading
from collections import defaultdict, deque
from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, NamedTuple

import torch

from magneto._backends import GraphInput
from magneto._errors import report_fault
from magneto._interp.frames import Position
from magneto._runtime.shelves import Stock, log
from magneto._store import index, layout, location
from magneto._store.fingerprints import Unsavable
from magneto._torch import tensors
from magneto._trace.segment import Arrival, Segment

if TYPE_CHECKING:
    from magneto._runtime.program import Program, Site

_LONGEST_CALL = 10.0  # seconds to wait for the call's end
_PAUSE = 0.005  # and then for its caller to get the result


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
        self.call_is_over = threading.Event()
        self.saving = threading.RLock()
        self._pending: deque[tuple[Stock, _Recorded | None]] = deque()
        self._flushed = threading.Event()
        self._has_thread = threading.Lock()
        self._fault: Exception | None = None

    def add(self, stock: Stock, recorded: _Recorded | None) -> None:
        self._pending.append((stock, recorded))
        self.call_is_over.clear()
        if self._has_thread.acquire(blocking=False):
            self._flushed.clear()
            try:
                threading.Thread(target=self._run, name="magneto-cache", daemon=False).start()
            except RuntimeError:  # Python is exiting, or has no threads left
                self._has_thread.release()
                self._save_pending()

    def _run(self) -> None:
        while True:
            try:
                if self._pending:
                    self.call_is_over.wait(_LONGEST_CALL)
                    self._flushed.wait(_PAUSE)
                    self._save_pending()
            finally:
                self._has_thread.release()
            if not (self._pending and self._has_thread.acquire(blocking=False)):
                return

    def flush(self) -> None:
        self._save_pending()
        self.call_is_over.set()
        self._flushed.set()
        fault, self._fault = self._fault, None
        if fault:
            report_fault("Magneto failed to save a trace", fault, "The next process records it.")

    def _save_pending(self) -> None:
        with self.saving:
            jobs: dict[Stock, list[_Recorded]] = defaultdict(list)
            while self._pending:
                stock, recorded = self._pending.popleft()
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
    _saver.call_is_over.set()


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
