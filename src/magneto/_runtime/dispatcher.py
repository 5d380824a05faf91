"""The entry to one compiled callable, its counts, and which callables share their traces."""

from __future__ import annotations

import sys
import types
import weakref
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NoReturn

from magneto import _stances
from magneto._bytecode.instructions import NULL
from magneto._config import config
from magneto._runtime import persistence, shelves
from magneto._runtime.call import Call
from magneto._runtime.program import Counts, Program, Replay, Settings, Site, Watcher, root
from magneto._runtime.traces import Origin, Trace, innermost
from magneto._stances import unusual
from magneto._stats import Stats
from magneto._torch import profiling, transforms
from magneto._torch.profiling import IS_ON
from magneto._torch.profiling import state as profiler
from magneto._trace.checks import MISS
from magneto._trace.segment import Leave

_programs: weakref.WeakKeyDictionary[Any, dict[Any, Program]] = weakref.WeakKeyDictionary()
_dispatchers: weakref.WeakSet[Dispatcher] = weakref.WeakSet()
_retired = [Stats()]
_RETURN = Leave.RETURN
_NO_INSTANCE = types.NoneType, types.ModuleType


def family_of(target: Any) -> Any:
    """Guards are structural, so closures of one function, or like modules, can share traces."""
    target = innermost(target)
    if type(target) is types.FunctionType:
        return target.__code__
    if type(target) is types.BuiltinFunctionType and type(target.__self__) in _NO_INSTANCE:
        return target
    return target if issubclass(type(target), type) else type(target)


def _shared_program(family: Any, settings: Settings, is_transformed: bool) -> Program:
    shared, key = _programs.setdefault(family, {}), (settings, is_transformed)
    return shared.get(key) or shared.setdefault(key, Program(settings, family))


class Dispatcher:
    def __init__(
        self, target: Any, settings: Settings, watcher: Watcher | None, limit: int | None
    ) -> None:
        self._is_transformed = transforms.transformed_function(target) is not None
        family = family_of(target)
        self._family = weakref.ref(family)
        self.program = _shared_program(family, settings, self._is_transformed)
        self.counts = Counts(Origin.of(target), watcher, limit)
        self._forced: dict[Any, Program] = {}  # by the backend that a stance has put in its place
        self._last: Replay | None = None
        self._last_site: Site | None = None
        _dispatchers.add(self)

    def call(self, fn: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if unusual or profiler[IS_ON]:
            return self._call_unusually(fn, args, kwargs)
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

    def _call_unusually(
        self, fn: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        stance, counts = _stances.current(), self.counts
        if stance.rehearsal:
            return stance.rehearsal.call(fn, args, kwargs, self.program.settings, counts.origin)
        counts.calls += 1
        if stance.name == _stances.FORCE_EAGER or config.disable:
            counts.native_calls += 1
            return fn(*args, **kwargs)
        program = self._program_for(stance.backend, fn) if stance.backend else self.program
        with profiling.named_range(f"Magneto: {counts.origin.function}"):
            return Call(program, counts, ((root, NULL, NULL, fn, args, kwargs),)).run()

    def _program_for(self, backend: Any, fn: Any) -> Program:
        if backend not in self._forced:
            settings = replace(self.program.settings, backend=backend)
            family = self._family() or family_of(fn)
            self._forced[backend] = _shared_program(family, settings, self._is_transformed)
        return self._forced[backend]

    def programs(self) -> list[Program]:
        return list(dict.fromkeys([self.program, *self._forced.values()]))

    def stats(self) -> Stats:
        tiers = [tier for program in self.programs() for tier in program.tiers()]
        return self.counts.freeze(min(tiers, default=0))

    def traces(self) -> list[Trace]:
        return [trace for each in self.programs() for trace in each.traces(self.counts.origin)]

    def reset(self) -> None:
        for program in self.programs():
            program.clear()
        self.counts = Counts(self.counts.origin, self.counts.watcher, self.counts.limit)
        self._last = self._last_site = None

    def __del__(self, is_finalizing: Callable[[], bool] = sys.is_finalizing) -> None:
        if not is_finalizing() and (counts := getattr(self, "counts", None)):
            self.program.retired += counts.freeze()
            _retired[0] += counts.freeze()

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


def _of_family(family: Any) -> tuple[list[Program], list[Dispatcher]]:
    """A dispatcher keeps its program over a reset of everything, which `_programs` does not."""
    dispatchers = [each for each in list(_dispatchers) if each._family() is family]
    own = (program for each in dispatchers for program in each.programs())
    return list(
        dict.fromkeys([*(_programs.get(family, {}) if family else {}).values(), *own])
    ), dispatchers


def reset_target(target: Any) -> None:
    programs, dispatchers = _of_family(family_of(target))
    for each in programs:
        each.clear()
    for dispatcher in dispatchers:
        dispatcher.reset()


def target_stats(target: Any) -> Stats:
    programs, dispatchers = _of_family(family_of(target))
    return sum([p.retired for p in programs] + [d.stats() for d in dispatchers], Stats())


def target_traces(target: Any) -> list[Trace]:
    origin = Origin.of(target)
    return [
        trace for program in _of_family(family_of(target))[0] for trace in program.traces(origin)
    ]


class Borrower(Dispatcher):
    """Records nothing. While it has no traces, it takes the latest that its target has got."""

    def call(self, fn: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if not self.program.entry.replays:
            own = self.program.settings
            traced = [each for each in _of_family(self._family())[0] if each.entry.replays]
            self.program = max(
                traced, key=lambda p: (p.settings == own, p.last_added), default=self.program
            )
        with _stances.ThreadBlock(_stances.recording_nothing):
            return super().call(fn, args, kwargs)
