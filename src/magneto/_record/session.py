"""Records one segment: runs from a snapshot to the next stop, and gives the trace of that."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from magneto._backends import GraphInput
from magneto._bytecode.instructions import NULL, Routine
from magneto._collector import collecting_seldom
from magneto._interp.frames import Frame, Position
from magneto._interp.machine import Escaped, HandBack, Machine
from magneto._interp.standins import Place
from magneto._record import aliasing, generators, handlers, snapshots, spans, stops
from magneto._record.escape import Builder
from magneto._record.reading_places import PlacedChecks, Places
from magneto._record.recorder import Recorder
from magneto._record.stops import Abandon, Leaving, Reason, Stop, Unbuildable
from magneto._record.tensors import histories
from magneto._record.values import Value, named_reals
from magneto._torch import tensors
from magneto._trace import steps
from magneto._trace.hints import Hints
from magneto._trace.segment import Arrival, Break, Leave, Segment


@dataclass(eq=False, repr=False)
class Recording:
    """What really happened, in the form that a replay of the segment would give."""

    leave: Leave
    outcome: Any
    positions: tuple[Position, ...] = ()
    reason: Break | None = None
    segment: Segment | None = None
    examples: list[GraphInput] = field(default_factory=list)
    fault: Exception | None = None
    error: BaseException | None = None  # to raise in place of whatever the call would give
    raised_at: tuple[Routine, int] | None = None
    places: Places = field(default_factory=dict)  # if the hints ask for them


def record(
    positions: Sequence[Position],
    frames: Sequence[tuple[Any, ...]],
    arrival: Arrival,
    result: Any,
    hints: Hints,
) -> Recording:
    with collecting_seldom():
        handlers.load()
        r = Recorder(hints)
        if hints.notes_places:
            r.checks = PlacedChecks(r.frames)
        session = _Session(r)
        with tensors.no_overrides():  # `__torch_function__` is traced, and must not also run
            recording = session.run(positions, frames, arrival, result)
        r.modes.update_real_state()
        if type(r.checks) is PlacedChecks:
            recording.places = r.checks.places
        del r, session  # so that the next collection has only the trace to look through
    return recording


class _Session:
    def __init__(self, r: Recorder) -> None:
        self._r = r
        self._machine = Machine(r, r.frames)
        self._untouched: dict[int, tuple[int, list[Value], steps.Step]] = {}

    def run(
        self,
        positions: Sequence[Position],
        frames: Sequence[tuple[Any, ...]],
        arrival: Arrival,
        result: Any,
    ) -> Recording:
        r, machine = self._r, self._machine
        for depth, (position, slots) in enumerate(zip(positions, frames, strict=True)):
            source = r.read(None, steps.FRAME, depth, required=False).step
            source.label = f"<{position.routine.code.co_name}>"
            r.frames.append(frame := snapshots.thaw(r, position, slots, source))
            self._untouched[depth] = frame.pc, frame.flatten(), source
        given = r.read(result, steps.RESULT, required=False)
        given.varies = type(result) is float
        try:
            if arrival is Arrival.RESULT:
                machine.deliver(given)
            elif arrival is Arrival.EXCEPTION:
                machine.throw(given)
            del given
            return self._finish(Leave.RETURN, [spans.run(r, machine)])
        except Escaped as escaped:
            return self._finish(Leave.RAISE, [escaped.exception])
        except Stop as stop:
            reason = self._explain(stop.reason, stop.detail, stop.place)
            callee, args, kwargs = machine.take_operation()
            return self._finish(Leave.CALL, [callee, *args], kwargs, reason, stop.result)
        except Leaving as leaving:
            reason = self._explain(leaving.reason, leaving.detail)
            return self._finish(Leave.HAND_BACK, [], reason=reason)
        except HandBack as handing:
            reason = self._explain(stops.NATIVE_FRAME, str(handing))
            return self._finish(Leave.HAND_BACK, [], reason=reason)
        except Abandon as abandon:
            return self._abandon(abandon)
        except (RecursionError, MemoryError):
            return self._abandon(Abandon())
        except Exception as fault:
            return self._abandon(Abandon(fault=fault))
        except BaseException as interrupt:
            return self._abandon(Abandon(thrown=interrupt))

    def _explain(self, reason: Reason, detail: str, place: Place | None = None) -> Break:
        return stops.explain(reason, detail, [(f.routine, f.pc) for f in self._r.frames], place)

    def _abandon(self, abandon: Abandon) -> Recording:
        r = self._r
        reason = self._explain(stops.LIMIT, abandon.limit) if abandon.limit else abandon.reason
        if abandon.result is not NULL:
            self._machine.take_operation()
        generators.update_real_objects(r)
        frames = [
            Frame.unflatten(frame.routine, frame.pc, snapshots.real_slots(frame.flatten()))
            for frame in r.frames
        ]
        outcome = frames, abandon.result, abandon.thrown
        if not frames and abandon.thrown is NULL:
            outcome = frames, self._machine.result.real, NULL
        r.frames.clear()
        recording = Recording(Leave.ABANDON, outcome, reason=reason, raised_at=abandon.raised_at)
        recording.fault, recording.error = abandon.fault, abandon.error
        return recording

    def _finish(
        self,
        leave: Leave,
        values: list[Value],
        keywords: dict[str, Value] | None = None,
        reason: Break | None = None,
        result: Any = NULL,
    ) -> Recording:
        r, keywords = self._r, keywords or {}
        frozen = [snapshots.freeze(frame) for frame in r.frames]
        frames = tuple(snapshots.real_slots(slots) for _, slots in frozen)
        outcome: Any
        if leave is Leave.HAND_BACK:
            outcome = frames
        elif leave is not Leave.CALL:
            outcome = values[0].real
        elif result is not NULL:
            outcome = frames, _already_run, (result,), {}
        else:
            args = tuple(value.real for value in values[1:])
            outcome = frames, values[0].real, args, named_reals(keywords)
        recording = Recording(leave, outcome, tuple(position for position, _ in frozen), reason)
        try:
            self._write_segment(recording, [slots for _, slots in frozen], values, keywords)
        except (Unbuildable, RecursionError):  # the latter if what escapes is nested too deep
            pass
        except Abandon as abandon:
            recording.error, recording.reason = abandon.error, recording.reason or abandon.reason
        except Exception as fault:
            recording.fault = fault
        except BaseException as interrupt:
            recording.error = interrupt
        finally:
            generators.update_real_objects(r)
            r.frames.clear()
        return recording

    def _write_segment(
        self,
        recording: Recording,
        frames: list[list[Value]],
        values: list[Value],
        keywords: dict[str, Value],
    ) -> None:
        r = self._r
        r.modes.log_changes(r)
        for change in r.graph.last_changes:
            change(r)
        builder = Builder(r)
        builder.replay_effects()
        if recording.leave in (Leave.RETURN, Leave.RAISE):
            operand = builder.operand(values[0])
        else:
            each = [self._frame_operand(builder, *pair) for pair in enumerate(frames)]
            operand = builder.emit(steps.TUPLE, *each)
        if recording.leave is Leave.CALL:
            named = builder.emit(dict, *map(builder.operand, keywords.values()))
            named.keywords = tuple(keywords)
            call = builder.operand(values[0]), builder.tuple_of(values[1:]), named
            operand = builder.emit(steps.TUPLE, operand, *call)
        builder.finish()
        for node in r.graph.keep_fallible(list(builder.outputs)):
            builder.outputs[node] = steps.Step(steps.OUTPUT, ())
        histories.keep_if_results_mix_spent_and_whole(r)
        graph, traits, recording.examples = r.graph.finish(r, list(builder.outputs))
        aliasing.guard_aliases(r)
        recording.segment = Segment(
            ambient=r.modes.entry,
            checks=[*r.checks],
            draws=r.draws,
            undo=r.undo if graph and r.graph.may_fail else [],
            graph=graph,
            traits=traits,
            outputs=list(builder.outputs.values()),
            effects=builder.steps,
            leave=recording.leave,
            operand=operand,
            positions=recording.positions,
            reason=recording.reason,
            has_overrides=r.modes.has_overrides,
            premises=r.premises,
        )

    def _frame_operand(self, builder: Builder, depth: int, slots: list[Value]) -> Any:
        pc, before, source = self._untouched.get(depth, (-1, [], None))
        if pc == self._r.frames[depth].pc and slots == before:
            return source
        return builder.tuple_of(slots)


def _already_run(result: Any) -> Any:
    if isinstance(result, stops.Thrown):
        raise result.exception
    return result
