"""Records one call as a single graph, and leaves everything as it was."""

from __future__ import annotations

import contextlib
import contextvars
import operator
import warnings
from collections.abc import Iterator, Sequence
from types import CellType
from typing import Any

import torch

from magneto._bytecode.instructions import NULL
from magneto._collector import collecting_seldom
from magneto._errors import ExportError, MagnetoWarning
from magneto._export import fakes, layouts, polyfills, state
from magneto._export.calls import Call
from magneto._export.dims import Rules
from magneto._export.forms import Form, Kind, Leaf
from magneto._export.journal import Journal
from magneto._export.places import Line, refusal
from magneto._export.recorder import ExportRecorder
from magneto._export.translation import Captured, Translator
from magneto._interp.machine import Escaped, HandBack, Machine
from magneto._record import handlers, nested, spans, stops
from magneto._record.sequences import Items
from magneto._record.stops import Abandon, Leaving, Stop
from magneto._record.tables import Table
from magneto._record.values import Constant, Drawn, Late, Made, Produced, Value
from magneto._torch import ambient, export_state, marks, tensors
from magneto._trace import steps
from magneto._trace.segment import Break

_REMEDIES = {
    stops.UNKNOWN_CALL.remedy: "Do it before the export, and pass in what it gives.",
    stops.AUTOGRAD.remedy: "Leave it out of the exported code.",
}
_NOT_ON_META = stops.UNSUPPORTED._replace(
    cause="an operation cannot run on the meta device ({})",
    remedy="Make the model and the arguments under a FakeTensorMode instead, or use real ones.",
)


def capture(function: Any, call: Call, values: Sequence[Any], rules: Rules) -> Captured:
    """`values` are the leaves of the arguments, which the recording may change."""
    return contextvars.copy_context().run(_capture, function, call, values, rules)


def _capture(function: Any, call: Call, values: Sequence[Any], rules: Rules) -> Captured:
    handlers.load()
    journal, mirror = Journal(), state.Mirror(function)
    with collecting_seldom(), export_state.outside_fake_mode(), journal.undoing():
        if ambient.Ambient(*ambient.current()).intercepted:
            raise ExportError("Cannot export under a dispatch mode, a transform or a JIT trace.")
        values, originals = fakes.replace(function, values, journal)
        mirror.note_names()
        named = call.form.rebuilt(iter(values))
        args, kwargs = call.split(named)
        leaves = call.leaves(args, kwargs)
        for axis in rules:
            if axis.dim is not None:
                tensor_marks = vars(values[axis.leaf]).setdefault(marks.DIMS, {})
                tensor_marks[axis.dim] = (marks.MAYBE_DYNAMIC,)
        ints = {
            _slot(call, args, kwargs, leaves[axis.leaf]): axis.leaf
            for axis in rules
            if axis.dim is None
        }
        r = ExportRecorder(journal, set(ints))
        with tensors.no_overrides(), fakes.pretending(r, bool(originals)), _explaining(r):
            result = _run(r, function, args, kwargs)
            form = Form.of(result.real, "the result")
            results = [_value_at(r, result, leaf) for leaf in form.leaves(result.real)]
            _check_nothing_hidden(r, result, results)
            form.hide_text()
            state.note_used(r, results)
            replaced = state.replaced_buffers(r, mirror)
            _warn_of_lost_changes(r, mirror, named, leaves, results)
            captured = Translator(r, mirror, leaves, ints).finish(form, results, replaced)
            fakes.put_back(captured.root, originals)
            captured.layouts = layouts.asked_of(values, journal.asked_layouts)
            return captured


def _slot(call: Call, args: Any, kwargs: Any, leaf: Leaf) -> tuple[int, Any]:
    """The id of the container that holds the leaf, and its key there."""
    (_, name), *route = leaf.route
    container, key = (kwargs, name) if name in kwargs else (args, call.positional.index(name))
    for kind, inner in route:
        owner = container[key]
        container, key = vars(owner) if kind is Kind.OBJECT else owner, inner
    return id(container), key


def _run(r: ExportRecorder, function: Any, args: Any, kwargs: Any) -> Value:
    given = []
    for real, label in ((function, "callee"), (args, "args"), (kwargs, "kwargs")):
        given.append(value := r.read(real, steps.TRUE, real, required=False))
        value.step.label = label
    machine = Machine(r, r.frames)
    machine.enter(r.run(polyfills.call, *given))
    return spans.run(r, machine)


def _value_at(r: ExportRecorder, value: Value, leaf: Leaf) -> Value:
    if leaf.value is None:
        return Constant(None)
    for kind, key in leaf.route:
        if kind is Kind.MODULE:
            for name in key.split("."):
                value = nested.call(r, Constant(getattr), value, Constant(name))
        else:
            getter = polyfills.attribute if kind is Kind.OBJECT else operator.getitem
            value = nested.call(r, Constant(getter), value, Constant(key))
    return value


def _check_nothing_hidden(r: ExportRecorder, result: Value, leaves: list[Value]) -> None:
    """What varies must be a leaf of the result, or it would keep the example's value."""
    pending, seen = [(result, result)], set(leaves)
    while pending:
        value, holder = pending.pop()
        if value in seen:
            continue
        seen.add(value)
        is_symbolic = value.step is not None and r.is_symbolic(value.step) and not value.fixed
        if is_symbolic or isinstance(value, Produced | Late | Drawn):
            kinds = type(value.real).__name__, type(holder.real).__name__
            raise ExportError(
                "Cannot export: the result has a {} that varies inside a {}, which a program "
                "cannot give. Return it in a tuple or a dict.".format(*kinds)
            )
        if isinstance(value, Made):
            is_plain = type(value.real) in (dict, list, tuple, torch.Size, CellType)
            parts = [value.attributes, *(value.fields or {}).values()]
            if isinstance(value.content, Items | Table):
                held = value.content.values
                parts += held.values() if isinstance(held, dict) else held
            else:
                parts += value.args
            pending += [
                (part, holder if is_plain else value) for part in parts if isinstance(part, Value)
            ]


def _warn_of_lost_changes(
    r: ExportRecorder, mirror: state.Mirror, named: Any, leaves: list[Leaf], results: list[Value]
) -> None:
    returned = {id(each.real) for each in results} | {id(leaf.value) for leaf in leaves}
    lost = [
        leaf.path
        for leaf in Form.of(named).leaves(named)
        if isinstance(leaf.value, torch.Tensor) and id(leaf.value) not in returned
    ]
    notes = [f"stores a tensor in its argument {path}. Return it instead" for path in lost[:1]]
    notes += [
        f"reads and changes {name}. Make that a buffer"
        for name in state.changed_slots(r, mirror, leaves)
    ]
    for note in notes:
        message = f"The exported program will not do what the call does here: it {note}."
        warnings.warn(message, MagnetoWarning, stacklevel=7)


@contextlib.contextmanager
def _explaining(r: ExportRecorder) -> Iterator[None]:
    """The program's own exception gets out as it is."""

    def explained(reason: stops.Reason, detail: str, place: Any = None) -> ExportError:
        stack = [(frame.routine, frame.pc) for frame in r.frames]
        return error_for(stops.explain(reason, detail, stack, place))

    try:
        yield
        return
    except Escaped as escaped:
        error = escaped.exception.real
    except Stop as stop:
        is_thrown = isinstance(stop.result, stops.Thrown)
        error = (
            stop.result.exception if is_thrown else explained(stop.reason, stop.detail, stop.place)
        )
    except Leaving as leaving:
        error = explained(leaving.reason, leaving.detail)
    except HandBack as handing:
        error = explained(stops.NATIVE_FRAME, str(handing))
    except Abandon as abandon:
        has_meta = any(each.real.is_meta for each in r.graph.outside_tensors)
        if has_meta and abandon.raised_at and isinstance(abandon.thrown, NotImplementedError):
            error = explained(_NOT_ON_META, str(abandon.thrown).partition(". ")[0])
        elif abandon.thrown is not NULL:
            error = abandon.thrown
            where = stops.explain(stops.RAISES, "", [(f.routine, f.pc) for f in r.frames])
            error.add_note(f"While exporting:\n{Line(where.filename, where.line)}")
        elif abandon.reason:
            error = error_for(abandon.reason)
        else:
            cause = abandon.limit or "native code has changed what the call had read"
            error = abandon.fault or abandon.error or explained(stops.LIMIT, cause)
    finally:
        while r.modes.inference_guards:
            r.modes.inference_guards.pop()[0].real.__exit__(None, None, None)
    raise error from None


def error_for(reason: Break) -> ExportError:
    remedy = _REMEDIES.get(reason.remedy, reason.remedy)
    return refusal(reason.cause, Line(reason.filename, reason.line), remedy)
