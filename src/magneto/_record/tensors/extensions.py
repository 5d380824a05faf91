"""What programs add to torch: overrides, custom operators and TorchScript functions."""

from __future__ import annotations

import re
import types

import torch

from magneto._record import attributes, sequences, stops
from magneto._record.recorder import Recorder
from magneto._record.registry import calls_instances_of, handles
from magneto._record.stops import Stop
from magneto._record.tensors import inputs, operations, overrides
from magneto._record.values import (
    FALSE,
    TRUE,
    Arguments,
    Constant,
    Keywords,
    Result,
    Value,
    boolean,
)
from magneto._torch import dispatch, tensors

_SCRIPT_TYPES: dict[type, str] = {torch.Tensor: "Tensor", torch.nn.Parameter: "Tensor"}
_SCRIPT_TYPES |= {kind: kind.__name__ for kind in (int, float, bool, str)}


@handles(*tensors.OVERRIDE_TESTS)
def _has_override(r: Recorder, /, *operands: Value) -> Value:
    for operand in operands:
        r.type_of(operand)
    return boolean(r.modes.mode_is_active() or overrides.overriders(r, operands, nested=False))


@handles(tensors.OVERRIDE_TEST_OF_SEQUENCE)
def _any_has_override(r: Recorder, operands: Value, /) -> Value:
    if not issubclass(r.type_of(operands), (tuple, list)):
        raise Stop(stops.UNSUPPORTED, "has_torch_function of an iterable")
    return _has_override(r, *sequences.values(r, operands))


@handles(dispatch.is_wrapper_subclass)
def _is_wrapper_subclass(r: Recorder, obj: Value, /) -> Value:
    if r.type_of(obj) in inputs.WRAPPERS:
        return TRUE
    if r.type_of(obj) not in operations.PLAIN_TENSORS:
        raise Stop(stops.UNKNOWN_CALL, "is_traceable_wrapper_subclass")
    return FALSE


@handles(torch.library.CustomOpDef.__call__)
def _call_definition(r: Recorder, definition: Value, /, *args: Value, **kwargs: Value) -> Result:
    op = attributes.get(r, definition, dispatch.OPERATOR_OF_DEFINITION)
    assert isinstance(op, Value)
    return r.call(op, list(args), kwargs)


@calls_instances_of(torch.jit.ScriptFunction)
def _call_script(r: Recorder, callee: Value, args: Arguments, kwargs: Keywords) -> Result:
    """Traces the Python that it came from, where TorchScript would convert nothing on the way."""
    source = tensors.script_source(r.pin(callee))
    parameters, results = tensors.script_signature(callee.real)
    given = dict(zip(parameters, args, strict=False)) | kwargs
    if (
        type(source) is not types.FunctionType
        or "is_scripting" in source.__code__.co_names
        or len(given) != len(args) + len(kwargs)
        or not all(set(re.findall(r"\w+", each)) <= {"Tuple", "Tensor"} for each in results)
        or not all(_fits(r, value, parameters.get(name)) for name, value in given.items())
    ):
        raise Stop(stops.UNKNOWN_CALL, f"the TorchScript function {callee.real.name}")
    return r.enter(Constant(source), args, kwargs)


def _fits(r: Recorder, value: Value, declared: str | None) -> bool:
    name = _SCRIPT_TYPES.get(r.type_of(value))
    if value.real is None:
        return str(declared).startswith("Optional")
    return name is not None and declared in (name, f"Optional[{name}]")
