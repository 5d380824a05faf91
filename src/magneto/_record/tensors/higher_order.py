"""The entries for torch's calls that take the user's functions. Their code loads on first use."""

from __future__ import annotations

import torch

from magneto._record.recorder import Recorder
from magneto._record.registry import handles
from magneto._record.values import Constant, Result, Value
from magneto._torch.tensors import APPLY_FUNCTION

_NO_OPERANDS = Constant(())


@handles(torch.cond)
def _cond(
    r: Recorder, /, pred: Value, true_fn: Value, false_fn: Value, operands: Value = _NO_OPERANDS
) -> Result:
    from magneto._record.tensors import control_flow

    return control_flow.cond(r, pred, true_fn, false_fn, operands)


@handles(torch.while_loop)
def _while_loop(r: Recorder, /, cond_fn: Value, body_fn: Value, carried_inputs: Value) -> Result:
    from magneto._record.tensors import control_flow

    return control_flow.while_loop(r, cond_fn, body_fn, carried_inputs)


@handles(APPLY_FUNCTION)
def _apply_custom_function(r: Recorder, cls: Value, /, *args: Value) -> Result:
    from magneto._record.tensors import custom_functions  # slow, as it defines an operator

    return custom_functions.apply(r, cls, *args)
