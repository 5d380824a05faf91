"""Delta debugging: the fewest items that still show a failure."""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence
from typing import TypeVar

T = TypeVar("T")

MOST_TRIES = 500
MOST_SECONDS = 300.0


def shrink(items: Sequence[T], fails: Callable[[list[T]], bool]) -> tuple[list[T], bool]:
    """Also gives whether no single one can be left out. If not, the budget has run out."""
    kept, pieces = list(items), 2
    tried: set[tuple[T, ...]] = set()
    deadline = time.monotonic() + MOST_SECONDS
    while len(kept) > 1:
        edges = [len(kept) * piece // pieces for piece in range(pieces + 1)]
        spans = [(edges[piece], edges[piece + 1]) for piece in range(pieces)]
        alone = [(kept[start:end], 2) for start, end in spans]
        without = [(kept[:start] + kept[end:], max(pieces - 1, 2)) for start, end in spans]
        for candidate, next_pieces in alone + without:
            if tuple(candidate) in tried:
                continue
            if len(tried) >= MOST_TRIES or time.monotonic() > deadline:
                return kept, False
            tried.add(tuple(candidate))
            if fails(candidate):
                kept, pieces = candidate, min(next_pieces, len(candidate))
                break
        else:
            if pieces == len(kept):
                break
            pieces = min(2 * pieces, len(kept))
    return kept, True
