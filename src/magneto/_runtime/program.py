"""The traces of one function, or of the instances of one class, under one set of settings."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from magneto._backends import Backend
from magneto._bytecode.decode import decode
from magneto._guards import Replayer, modes
from magneto._interp.frames import Position
from magneto._interp.standins import place_of
from magneto._journal import Costs, Record
from magneto._runtime.shelves import shelf_of
from magneto._runtime.traces import Origin, Trace
from magneto._stats import Stats
from magneto._store import fingerprints
from magneto._trace import steps
from magneto._trace.checks import MISS
from magneto._trace.evaluate import evaluate
from magneto._trace.hints import Hints, Lessons
from magneto._trace.origins import is_library
from magneto._trace.segment import Arrival, Break, Segment
from magneto._trace.source import GuardFailed, build_replay
from magneto._trace.steps import Recall

if TYPE_CHECKING:
    from magneto._runtime.restoring import Candidates

Watcher = Callable[[Record, Trace], None]  # is told of each trace of one compiled callable

_starts: Counter[Hashable] = Counter()


@dataclass(frozen=True)
class Settings:
    backend: Backend
    fullgraph: bool
    dynamic: bool | None
    verify: bool
    is_rehearsal: bool = False  # it leaves no mark: not on disk, in the journal or on other ranks


def root(callee: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """The outermost frame of every traced call, so that the callee is guarded like any other."""
    return callee(*args, **kwargs)


class Replay(Replayer):
    """A segment, ready to run."""

    def __init__(self, segment: Segment, graph: Any) -> None:
        super().__init__(segment, graph)
        self.ambient = tuple(segment.ambient)
        self.suits_modes = modes.test_for(segment.ambient)  # it may say no in error, never yes
        self.leave = segment.leave
        self.has_graph = graph is not None
        self.successor: Replay | None = None  # what ran next, last time
        self._next_site: Site | None = None

    def put_off_learning(self) -> None:
        """Its first run is the caller's first result, which should not wait for snapshots."""
        self.run = self._run_once

    def _run_once(self, frames: Any, result: Any) -> Any:
        self.run = self._learn
        try:
            if (values := evaluate(self.segment, frames, result)) is None:
                return MISS
            used = self.segment.used([])
            known = {step: value for step, value in values.items() if step in used}
            recall = Recall(steps.CALL, (list, [*known.values()]), True)
            recall.gives = [*known]
            run = build_replay(self.segment, [recall], graph=self._graph)
        except BaseException as error:
            raise GuardFailed from error
        return run(frames, result)

    @property
    def tier(self) -> int | None:
        """None if it has no graph that is meant to be compiled."""
        traits = self.segment.traits
        is_meant = self.has_graph and not (traits.sets_up or traits.keeps_history)
        return self._graph.tier if is_meant else None

    def next_site(self, program: Program) -> Site:
        """Where the result of its native call goes."""
        if self._next_site is None:
            self._next_site = program.site(self.segment.positions)
        return self._next_site


class Site:
    """A place where segments begin: a stack of positions, and what the top frame is given."""

    def __init__(self, positions: tuple[Position, ...], arrival: Arrival, hints: Hints) -> None:
        self.positions = positions
        self.arrival = arrival
        self.hints = hints
        self.replays: tuple[Replay, ...] = ()  # newest first; replaced whole, for other threads
        self.sample: Segment | None = None  # a first recording that was kept only to compare with
        self.stored: Candidates | None = None
        self.recordings = 0  # with the segments that came from disk
        self.is_native = False
        self.is_full = False  # the user has been told that misses here run natively
        places = (place_of(position.routine, position.pc) for position in positions)
        self.places = [(depth, place) for depth, place in enumerate(places) if place]

    def segments(self) -> Iterator[Segment]:
        yield from (replay.segment for replay in self.replays)
        if self.sample:
            yield self.sample

    def origin(self, of_callable: Origin) -> Origin:
        places = [place for _, place in self.places]
        own = [place for place in places if not is_library(place.filename)] or places
        return (
            of_callable._replace(filename=own[-1].filename, line=own[-1].line)
            if own
            else of_callable
        )

    def discard(self, replay: Replay) -> None:
        self.replays = tuple(each for each in self.replays if each is not replay)
        replay.ambient, replay.suits_modes = (), bool  # nothing that links to it may run it


class Counts:
    """Of one compiled callable."""

    def __init__(self, origin: Origin, watcher: Watcher | None, limit: int | None) -> None:
        self.origin, self.watcher = origin, watcher
        self.limit = limit  # of recordings at one site, if it has one of its own
        self.costs = Costs()
        self.calls = self.recordings = self.native_calls = 0
        self.graphs = self.graph_runs = self.graph_breaks = 0
        self.recordings_at: Counter[Site] = Counter()

    def freeze(self, tier: int = 0) -> Stats:
        replays = self.calls - self.recordings - self.native_calls
        graphs = self.graphs, self.graph_runs, self.graph_breaks
        calls = self.calls, self.recordings, replays, self.native_calls
        return Stats(*calls, *graphs, tier, **vars(self.costs))


class Program:
    def __init__(self, settings: Settings, family: Any) -> None:
        self.settings = settings
        self.shelf = shelf_of(family, settings)
        self._title = fingerprints.title(family), settings.backend.name, settings.dynamic
        self._start()

    def clear(self) -> None:
        self.shelf.forget()
        self._start()

    def _start(self) -> None:
        # Ranks that run the same script give it the same name, and a new one after each reset.
        self.name = f"{self._title} {_starts[self._title]}"
        _starts[self._title] += not self.settings.is_rehearsal
        self.last_added = 0.0  # when it last gained a segment
        self.break_hits: Counter[Break] = Counter()
        self.lessons = Lessons()
        self.sites: dict[Any, Site] = {}
        self.graphs: dict[Hashable, Any] = {}  # identical graphs are compiled once
        self.retired = Stats()  # of the compiled callables that are gone
        self.entry = self.site((Position(decode(root.__code__), 0, (1, 2)),), Arrival.NOTHING)

    def site(self, positions: tuple[Position, ...], arrival: Arrival = Arrival.RESULT) -> Site:
        key = positions, arrival
        if key not in self.sites:
            hints = Hints(self.lessons, self.settings.fullgraph, self.settings.dynamic)
            hints.fuses_backward = self.settings.backend.fuses_backward
            self.sites.setdefault(key, Site(positions, arrival, hints))
        return self.sites[key]

    def tiers(self) -> list[int]:
        replays = (replay for site in [*self.sites.values()] for replay in site.replays)
        return [tier for replay in replays if (tier := replay.tier) is not None]

    def traces(self, origin: Origin) -> list[Trace]:
        return [
            Trace(site.origin(origin), replay.segment, replay.segment.reason, self.break_hits)
            for site in [*self.sites.values()]
            for replay in reversed(site.replays)
        ]
