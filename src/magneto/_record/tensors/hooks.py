"""Hooks on the gradients of tensors. Each ends the segment."""

from __future__ import annotations

from typing import Any

import torch

from magneto._record import stops
from magneto._record.recorder import Recorder
from magneto._record.registry import handles
from magneto._record.stops import Stop, name_of
from magneto._record.tensors.gradients import has_inner_uses
from magneto._record.values import NONE, Value


def _register(function: Any) -> None:
    def handler(r: Recorder, tensor: Value = NONE, /, *args: Value, **kwargs: Value) -> Value:
        r.graph.keeps_history |= has_inner_uses(r, tensor)
        raise Stop(stops.AUTOGRAD, name_of(function))

    handles(function)(handler)


for _function in (
    torch.Tensor.register_hook,
    torch.Tensor.retain_grad,
    torch.Tensor.register_post_accumulate_grad_hook,
):
    _register(_function)
