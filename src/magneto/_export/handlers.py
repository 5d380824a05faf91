"""The calls that mean something else in an export. A handler may decline by giving None."""

from __future__ import annotations

import time
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
from torch.utils.checkpoint import checkpoint

from magneto._export import polyfills
from magneto._record import pure, sequences, stops, tables
from magneto._record.polyfills.hooks import Handle
from magneto._record.stops import Stop, name_of
from magneto._record.tensors import inputs, metadata
from magneto._record.values import FALSE, NONE, TRUE, Constant, Drawn, Late, Result, Value
from magneto._torch import export_dims, gradient_hooks, tensors
from magneto._trace import steps
from magneto._trace.graph import BY_VALUES, FIXED, Node, map_nodes

if TYPE_CHECKING:
    from magneto._export.recorder import ExportRecorder

HANDLERS: dict[int, Any] = {
    id(torch.compiler.is_exporting): lambda r, /: TRUE,
    # The fused kernel is no operator that a runtime other than torch has.
    id(torch.backends.mha.get_fastpath_enabled): lambda r, /: FALSE,
}
_CHECKPOINT_OPTIONS = (
    "use_reentrant preserve_rng_state context_fn determinism_check debug early_stop"
)


def _handles(*callables: Any) -> Callable[[Callable[..., Any]], None]:
    return lambda handler: HANDLERS.update(dict.fromkeys(map(id, callables), handler))


@_handles(checkpoint)
def _checkpoint(r: ExportRecorder, function: Value, /, *args: Value, **kwargs: Value) -> Result:
    own = {name: value for name, value in kwargs.items() if name not in _CHECKPOINT_OPTIONS.split()}
    return r.call(function, list(args), own)


@_handles(tensors.APPLY_FUNCTION)
def _custom_function(r: ExportRecorder, cls: Value, /, *args: Value, **kwargs: Value) -> Result:
    """Only its `forward` is exported."""
    setup = r.lookup(r.pin(cls), "setup_context")
    takes_context = setup is None or r.is_object(setup, tensors.DEFAULT_SETUP_CONTEXT)
    given = sequences.new_tuple(args), tables.new_namespace(kwargs)
    return r.run(polyfills.forward_of, cls, TRUE if takes_context else FALSE, *given)


@_handles(gradient_hooks.WRAP_FOR_MODULE_HOOKS)
def _module_hooks(r: ExportRecorder, hooks: Value, register: Value, values: Value, /) -> Value:
    """A program has no hooks on its gradients."""
    return sequences.new_tuple((values, NONE))


@_handles(torch.Tensor.register_hook, torch.Tensor.retain_grad)
def _tensor_hook(r: ExportRecorder, tensor: Value, /, hook: Value | None = None) -> Result:
    return r.call(Constant(Handle), [hook], {}) if hook else NONE


@_handles(tensors.TensorBase.is_contiguous)
def _is_contiguous(r: ExportRecorder, /, *args: Value, **kwargs: Value) -> Value | None:
    if not args or not isinstance(args[0].real, torch.Tensor):
        return None
    _note_layout(r, inputs.inspect(r, args[0]))
    return metadata.answer(r, tensors.TensorBase.is_contiguous, list(args), kwargs)


@_handles(tensors.TensorBase.stride)
def _stride(r: ExportRecorder, /, *args: Value, **kwargs: Value) -> Value | None:
    if not args or not isinstance(args[0].real, torch.Tensor):
        return None
    _note_layout(r, tensor := inputs.inspect(r, args[0]))
    if tensor.node is None or tensor.node.variance == FIXED or r.graph.rebound is not None:
        return None
    metadata.answer(r, tensors.TensorBase.stride, list(args), kwargs)  # raises for a bad dimension
    method, strides = tensors.TensorBase.stride, enumerate(tensor.real.stride())
    every = [r.measure(method, tensor.node, dim, stride) for dim, stride in strides]
    chosen = [pure.literal(r, each) for each in (*args[1:], *kwargs.values())]
    return sequences.new_tuple(every) if chosen in ([], [None]) else every[chosen[0]]


def _note_layout(r: ExportRecorder, tensor: Value) -> None:
    """torch traces strides as constants or formulas of sizes, so the program has to check them.

    Most operations lay out their result like their operands, so all that it is made from counts.
    """
    seen, pending = r.memo.setdefault(_note_layout, set()), [tensor.node]
    while pending:
        if (node := pending.pop()) is not None and node not in seen:
            seen.add(node)
            if node.target != "contiguous":
                map_nodes((node.args, node.kwargs), pending.append)
    for each in r.graph.outside_tensors:
        if each.content.node in seen:
            r.journal.asked_layouts.add(tensors.storage_id(each.real))


def _is_symbolic(r: ExportRecorder, value: Value) -> bool:
    return type(value) is Late or bool(value.step and r.is_symbolic(value.step))


def _depends_on_values(value: Value) -> bool:
    pending: list[Any] = [value.step]
    seen = set[steps.Step]()
    while pending:
        if type(each := pending.pop()) is Node and each.variance == BY_VALUES:
            return True
        if type(each) is steps.Step and each not in seen:
            seen.add(each)
            pending += each.args
    return type(value) is Late


def _answer_if_undecided(function: Any, answer: bool, only_by_values: bool) -> None:
    """Whoever asks in this way vouches that the arm for this answer serves every size."""

    def handler(r: ExportRecorder, /, *args: Value, **kwargs: Value) -> Value | None:
        given = [*args, *kwargs.values()]
        if len(given) != 1 or not _is_symbolic(r, given[0]):
            return None
        if only_by_values and not _depends_on_values(given[0]):
            return None
        return TRUE if answer else FALSE

    _handles(function)(handler)


@_handles(*export_dims.RANGE_CONSTRAINTS)
def _constrain_range(r: ExportRecorder, /, *args: Value, **kwargs: Value) -> Result:
    return r.call(Constant(polyfills.constrain_range), list(args), kwargs)


@_handles(*export_dims.SIZE_CONSTRAINTS)
def _constrain_size(r: ExportRecorder, /, *args: Value, **kwargs: Value) -> Result:
    return r.call(Constant(polyfills.constrain_size), list(args), kwargs)


def _read_clock(clock: Any) -> None:
    """It is an error only if the graph comes to depend on the reading."""
    _handles(clock)(lambda r, /: Drawn(clock(), steps.Step(steps.CALL, (clock,))))


def _refuse(function: Any) -> None:
    def handler(r: ExportRecorder, /, *args: Value, **kwargs: Value) -> Value:
        raise Stop(stops.NOT_EXPORTABLE, name_of(function))

    _handles(function)(handler)


for _question, _answer in export_dims.UNLESS_BY_VALUES.items():
    _answer_if_undecided(_question, _answer, only_by_values=True)
for _proof in export_dims.IF_PROVED:
    _answer_if_undecided(_proof, False, only_by_values=False)
for _name in ("time", "perf_counter", "monotonic", "process_time"):
    _read_clock(getattr(time, _name))
    _read_clock(getattr(time, f"{_name}_ns"))
for _function in (torch.Tensor.backward, torch.autograd.backward, torch.autograd.grad):
    _refuse(_function)
_refuse(torch.manual_seed)
_refuse(torch.random.manual_seed)
_refuse(torch.Generator.manual_seed)
