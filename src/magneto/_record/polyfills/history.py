"""Calls that leave no autograd history, as checkpointing does where there is none to save."""

from __future__ import annotations

from typing import Any

import torch
from torch.utils.checkpoint import checkpoint


def without_history(result: Any, dirty: tuple[Any, ...]) -> Any:
    if not isinstance(result, torch.Tensor) or not result.requires_grad:
        return result
    return result if any([result is each for each in dirty]) else result.detach()


def call_without_history(function: Any, args: tuple[Any, ...]) -> Any:
    with torch.no_grad():
        result = function(*args)
    if isinstance(result, tuple):
        return tuple([without_history(item, ()) for item in result])
    return without_history(result, ())


def idle_checkpoint(use_reentrant: bool | None, requires_grad: bool) -> None:
    with torch.no_grad():
        operand = torch.empty(0, device="cpu", requires_grad=requires_grad)
        checkpoint(id, operand, use_reentrant=use_reentrant, preserve_rng_state=False)
