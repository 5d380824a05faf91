"""What the cache holds, in a user's terms. Finding out needs no torch and runs no entry."""

from __future__ import annotations

import ast
from collections.abc import Sequence
from typing import NamedTuple

from magneto._store import environment, folder, index
from magneto._store.upkeep import Item


class Function(NamedTuple):
    """One function or class, under one set of settings in one environment."""

    title: str
    settings: str
    made_with: dict[str, str]
    traces: list[Item]
    index_entry: Item

    @property
    def items(self) -> list[Item]:
        return [self.index_entry, *self.traces]

    @property
    def is_of_this_release(self) -> bool:
        return self.made_with.get("magneto") == environment.release()


def functions(items: Sequence[Item]) -> list[Function]:
    by_name = {item.path.name: item for item in items}
    found = []
    for item in items:
        if item.kind == index.KIND and (read := index.parsed(folder.read_entry(item.path))):
            program, listed = read
            keys = (index.segment_key(program, digest) for digest in listed.digests())
            names = (folder.entry_name(index.SEGMENT_KIND, key) for key in keys)
            traces = [by_name[name] for name in names if name in by_name]
            found.append(Function(*_described(program), traces, item))
    return found


def _described(program: str) -> tuple[str, str, dict[str, str]]:
    """A program's key is two literals: the environment, and then its title and settings."""
    try:
        made_with, name = ast.literal_eval(program.replace("} (", "}, (", 1))
        title, (backend, keywords), fullgraph, dynamic, *_ = name
        settings = [backend]
        for keyword, value in keywords:
            is_mode = ast.literal_eval(keyword) == "mode"
            settings.append(ast.literal_eval(value) if is_mode else "options")
    except (SyntaxError, TypeError, ValueError):
        return program, "", {}
    settings += ["fullgraph"] if fullgraph else []
    settings += [] if dynamic is None else [f"dynamic={dynamic}"]
    return title, ", ".join(settings), made_with
