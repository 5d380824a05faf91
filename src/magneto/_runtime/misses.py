"""When no trace fits: whether to record, and what becomes of the recording."""

from __future__ import annotations

import time
from functools import partial
from typing import TYPE_CHECKING, Any, NoReturn

from magneto import _journal, _stances
from magneto._backends import GraphInput, NeedsConcreteValues, resolve
from magneto._bytecode.instructions import NULL
from magneto._collector import collecting_seldom
from magneto._config import config
from magneto._errors import GraphBreakError, report_fault, warn_once
from magneto._runtime import comparing, limits, persistence, restoring
from magneto._runtime.generalising import learn_from_miss
from magneto._runtime.graph_keys import graph_key
from magneto._runtime.graphs import GraphRunner
from magneto._runtime.program import Counts, Program, Replay, Site
from magneto._runtime.progress import Finished, Progress, finish, unwind
from magneto._runtime.reporting import Report
from magneto._runtime.traces import GraphBreak, Origin
from magneto._torch import distributed, symbolic_tracing
from magneto._trace.segment import Break, Leave, Segment

if TYPE_CHECKING:
    from magneto._record.session import Recording

NATIVELY = "This code runs uncompiled."


def is_wanted(call: Progress, counts: Counts) -> bool:
    """Whether a new trace is, as things stand around the call."""
    is_off = config.disable and not call.program.settings.is_rehearsal
    if is_off or symbolic_tracing.is_under_way():
        return False
    stance = _stances.current().name
    if stance == _stances.FAIL_ON_RECOMPILE:
        function, filename, line, _ = call.site.origin(counts.origin)
        cause = comparing.summary(_compare(call)) or "it has no trace yet"
        raise RuntimeError(
            f'The stance is "fail_on_recompile", but {function} would have to be recorded from '
            f"{filename}:{line}: {cause}. Make such a call before you set the stance."
        )
    return stance != _stances.EAGER_ON_RECOMPILE


def may_record(call: Progress, counts: Counts, is_first_visit: bool) -> bool:
    site = call.site
    if not site.recordings and len(call.program.sites) > limits.SITES:
        site.is_native = True
        warn_of_limit(call, f"it breaks at over {limits.SITES} places")
        return False
    limit = config.recompile_limit if counts.limit is None else counts.limit
    too_many_calls = is_first_visit and counts.recordings_at[site] >= limit
    if not too_many_calls and site.recordings < limits.SEGMENTS:
        return True
    if not site.is_full:
        site.is_full = True
        changed = comparing.summary(_compare(call))
        cause = "it has been recorded too often" if limit else "the recompile limit is 0"
        warn_of_limit(call, f"{cause}, and now {changed}" if changed else cause)
    return False


def warn_of_limit(call: Progress, cause: str) -> None:
    if call.site.places:
        place = call.site.places[-1][1]
        where = f"{place.name} ({place.filename}:{place.line})"
    else:
        where = Origin.of(call.frames[0][3]).function
    _warn(call.program, where, cause)


def _warn_at(program: Program, reason: Break) -> None:
    _warn(program, f"{reason.filename}:{reason.line}", reason.cause)


def _warn(program: Program, where: str, cause: str) -> None:
    warn_once((id(program), cause), f"Magneto runs {where} uncompiled: {cause}.")


def _compare(call: Progress, learns: bool = False) -> list[comparing.Change]:
    site = call.site
    try:
        found = list(comparing.mismatches(site, call.frames, call.given))
        if learns:
            learn_from_miss(site.hints, found)
        return comparing.changes_since_closest(found)
    except Exception as fault:
        report_fault("Magneto failed to compare two calls", fault, "It may record more often.")
        return []


def load(call: Progress, counts: Counts, now: tuple[Any, ...]) -> Replay | None:
    """Publishes a segment from disk that fits the call, if there is one."""
    site, replay = call.site, None
    report = Report(call.program, site, counts, _journal.LOADED)
    if counts.watcher:  # for others, a trace from disk is no recompile and needs no cause
        report.changes = _compare(call)
    with collecting_seldom():
        fitting = restoring.fitting(call, now)
        while replay is None:
            with report.tracing():
                if (found := next(fitting, None)) is None:
                    return None
            segment = found.segment
            may_refuse = not (found.is_concrete or site.hints.fullgraph)
            with report.compiling():
                replay = _publish(call.program, site, counts, segment, found.examples, may_refuse)
    site.recordings += 1
    counts.graph_breaks += segment.reason is not None
    if segment.reason and segment.reason.kind == "limit":
        _warn_at(call.program, segment.reason)
    replay.put_off_learning()
    report.finish(segment, segment.reason, {})
    return replay


def record(call: Progress, counts: Counts) -> tuple[Leave, Break | None, Replay | None]:
    """Runs the next segment while recording it, and leaves the call standing at its end."""
    program, site = call.program, call.site
    if program.settings.backend.inductor_settings is not None and not program.settings.is_rehearsal:
        from magneto._tiers import start_worker

        start_worker(program.settings.backend)
    report = Report(program, site, counts, _journal.RECORDED)
    is_sample = not site.recordings and _stances.current().name in _stances.COMPILE_LATER
    with report.tracing():
        report.changes = _compare(call, learns=True) or _other_cause(site)
        site.hints.notes_places = bool(report.changes)
        is_concrete = site.hints.concrete
        recording = _run_recorder(call, counts)
    if recording.leave is Leave.ABANDON:
        _abandon(call, recording, report)

    call.stand_at(recording.leave, recording.positions, recording.outcome)
    recording.outcome = None
    if recording.error:
        raise recording.error
    if recording.reason and site.hints.fullgraph:
        _refuse_break(call, recording.leave, recording.reason)
    if recording.reason and recording.reason.kind == "limit":
        _warn_at(program, recording.reason)
    counts.graph_breaks += recording.reason is not None
    replay, segment = None, recording.segment
    if recording.fault:
        _give_up(site, "Magneto failed to make a trace", recording.fault)
    elif is_sample:
        site.sample = segment
    elif segment:
        may_refuse = not (is_concrete or site.hints.fullgraph)
        with report.compiling():
            replay = _publish(program, site, counts, segment, recording.examples, may_refuse)
        kept = segment if replay else None
        persistence.keep(program, site, kept, recording.examples, is_concrete)
    report.finish(segment, recording.reason, recording.places)
    return recording.leave, recording.reason, replay


def _other_cause(site: Site) -> list[comparing.Change]:
    """Of a recompile for which no guard is to blame."""
    if not site.recordings or site.sample:
        return []
    if site.hints.concrete:
        return [comparing.Change("the backend cannot take sizes that depend on tensor values")]
    if site.hints.no_guesses:
        return [comparing.Change("what the graph assumed of tensor values has failed")]
    return [comparing.Change("an earlier recording has left no usable trace, or is not done yet")]


def _run_recorder(call: Progress, counts: Counts) -> Recording:
    with collecting_seldom():
        from magneto._record import session  # a call that only replays never loads the recorder

    site = call.site
    if distributed.is_initialized() and not call.program.settings.is_rehearsal:
        from magneto._runtime import agreement

        agreement.exchange(call.program, site)
    site.recordings += 1
    patience = min(len(site.replays), counts.recordings_at[site] - 1)
    site.hints.impatient = patience >= limits.PATIENT_RECORDINGS and not site.hints.fullgraph
    frames, call.frames = call.frames, ()  # an interrupt must never go back to them
    return session.record(site.positions, frames, site.arrival, call.take_given(), site.hints)


def _abandon(call: Progress, recording: Recording, report: Report) -> NoReturn:
    frames, result, thrown = recording.outcome
    call.frames, call.given, recording.outcome = (), None, None
    try:
        if recording.error:
            raise recording.error
        if recording.fault:
            _give_up(call.site, "Magneto failed while recording", recording.fault)
        elif reason := recording.reason:
            if call.site.hints.fullgraph:
                raise GraphBreakError(_explanation(reason))
            if reason.kind == "limit":
                _warn_at(call.program, reason)
        report.finish(None, recording.reason, recording.places)
        if recording.reason:
            call.program.break_hits[recording.reason] += 1
    except Exception:
        unwind(frames)
        raise
    try:
        finish(frames, result, thrown)
    except Finished as finished:
        if recording.raised_at and finished.error is NULL:  # the program expects the error
            call.program.lessons.raising_operations.add(recording.raised_at)
        raise


def _refuse_break(call: Progress, leave: Leave, reason: Break) -> NoReturn:
    if reason.kind == "raises" and leave is Leave.CALL:
        # If the program's own error gets out, that is the one to see.
        try:
            call.finish_after_native_call()
        except Finished as finished:
            if finished.error is not NULL:
                raise
    raise GraphBreakError(_explanation(reason))


def _explanation(reason: Break) -> str:
    source = "".join(f"    {line}\n" for line in GraphBreak.of(reason, 1).underlined())
    return (
        f"fullgraph=True, but the graph breaks: {reason.cause}.\n"
        f'  File "{reason.filename}", line {reason.line}\n'
        f"{source}{reason.remedy} Or compile without fullgraph=True, which makes a break harmless."
    )


def _publish(
    program: Program,
    site: Site,
    counts: Counts,
    segment: Segment,
    examples: list[GraphInput],
    may_refuse: bool,
) -> Replay | None:
    try:
        key = graph_key(segment, examples) if segment.graph else None
    except Exception as fault:
        _give_up(site, "Magneto failed to make a trace", fault)
        return None
    runner = program.graphs.get(key)
    if runner is not None and runner.is_refused and may_refuse:
        site.hints.concrete = True
        return None
    if segment.graph and runner is None:
        runner = GraphRunner(segment)
        counts.graphs += 1
        try:
            backend = (
                resolve("eager") if program.settings.is_rehearsal else program.settings.backend
            )
            runner.compile(backend, examples, may_refuse, program.settings.verify)
        except NeedsConcreteValues:
            if not may_refuse:
                raise  # as `strict` does with any failure
            site.hints.concrete = True
            return None
        program.graphs[key] = runner
    try:
        replay = Replay(segment, runner)
    except Exception as fault:
        _give_up(site, "Magneto failed to make a trace", fault)
        return None
    site.replays, site.sample = (replay, *site.replays), None
    program.last_added = time.monotonic()
    if runner is not None and may_refuse:
        runner.on_refusal.append(partial(_record_concretely, site, replay))
    return replay


def _record_concretely(site: Site, replay: Replay) -> None:
    site.hints.concrete = True
    site.discard(replay)


def _give_up(site: Site, what: str, fault: Exception) -> None:
    report_fault(what, fault, NATIVELY)
    site.is_native = True
