"""One call, as a chain of segments with native operations between them."""

from __future__ import annotations

from typing import Any, NoReturn

from magneto import _stances
from magneto._bytecode.instructions import NULL
from magneto._errors import report_fault
from magneto._interp.standins import raise_unchanged
from magneto._runtime import limits, misses, persistence, restoring
from magneto._runtime.program import Counts, Program, Replay, Site
from magneto._runtime.progress import Finished, unwind
from magneto._runtime.stepping import Stepping, is_eager
from magneto._torch import ambient
from magneto._trace.checks import MISS
from magneto._trace.segment import Break, Leave
from magneto._trace.source import GraphFailed, GuardFailed


class Call(Stepping):
    first: Replay | None = None  # the segment that it began with
    missed: Replay | None = None  # one that has just been tried
    failure: tuple[Replay, BaseException] | None = None  # one that has just raised
    has_recorded = False
    visited: frozenset[Site] = frozenset()  # where it has recorded or loaded a segment
    _loaded: Replay | None = None  # from disk, and about to be tried
    _idle = 0  # segments since the last graph

    def __init__(self, program: Program, counts: Counts, frames: tuple[Any, ...]) -> None:
        super().__init__(program, frames)
        self.counts = counts

    def run(self) -> Any:
        modes = ambient.current(), ambient.autocast_details()
        try:
            result, error = self._run_to_end()
        except BaseException as interrupt:
            result, error = NULL, interrupt
        persistence.note_end_of_call()
        if error is not NULL and not isinstance(error, Exception) and type(error) is not SystemExit:
            # Interpreted, the `__enter__` and `__exit__` of a mode are slow enough to be hit.
            ambient.leave_transforms(ambient.Ambient(*modes[0]))
            ambient.restore(ambient.Ambient(*modes[0]))
            ambient.set_autocast_details(modes[1])
        if error is NULL:
            return result
        try:
            raise_unchanged(error)
        finally:
            del error

    def _run_to_end(self) -> tuple[Any, Any]:
        try:
            if self.failure:
                self._replay_raised()
            previous = None
            while True:
                previous = self._advance(previous)
        except Finished as finished:
            outcome = finished.result, finished.error
            finished.result = finished.error = None
            return outcome
        except Exception as error:  # Magneto's own, which the program's handlers are not for
            unwind(self.take_frames())
            return NULL, error
        except BaseException as raised:
            interrupt = raised
        try:
            self.raise_at_next_operation(interrupt)
        except Finished as finished:
            return finished.result, finished.error

    def _advance(self, previous: Replay | None) -> Replay | None:
        """Runs one segment and the native operation after it."""
        site = self.site
        if _stances.unusual and site is not self.program.entry and is_eager():
            self.step_while_eager()
            return None
        if site.is_native:
            self._hand_back_site()
            return None
        likely = previous and previous.successor
        for replay in (likely, *site.replays) if likely else site.replays:
            if replay is self.missed or not (
                replay.suits_modes() or replay.ambient == ambient.current()
            ):
                continue
            try:
                outcome = replay.run(self.frames, self.given)
            except BaseException as error:
                self.failure = replay, error
            else:
                if outcome is not MISS:
                    self.frames = ()  # an interrupt must never go back to them
                    break
                self.missed = replay
                continue
            self._replay_raised()
        else:
            self.missed = None
            return self._miss(ambient.current())
        self.stand_at(replay.leave, replay.segment.positions, outcome)
        del outcome
        self.missed = self._loaded = None
        if previous:
            previous.successor = replay
        elif site is self.program.entry:
            self.first = replay
        self.counts.graph_runs += replay.has_graph
        self._idle = 0 if replay.has_graph else self._idle + 1
        return self._go_on(replay.leave, replay.segment.reason, replay)

    def _go_on(self, leave: Leave, reason: Break | None, replay: Replay | None) -> Replay | None:
        if leave is Leave.RETURN:
            raise Finished(result=self.take_given())
        if leave is Leave.RAISE:
            raise Finished(error=self.take_given())
        if reason:
            self.program.break_hits[reason] += 1
        if leave is Leave.HAND_BACK:
            self.hand_back()
            return None
        site = replay.next_site(self.program) if replay else self.program.site(self.positions)
        if not self.call_natively(site, reason is not None and reason.inspects_stack):
            return None
        if self._idle > limits.IDLE_SEGMENTS and not site.is_native:
            site.is_native, self._idle = True, 0
            misses.warn_of_limit(
                self, f"{limits.IDLE_SEGMENTS} breaks in a row have no tensor work"
            )
        return replay

    def _hand_back_site(self) -> None:
        self.counts.native_calls += self.site is self.program.entry
        self.hand_back(*self.take_arrival())

    def _replay_raised(self) -> NoReturn:
        """Nothing has happened yet if it was a guard, or a graph that could be undone."""
        assert self.failure is not None
        (replay, error), self.failure = self.failure, None
        cause = error.__cause__
        if type(error) is GraphFailed and cause is not None:
            self.raise_at_next_operation(cause)
        if type(error) is GuardFailed:
            assert cause is not None
            if not isinstance(cause, Exception):
                self.raise_at_next_operation(cause)
            self.site.discard(replay)
            report_fault("A guard of Magneto's failed", cause, misses.NATIVELY)
        elif type(error) is not GraphFailed:
            ambient.restore(replay.segment.ambient)
            self.finish_natively(thrown=error)
        elif replay.segment.traits.guesses and not self.site.hints.fullgraph:
            self.site.hints.no_guesses = True
            self.site.discard(replay)
        del error, cause
        self.finish_natively(*self.take_arrival())

    def _miss(self, now: tuple[Any, ...]) -> Replay | None:
        site = self.site
        if ambient.Ambient(*now).intercepted or not misses.is_wanted(self, self.counts):
            self.counts.native_calls += site is self.program.entry
            self.finish_natively(*self.take_arrival())
        is_first_visit = site not in self.visited
        if not misses.may_record(self, self.counts, is_first_visit):
            self._hand_back_site()
            return None
        self.visited |= {site}
        has_loaded = self._loads(now)
        self.counts.recordings_at[site] += is_first_visit
        if has_loaded:
            return None
        self.counts.recordings += not self.has_recorded
        self.has_recorded = True
        leave, reason, replay = misses.record(self, self.counts)
        if site is self.program.entry:
            self.first = replay
        return self._go_on(leave, reason, replay)

    def _loads(self, now: tuple[Any, ...]) -> bool:
        """Whether the site has gained a segment from disk. If that misses too, the call records."""
        try:
            self._loaded = None if self._loaded else misses.load(self, self.counts, now)
        except restoring.NotYet:
            pass
        else:
            return self._loaded is not None
        self.counts.native_calls += self.site is self.program.entry
        self.finish_natively(*self.take_arrival())
