"""For one program: which segments are on disk, and which sizes and numbers have varied.

It is the one kind of entry that other releases read, to list it or to merge it with a pack's. So it
is JSON, with a format of its own.
"""

from __future__ import annotations

import hashlib
import json
from collections.abc import Container, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NamedTuple

from magneto._store import folder

if TYPE_CHECKING:
    from magneto._interp.frames import Position
    from magneto._trace.segment import Arrival

FORMAT = 1
KIND, SEGMENT_KIND = "index", "traces"
MAX_AGE = 32  # processes that recorded something else for the program, and never used this
MAX_ROWS = 256  # at one site
MAX_HISTORIES = 4096


class Row(NamedTuple):
    """One stored segment."""

    digest: str
    ambient: str
    is_wary: bool  # it took the place of one that failed, and so is tried before the others
    age: int = 0


class History(NamedTuple):
    """Of one site. Values are named as in `Hints`."""

    varying_values: frozenset[str]
    varying_dims: dict[str, frozenset[int]]

    def joined(self, other: History) -> History:
        dims = dict(self.varying_dims)
        for path, more in other.varying_dims.items():
            dims[path] = dims.get(path, frozenset()) | more
        return History(self.varying_values | other.varying_values, dims)


@dataclass
class Index:
    # By site. Those of the latest process come first, in the order in which it needed them.
    rows: dict[str, list[Row]] = field(default_factory=dict)
    # By script and site, since unrelated scripts give their models the same names.
    histories: dict[tuple[str, str], History] = field(default_factory=dict)

    def add(self, newer: Index) -> None:
        for site, new in newer.rows.items():
            rows: dict[str, Row] = {}
            for row in (*new, *self.rows.get(site, ())):
                rows.setdefault(row.digest, row)
            self.rows[site] = list(rows.values())[:MAX_ROWS]
        for key, history in newer.histories.items():
            self.histories[key] = self.histories.pop(key, history).joined(history)
        for key in list(self.histories)[:-MAX_HISTORIES]:
            del self.histories[key]

    def age(self, unused: Container[str]) -> None:
        for site, rows in list(self.rows.items()):
            aged = (row._replace(age=row.age + (row.digest in unused)) for row in rows)
            self.rows[site] = [row for row in aged if row.age <= MAX_AGE]
            if not self.rows[site]:
                del self.rows[site]

    def digests(self) -> set[str]:
        return {row.digest for rows in self.rows.values() for row in rows}


def site_key(positions: Sequence[Position], arrival: Arrival) -> str:
    from magneto._store.fingerprints import fingerprint  # it needs torch, and the rest does not

    parts = [(fingerprint(each.routine.code), each.pc, each.empty) for each in positions]
    return hashlib.sha256(repr((parts, arrival.name)).encode()).hexdigest()[:32]


def read_index(program: str) -> Index:
    found = parsed(folder.read(KIND, program))
    return found[1] if found else Index()


def segment_key(program: str, digest: str) -> str:
    return f"{program} {digest}"


def read_segment(program: str, digest: str) -> bytes | None:
    return folder.read(SEGMENT_KIND, segment_key(program, digest))


def write_segment(program: str, site: str, data: bytes) -> str | None:
    digest = hashlib.sha256(site.encode() + data).hexdigest()[:32]
    return digest if folder.write(SEGMENT_KIND, segment_key(program, digest), data) else None


def update(program: str, newer: Index, unused: Container[str]) -> None:
    """Merges with whatever other processes have written meanwhile."""
    with folder.locked():
        index = read_index(program)
        before = index.digests()
        index.add(newer)
        index.age(unused)
        if folder.write(KIND, program, _as_json(program, index)):
            for digest in before - index.digests():
                folder.remove(SEGMENT_KIND, segment_key(program, digest))


def merged(older: bytes | None, newer: bytes) -> bytes:
    """Of one program. An index that this release cannot read is passed on as it is."""
    old, new = parsed(older), parsed(newer)
    if not (old and new):
        return newer
    program, index = old
    index.add(new[1])
    return _as_json(program, index)


def parsed(data: bytes | None) -> tuple[str, Index] | None:
    """The program and its index, or None if the format is another."""
    try:
        fields = json.loads(data or b"")
        if fields["format"] != FORMAT:
            return None
        rows = {site: [Row(*row) for row in rows] for site, rows in fields["rows"].items()}
        histories = {
            (script, site): History(frozenset(values), {k: frozenset(v) for k, v in dims.items()})
            for script, site, values, dims in fields["histories"]
        }
        return fields["program"], Index(rows, histories)
    except (LookupError, TypeError, ValueError):
        return None


def _as_json(program: str, index: Index) -> bytes:
    histories = [(*key, *history) for key, history in index.histories.items()]
    fields = {"format": FORMAT, "program": program, "rows": index.rows, "histories": histories}
    return json.dumps(fields, default=sorted).encode()
