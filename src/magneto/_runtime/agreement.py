"""Ranks tell each other which sizes and numbers vary, through their group's key-value store.

No rank waits for another. One that is about to record takes up what has been published so far.
"""

from __future__ import annotations

import hashlib
import json
import logging
from typing import TYPE_CHECKING

from magneto._store import index
from magneto._store.fingerprints import Unsavable
from magneto._torch import distributed

if TYPE_CHECKING:
    from magneto._runtime.program import Program, Site

log = logging.getLogger("magneto.distributed")

Finding = tuple[str, int | None]  # the path of a value, and for a tensor one of its dimensions


def exchange(program: Program, site: Site) -> None:
    hints = site.hints
    own: set[Finding] = {(path, None) for path in hints.varying_values}
    own |= {(path, dim) for path, dims in hints.varying_dims.items() for dim in dims}
    try:
        place = f"{program.name} {index.site_key(site.positions, site.arrival)}"
        published = _add_to_store(f"magneto/{hashlib.sha256(place.encode()).hexdigest()}", own)
    except (Unsavable, RuntimeError, ValueError, TypeError) as error:  # it costs only a recording
        log.info("Ranks cannot compare what varies: %r", error)
        return
    for path, dim in published - own:
        if dim is None:
            hints.varying_values = hints.varying_values | {path}
        elif hints.dynamic is not False:
            hints.varying_dims[path] = hints.varying_dims.get(path, frozenset()) | {dim}


def _add_to_store(key: str, own: set[Finding]) -> set[Finding]:
    """Gives what was there before. `get` would block for a key that is not."""
    store = distributed.default_store()
    lines = store.get(key).splitlines() if store.check([key]) else []
    published = {(path, dim) for path, dim in map(json.loads, lines)}
    if news := own - published:
        store.append(key, "".join(f"{json.dumps(finding)}\n" for finding in news))
    return published
