"""The entry to one compiled callable, its counts, and which callables share their traces."""

from __future__ import annotations

import functools
import sys
import types
import weakref
from collections.abc import Callable
from typing import Any, NoReturn

from magneto._bytecode.instructions import NULL
from magneto._runtime import persistence, shelves
from magneto._runtime.call import Call
from magneto._runtime.program import Counts, Program, Replay, Settings, Site, root
from magneto._stats import Stats
from magneto._torch import transforms
from magneto._trace.checks import MISS
from magneto._trace.segment import Leave

_programs: weakref.WeakKeyDictionary[Any, dict[Any, Program]] = weakref.WeakKeyDictionary()
_dispatchers: weakref.WeakSet[Dispatcher] = weakref.WeakSet()
_retired = [Stats()]
_RETURN = Leave.RETURN


def _family(target: Any) -> Any:
    """Guards are structural, so closures of one function, or like modules, can share traces."""
    if (inner := transforms.transformed_function(target)) is not None:
        return _family(inner)
    while type(target) in (types.MethodType, functools.partial):
        target = target.__func__ if type(target) is types.MethodType else target.func
    return target.__code__ if type(target) is types.FunctionType else type(target)


class Dispatcher:
    def __init__(self, target: Any, settings: Settings) -> None:
        is_transformed = transforms.transformed_function(target) is not None
        key = settings, is_transformed
        shared = _programs.setdefault(family := _family(target), {})
        self.program = shared.get(key) or shared.setdefault(key, Program(settings, family))
        self.counts = Counts()
        self._last: Replay | None = None
        self._last_site: Site | None = None
        _dispatchers.add(self)

    def call(self, fn: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        counts, site, replay = self.counts, self.program.entry, self._last
        counts.calls += 1
        frames = ((root, NULL, NULL, fn, args, kwargs),)
        # The usual call: the same trace as last time, and no break.
        if replay and self._last_site is site and replay.suits_modes():
            try:
                outcome = replay.run(frames, None)
            except BaseException as error:
                call = Call(self.program, counts, frames)
                call.failure = replay, error
            else:
                if outcome is not MISS:
                    counts.graph_runs += replay.has_graph
                    return outcome
                call = Call(self.program, counts, frames)
                call.missed = replay
        else:
            call = Call(self.program, counts, frames)
        try:
            return call.run()
        finally:
            first = call.first
            if first is not None and first.leave is _RETURN and not persistence.counts_calls():
                self._last, self._last_site = first, site

    def stats(self) -> Stats:
        return self.counts.freeze()

    def reset(self) -> None:
        self.program.clear()
        self.counts = Counts()
        self._last = self._last_site = None

    def __del__(self) -> None:
        if stats := getattr(self, "counts", None) and self.stats():
            self.program.retired += stats
            _retired[0] += stats

    def __reduce__(self) -> NoReturn:
        raise TypeError("a dispatcher cannot be copied or pickled")


def reset_all() -> None:
    for dispatcher in list(_dispatchers):
        dispatcher.reset()
    for shared in list(_programs.values()):
        for program in shared.values():
            program.clear()
    _programs.clear()
    if "magneto._tiers" in sys.modules:
        from magneto._tiers import drop_queued

        drop_queued()
    shelves.forget_all()
    _retired[0] = Stats()


def total_stats() -> Stats:
    return sum((dispatcher.stats() for dispatcher in list(_dispatchers)), _retired[0])


def _of_target(target: Any) -> tuple[list[Program], list[Dispatcher]]:
    programs = list(_programs.get(_family(target), {}).values())
    return programs, [each for each in list(_dispatchers) if each.program in programs]


def reset_target(target: Any) -> None:
    programs, dispatchers = _of_target(target)
    for each in programs:
        each.clear()
    for dispatcher in dispatchers:
        dispatcher.reset()


def target_stats(target: Any) -> Stats:
    programs, dispatchers = _of_target(target)
    return sum([p.retired for p in programs] + [d.stats() for d in dispatchers], Stats())
