"""When no trace fits: whether to record, and what becomes of the recording."""

from __future__ import annotations

import linecache
from functools import partial
from typing import TYPE_CHECKING, Any, NoReturn

from magneto._backends import GraphInput, NeedsConcreteValues
from magneto._bytecode.instructions import NULL
from magneto._collector import collecting_seldom
from magneto._config import config
from magneto._errors import GraphBreakError, report_fault, warn_once
from magneto._runtime import limits, persistence, restoring
from magneto._runtime.generalising import learn_from_miss
from magneto._runtime.graph_keys import graph_key
from magneto._runtime.graphs import GraphRunner
from magneto._runtime.program import Counts, Program, Replay, Site
from magneto._runtime.progress import Finished, Progress, finish, unwind
from magneto._torch import distributed
from magneto._trace.segment import Break, Leave, Segment

if TYPE_CHECKING:
    from magneto._record.session import Recording

NATIVELY = "This code runs uncompiled."


def may_record(call: Progress, counts: Counts, is_first_visit: bool) -> bool:
    site = call.site
    if not site.recordings and len(call.program.sites) > limits.SITES:
        site.is_native = True
        warn_of_limit(call, f"it breaks at over {limits.SITES} places")
        return False
    too_many_calls = is_first_visit and counts.recordings_at[site] >= config.recompile_limit
    if not too_many_calls and site.recordings < limits.SEGMENTS:
        return True
    if not site.is_full:
        site.is_full = True
        changed = ", ".join(_compare(call)[:3])
        cause = "it has been recorded too often"
        warn_of_limit(call, f"{cause}, as {changed} changed" if changed else cause)
    return False


def warn_of_limit(call: Progress, cause: str) -> None:
    if call.site.places:
        place = call.site.places[-1][1]
        where = f"{place.name} ({place.filename}:{place.line})"
    else:
        callee = call.frames[0][3]
        where = getattr(callee, "__qualname__", type(callee).__name__)
    _warn(call.program, where, cause)


def _warn_at(program: Program, reason: Break) -> None:
    _warn(program, f"{reason.filename}:{reason.line}", reason.cause)


def _warn(program: Program, where: str, cause: str) -> None:
    warn_once((id(program), cause), f"Magneto runs {where} uncompiled: {cause}.")


def _compare(call: Progress) -> list[str]:
    try:
        return learn_from_miss(call.site, call.frames, call.given)
    except Exception as fault:
        report_fault("Magneto failed to compare two calls", fault, "It may record more often.")
        return []


def load(call: Progress, counts: Counts, now: tuple[Any, ...]) -> Replay | None:
    """Publishes a segment from disk that fits the call, if there is one."""
    site = call.site
    with collecting_seldom():
        for found in restoring.fitting(call, now):
            segment = found.segment
            may_refuse = not (found.is_concrete or site.hints.fullgraph)
            if replay := _publish(call.program, site, counts, segment, found.examples, may_refuse):
                break
        else:
            return None
    site.recordings += 1
    counts.graph_breaks += segment.reason is not None
    if segment.reason and segment.reason.kind == "limit":
        _warn_at(call.program, segment.reason)
    replay.put_off_learning()
    return replay


def record(call: Progress, counts: Counts) -> tuple[Leave, Break | None, Replay | None]:
    """Runs the next segment while recording it, and leaves the call standing at its end."""
    if call.program.settings.backend.inductor_settings is not None:
        from magneto._tiers import start_worker

        start_worker(call.program.settings.backend)
    with collecting_seldom():
        from magneto._record import session  # a call that only replays never loads the recorder

    site = call.site
    _compare(call)
    if distributed.is_initialized():
        from magneto._runtime import agreement

        agreement.exchange(call.program, site)
    site.recordings += 1
    patience = min(len(site.replays), counts.recordings_at[site] - 1)
    site.hints.impatient = patience >= limits.PATIENT_RECORDINGS and not site.hints.fullgraph
    is_concrete = site.hints.concrete
    frames, call.frames = call.frames, ()  # an interrupt must never go back to them
    recording = session.record(site.positions, frames, site.arrival, call.take_given(), site.hints)
    del frames
    if recording.leave is Leave.ABANDON:
        _abandon(call, recording)
    call.stand_at(recording.leave, recording.positions, recording.outcome)
    recording.outcome = None
    if recording.error:
        raise recording.error
    if recording.reason and site.hints.fullgraph:
        _refuse_break(call, recording.leave, recording.reason)
    if recording.reason and recording.reason.kind == "limit":
        _warn_at(call.program, recording.reason)
    counts.graph_breaks += recording.reason is not None
    replay = None
    if recording.fault:
        _give_up(site, "Magneto failed to make a trace", recording.fault)
    elif segment := recording.segment:
        may_refuse = not (is_concrete or site.hints.fullgraph)
        replay = _publish(call.program, site, counts, segment, recording.examples, may_refuse)
        kept = segment if replay else None
        persistence.keep(call.program, site, kept, recording.examples, is_concrete)
    return recording.leave, recording.reason, replay


def _abandon(call: Progress, recording: Recording) -> NoReturn:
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
    source = linecache.getline(reason.filename, reason.line).strip()
    return (
        f"fullgraph=True, but the graph breaks: {reason.cause}.\n"
        f'  File "{reason.filename}", line {reason.line}\n'
        f"    {source}\n"
        f"{reason.remedy} Or compile without fullgraph=True, which makes a break harmless."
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
            runner.compile(program.settings.backend, examples, may_refuse)
        except NeedsConcreteValues:
            site.hints.concrete = True
            return None
        program.graphs[key] = runner
    try:
        replay = Replay(segment, runner)
    except Exception as fault:
        _give_up(site, "Magneto failed to make a trace", fault)
        return None
    site.replays = (replay, *site.replays)
    if runner is not None and may_refuse:
        runner.on_refusal.append(partial(_record_concretely, site, replay))
    return replay


def _record_concretely(site: Site, replay: Replay) -> None:
    site.hints.concrete = True
    site.discard(replay)


def _give_up(site: Site, what: str, fault: Exception) -> None:
    report_fault(what, fault, NATIVELY)
    site.is_native = True
