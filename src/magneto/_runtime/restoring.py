"""On a miss, looks on disk for a segment that fits the call."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, NamedTuple

import torch

from magneto._backends import GraphInput
from magneto._errors import report_fault
from magneto._runtime import limits, persistence
from magneto._runtime.shelves import Stock, log
from magneto._store import decoding, index, layout
from magneto._store.fingerprints import Unsavable
from magneto._store.references import Mismatch
from magneto._torch import marks, tensors
from magneto._trace import checks, effects
from magneto._trace.hints import Hints
from magneto._trace.segment import Segment
from magneto._trace.steps import Step

if TYPE_CHECKING:
    from magneto._runtime.program import Site
    from magneto._runtime.progress import Progress


@dataclass
class Candidates:
    """The stored segments of one site that may yet fit."""

    found: index.Index
    site_key: str
    misses: dict[index.Row, int]
    awaited: set[index.Row] = field(default_factory=set)  # a call has run natively for their sake


class NotYet(Exception):
    """A segment may fit once the call has done, natively, what it only ever does once."""


class Found(NamedTuple):
    segment: Segment
    examples: list[GraphInput]
    is_concrete: bool


def fitting(call: Progress, now: tuple[Any, ...]) -> Iterator[Found]:
    site, stock = call.site, call.program.shelf.stock()
    if stock is None or (candidates := _candidates(stock, site)) is None:
        return
    ambient, unsettled = repr(now), set()
    for row in [row for row in list(candidates.misses) if row.ambient == ambient]:
        try:
            loaded = _load(stock, row, call)
            examples = _examples(loaded)
        except Exception as error:  # whatever the cause, recording is right
            if isinstance(error, decoding.Unsettled):
                unsettled.add(row)
            _note_miss(stock, candidates, row, error)
            continue
        if not loaded.has_local_classes:
            candidates.misses.pop(row, None)
        _take_history(site.hints, loaded.extras.history)
        site.hints.concrete |= loaded.extras.concrete
        site.hints.no_guesses |= loaded.extras.no_guesses
        persistence.note_use(stock, candidates.site_key, row)
        yield Found(loaded.segment, examples, loaded.extras.concrete)
    if unsettled - candidates.awaited:
        candidates.awaited |= unsettled
        raise NotYet


def _candidates(stock: Stock, site: Site) -> Candidates | None:
    found = stock.found
    if not (found.rows or found.histories):
        return None
    if site.stored is None or site.stored.found is not found:
        try:
            key = index.site_key(site.positions, site.arrival)
        except Unsavable:
            return None
        rows = sorted(found.rows.get(key, ()), key=lambda row: not row.is_wary)
        site.stored = Candidates(found, key, dict.fromkeys(rows, 0))
        if history := found.histories.get((stock.script, key)):
            _take_history(site.hints, history)
    return site.stored


def _load(stock: Stock, row: index.Row, call: Progress) -> decoding.Loaded:
    data = index.read_segment(stock.key, row.digest)
    if data is None:
        raise Mismatch("its entry is lost or damaged")
    loaded = decoding.decode(data, call.site.positions, call.frames, call.given)
    if loaded.segment.traits.guesses and call.site.hints.no_guesses:
        raise Mismatch("its guess has failed here")
    return loaded


def _note_miss(stock: Stock, candidates: Candidates, row: index.Row, error: Exception) -> None:
    log.debug("A stored trace of %s does not fit: %s", stock.name, repr(error))
    count = candidates.misses[row] = candidates.misses.get(row, 0) + 1
    if count >= limits.STORED_MISSES:
        candidates.misses.pop(row, None)
    if not isinstance(error, (*checks.Unreadable, Unsavable, RecursionError)):
        report_fault("Magneto failed to load a trace", error, "It records the call instead.")


def _examples(loaded: decoding.Loaded) -> list[GraphInput]:
    pairs = zip(loaded.segment.inputs, loaded.extras.inputs, strict=True)
    with tensors.no_overrides():
        return [_example(source, described, loaded.values) for source, described in pairs]


def _example(source: Step, described: GraphInput, values: dict[Step, Any]) -> GraphInput:
    if source in values:
        value = values[source]
        if not isinstance(value, torch.Tensor):
            return replace(described, example=value)
        static = described.static or marks.has_static_address(value)
        example = torch.Tensor.detach(value)
        return replace(described, example=example, is_leaf=value.is_leaf, static=static)
    if described.is_float:
        return replace(described, example=effects.float_tensor(values.get(source.args[1], 1.0)))
    if type(blank := described.example) is layout.Blank:
        made = torch.empty_strided(*blank[:2], dtype=blank.dtype, device=blank.device)
        made.untyped_storage().fill_(0)  # type: ignore[attr-defined]
        return replace(described, example=made)
    return described


def _take_history(hints: Hints, history: index.History) -> None:
    known = index.History(frozenset(hints.varying_values), hints.varying_dims).joined(history)
    hints.varying_values, hints.varying_dims = set(known.varying_values), known.varying_dims
