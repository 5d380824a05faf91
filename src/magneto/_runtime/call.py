"""One call, as a chain of segments with native operations between them."""

from __future__ import annotations

import linecache
from collections import Counter
from typing import TYPE_CHECKING, Any, NoReturn

from magneto._backends import NeedsConcreteValues
from magneto._bytecode.instructions import NULL
from magneto._errors import GraphBreakError, report_fault, warn_once
from magneto._interp.frames import Frame, Position
from magneto._interp.handback import finish_frames, finish_top_frame
from magneto._interp.standins import call_from, drop_hidden_entries, raise_unchanged
from magneto._runtime import limits
from magneto._runtime.generalising import learn_from_miss
from magneto._runtime.graphs import GraphRunner, graph_key
from magneto._runtime.program import Program, Replay, Site
from magneto._stats import Stats
from magneto._torch import ambient, tensors
from magneto._trace.checks import MISS
from magneto._trace.segment import Arrival, Break, Leave
from magneto._trace.source import GraphFailed, GuardFailed

if TYPE_CHECKING:
    from magneto._record.session import Recording

_NATIVELY = "This code runs uncompiled."


class Counts:
    def __init__(self) -> None:
        self.calls = self.recordings = self.native_calls = 0
        self.graphs = self.graph_runs = self.graph_breaks = 0
        self.recordings_at: Counter[Site] = Counter()

    def freeze(self) -> Stats:
        replays = self.calls - self.recordings - self.native_calls
        graphs = self.graphs, self.graph_runs, self.graph_breaks
        return Stats(self.calls, self.recordings, replays, self.native_calls, *graphs)


class _Unwind(BaseException):
    """Runs the program's `finally` and `with` blocks, past its `except Exception`."""


class _Finished(Exception):
    """The call has its result, or its exception."""

    def __init__(self, result: Any = NULL, error: Any = NULL) -> None:
        self.result = result
        self.error = error


class Call:
    """`positions` and `frames` always say where the call stands, so it can be unwound from there."""

    first: Replay | None = None
    missed: Replay | None = None
    failure: tuple[Replay, BaseException] | None = None
    _recorded: frozenset[Site] = frozenset()
    _idle = 0

    def __init__(self, program: Program, counts: Counts, frames: tuple[Any, ...]) -> None:
        self._program = program
        self._counts = counts
        self._site = program.entry
        self._positions: tuple[Position, ...] = program.entry.positions
        self._frames = frames
        self._given: Any = None  # the result or exception that the top frame gets

    def run(self) -> Any:
        try:
            if self.failure:
                (replay, error), self.failure = self.failure, None
                self._replay_raised(replay, error)
            previous = None
            while True:
                previous = self._advance(previous)
        except _Finished as finished:
            result, error = finished.result, finished.error
            finished.result = finished.error = None
        except BaseException as interruption:
            result, error = NULL, interruption
            if self._frames:
                try:
                    own = isinstance(interruption, Exception)
                    result = finish_frames(self._take_frames(), thrown=_Unwind() if own else error)
                    error = error if own else NULL
                except _Unwind:
                    pass
        if error is NULL:
            return result
        try:
            raise_unchanged(error)
        finally:
            del error

    def _advance(self, previous: Replay | None) -> Replay | None:
        """Runs one segment and the native operation after it."""
        site, now = self._site, ambient.current()
        if site.is_native:
            return self._hand_back_site()
        likely = previous and previous.successor
        for replay in (likely, *site.replays) if likely else site.replays:
            if replay.ambient != now or replay is self.missed:
                continue
            try:
                outcome = replay.run(self._frames, self._given)
            except BaseException as raised:
                error = raised
            else:
                if outcome is not MISS:
                    break
                self.missed = replay
                continue
            self._replay_raised(replay, error)
        else:
            self.missed = None
            return self._miss(now)
        self.missed = None
        if previous:
            previous.successor = replay
        elif site is self._program.entry:
            self.first = replay
        self._counts.graph_runs += replay.has_graph
        self._idle = 0 if replay.has_graph else self._idle + 1
        segment = replay.segment
        self._stand_at(replay.leave, segment.positions, outcome)
        del outcome
        return self._go_on(replay.leave, segment.reason, replay)

    def _stand_at(self, leave: Leave, positions: tuple[Position, ...], outcome: Any) -> None:
        if leave is Leave.CALL:
            self._frames, self._given = outcome[0], outcome[1:]
        else:
            self._frames, self._given = (
                (outcome, None) if leave is Leave.HAND_BACK else ((), outcome)
            )
        self._positions = positions

    def _go_on(self, leave: Leave, reason: Break | None, replay: Replay | None) -> Replay | None:
        if leave is Leave.RETURN:
            raise _Finished(result=self._take_given())
        if leave is Leave.RAISE:
            raise _Finished(error=self._take_given())
        if leave is Leave.HAND_BACK:
            return self._hand_back(NULL, NULL)
        site = replay and replay.next_site
        if site is None:
            site = self._program.site(self._positions, Arrival.RESULT)
            if replay:
                replay.next_site = site
        frames = self._frames
        try:
            if reason and reason.inspects_stack:
                places = [(place, frames[depth][0].__globals__) for depth, place in site.places]
                handled = next((each[2] for each in reversed(frames) if each[2] is not NULL), None)
                self._given = call_from(places, handled, *self._take_given())
            else:
                self._given = call_from((), None, *self._take_given())
        except BaseException as error:
            self._given = error
        else:
            self._site = site
            if self._idle > limits.IDLE_SEGMENTS and not site.is_native:
                self._give_up(site, f"{limits.IDLE_SEGMENTS} breaks in a row have no tensor work")
            return replay
        return self._arrive_with_error()

    def _arrive_with_error(self) -> None:
        """Not to be called in an `except` block, whose exception the program would see."""
        drop_hidden_entries(self._given)
        has_handler = any(p.routine.instructions[p.pc].handler for p in self._positions)
        if not has_handler or not isinstance(self._given, Exception):
            self._finish_natively(NULL, self._take_given())
        self._site = self._program.site(self._positions, Arrival.EXCEPTION)

    def _take_given(self) -> Any:
        given, self._given = self._given, None
        return given

    def _take_frames(self) -> list[Frame[Any]]:
        frames, self._frames = self._frames, ()
        pairs = zip(self._positions, frames, strict=False)
        return [Frame.unflatten(position.routine, position.pc, slots) for position, slots in pairs]

    def _arrival(self) -> tuple[Any, Any]:
        arrival, given = self._site.arrival, self._take_given()
        return (
            given if arrival is Arrival.RESULT else NULL,
            given if arrival is Arrival.EXCEPTION else NULL,
        )

    # Running natively

    def _finish_natively(self, result: Any, thrown: Any) -> NoReturn:
        self._finish_frames(self._take_frames(), result, thrown)

    def _finish_frames(self, frames: list[Frame[Any]], result: Any, thrown: Any) -> NoReturn:
        try:
            result = finish_frames(frames, result, thrown)
        except BaseException as error:
            drop_hidden_entries(error)
            raise _Finished(error=error) from None
        finally:
            del thrown
        raise _Finished(result=result)

    def _hand_back_site(self) -> None:
        if self._site is self._program.entry and not self._recorded:
            self._counts.native_calls += 1
        self._hand_back(*self._arrival())

    def _hand_back(self, result: Any, thrown: Any) -> None:
        """CPython finishes the top frame. Its callers stay compiled."""
        if len(self._frames) <= 2:  # only the root would be left
            self._finish_natively(result, thrown)
        callers = self._frames[:-1]
        frames = self._take_frames()
        self._frames, self._positions, self._idle = callers, self._positions[:-1], 0
        try:
            self._given = finish_top_frame(frames, result, thrown)
        except BaseException as error:
            self._given = error
        else:
            self._site = self._program.site(self._positions, Arrival.RESULT)
            return
        self._arrive_with_error()

    def _give_up(self, site: Site, cause: str) -> None:
        site.is_native = True
        self._warn_of_limit(site, cause)

    def _warn_of_limit(self, site: Site, cause: str) -> None:
        if site.places:
            place = site.places[-1][1]
            where = f"{place.name} ({place.filename}:{place.line})"
        else:
            callee = self._frames[0][3]
            where = getattr(callee, "__qualname__", type(callee).__name__)
        warn_once((self._program, cause), f"Magneto runs {where} uncompiled: {cause}.")

    def _replay_raised(self, replay: Replay, error: BaseException) -> NoReturn:
        """Nothing has happened if it was a guard, or a graph that could be undone."""
        if type(error) is GuardFailed:
            self._site.replays = tuple(each for each in self._site.replays if each is not replay)
            replay.ambient = ()
            assert isinstance(error.__cause__, Exception)
            report_fault("A guard of Magneto's failed", error.__cause__, _NATIVELY)
        elif type(error) is not GraphFailed:
            ambient.restore(replay.segment.ambient)
            self._finish_natively(NULL, error)
        self._finish_natively(*self._arrival())

    # Recording

    def _miss(self, now: tuple[Any, ...]) -> Replay | None:
        site, counts, program = self._site, self._counts, self._program
        if ambient.Ambient(*now).intercepted:
            counts.native_calls += site is program.entry
            self._finish_natively(*self._arrival())
        is_new = site not in self._recorded
        if site.recordings >= limits.SEGMENTS or (
            is_new and counts.recordings_at[site] >= limits.RECORDINGS
        ):
            if not site.is_full:
                site.is_full = True
                changed = ", ".join(learn_from_miss(site, self._frames, self._given)[:3])
                cause = "it has been recorded too often"
                self._warn_of_limit(site, cause + (f", as {changed} changed" if changed else ""))
            return self._hand_back_site()
        if not site.recordings and len(program.sites) > limits.SITES:
            self._give_up(site, f"it breaks at over {limits.SITES} places")
            return self._hand_back_site()
        from magneto._record.session import record

        try:
            learn_from_miss(site, self._frames, self._given)
        except Exception as fault:
            report_fault("Magneto failed to compare two calls", fault, "It may record more often.")
        counts.recordings += not self._recorded
        counts.recordings_at[site] += is_new
        self._recorded |= {site}
        site.recordings += 1
        site.hints.impatient = len(site.replays) >= limits.PATIENT_RECORDINGS and (
            counts.recordings_at[site] >= limits.PATIENT_RECORDINGS and not site.hints.fullgraph
        )
        recording = record(site.positions, self._frames, site.arrival, self._given, site.hints)
        if recording.leave is Leave.ABANDON:
            self._abandon(recording)
        self._stand_at(recording.leave, recording.positions, recording.outcome)
        leave, reason, recording.outcome = recording.leave, recording.reason, None
        if reason and program.settings.fullgraph:
            self._refuse_break(leave, reason)
        counts.graph_breaks += reason is not None
        replay = self._publish(site, recording)
        del recording
        return self._go_on(leave, reason, replay)

    def _abandon(self, recording: Recording) -> NoReturn:
        frames, result, thrown = recording.outcome
        self._frames, recording.outcome, program = (), None, self._program
        try:
            if recording.fault:
                self._site.is_native = True
                report_fault("Magneto failed while recording", recording.fault, _NATIVELY)
            elif reason := recording.reason:
                if program.settings.fullgraph:
                    raise GraphBreakError(_explanation(reason))
                where = f"{reason.filename}:{reason.line}"
                warn_once(
                    (program, reason.cause), f"Magneto runs {where} uncompiled: {reason.cause}."
                )
        except Exception as error:
            self._site.is_native = False
            try:
                finish_frames(frames, thrown=_Unwind())
            except _Unwind:
                pass
            raise _Finished(error=error) from None
        try:
            self._finish_frames(frames, result, thrown)
        except _Finished as finished:
            if recording.raised_at and finished.error is NULL:  # the program expects the error
                program.lessons.raising_operations.add(recording.raised_at)
            raise

    def _refuse_break(self, leave: Leave, reason: Break) -> NoReturn:
        if reason.kind == "raises" and leave is Leave.CALL:
            # If the program's error gets out, that is the one to see.
            try:
                result, thrown = call_from((), None, *self._take_given()), NULL
            except Exception as error:
                result, thrown = NULL, error
            try:
                self._finish_natively(result, thrown)
            except _Finished as finished:
                if finished.error is not NULL:
                    raise
        raise GraphBreakError(_explanation(reason))

    def _publish(self, site: Site, recording: Recording) -> Replay | None:
        segment, program = recording.segment, self._program
        try:
            if recording.fault:
                raise recording.fault
            if segment is None:
                return None
            key = segment.graph and self._key(recording)
        except Exception as fault:
            return self._failed(site, fault)
        runner = program.graphs.get(key)
        if segment.graph and runner is None:
            backend = program.settings.backend
            runner = GraphRunner(segment, backend)
            self._counts.graphs += 1
            try:
                may_refuse = not (site.hints.concrete or site.hints.fullgraph)
                runner.compile(backend, recording.examples, may_refuse)
            except NeedsConcreteValues:
                site.hints.concrete = True
                return None
            program.graphs[key] = runner
        try:
            replay = Replay(segment, runner)
        except Exception as fault:
            return self._failed(site, fault)
        site.replays = (replay, *site.replays)
        if site is program.entry:
            self.first = replay
        return replay

    @staticmethod
    def _key(recording: Recording) -> Any:
        assert recording.segment is not None
        with tensors.no_overrides():
            return graph_key(recording.segment, recording.examples)

    @staticmethod
    def _failed(site: Site, fault: Exception) -> None:
        report_fault("Magneto failed to make a trace", fault, _NATIVELY)
        site.is_native = True


def _explanation(reason: Break) -> str:
    source = linecache.getline(reason.filename, reason.line).strip()
    return (
        f"fullgraph=True, but the graph breaks: {reason.cause}.\n"
        f'  File "{reason.filename}", line {reason.line}\n'
        f"    {source}\n"
        f"{reason.remedy} Or compile without fullgraph=True, which makes a break harmless."
    )
