"""The entries of the registry for torch's control flow, which few programs need loaded."""

from __future__ import annotations

import torch

from magneto._record.recorder import Recorder
from magneto._record.registry import handles
from magneto._record.values import Constant, Result, Value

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
