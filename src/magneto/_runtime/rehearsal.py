"""Runs a call on traces of its own, which nothing else sees and no backend compiles."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from magneto import _stances
from magneto._bytecode.instructions import NULL
from magneto._journal import Record
from magneto._runtime.call import Call
from magneto._runtime.dispatcher import family_of
from magneto._runtime.program import Counts, Program, Settings, root
from magneto._runtime.traces import Origin, Trace


class Rehearsal:
    """Compiled callables that native code calls meanwhile, in this thread, become part of it."""

    def __init__(self) -> None:
        self.made: list[tuple[Record, Trace]] = []
        self._programs: dict[Any, tuple[Program, Counts]] = {}

    def run(
        self,
        fn: Callable[..., Any],
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        settings: Settings,
    ) -> str:
        """Gives the callable's name."""
        origin = Origin.of(fn)
        with _stances.ThreadBlock(lambda _: _stances.Stance(rehearsal=self)):
            self.call(fn, args, kwargs, settings, origin)
        return origin.function

    def call(
        self,
        fn: Callable[..., Any],
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        settings: Settings,
        origin: Origin,
    ) -> Any:
        key = family_of(fn), settings
        if key not in self._programs:
            own = replace(settings, fullgraph=False, verify=False, is_rehearsal=True)
            counts = Counts(origin, lambda record, trace: self.made.append((record, trace)), None)
            self._programs[key] = Program(own, key[0]), counts
        return Call(*self._programs[key], ((root, NULL, NULL, fn, args, kwargs),)).run()
