"""Works round faults of AOTAutograd's that Dynamo's graphs never meet."""

from __future__ import annotations

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch._decomp import decompositions
from torch._functorch._aot_autograd import runtime_wrappers
from torch._higher_order_ops import effects

from magneto._torch.patching import replaced, wrapped_kernels

_MEAN, _SUM = 1, 2  # ATen's numbers for a loss's `reduction`


def differentiable_lstm(trains: bool) -> AbstractContextManager[None]:
    """Torch picks oneDNN's layer whenever the input needs no gradient, though the weights may.

    A compiled forward runs with grad off, where that layer saves nothing for its backward.
    """
    if not trains:
        return nullcontext()
    return replaced(
        decompositions, "select_one_layer_lstm_function", lambda *_: decompositions.one_layer_lstm
    )


def right_lstm_state() -> AbstractContextManager[None]:
    """Torch 2.11 leaves an extra dimension on the final state, unless the batch has one row."""
    original: Any = decompositions.one_layer_lstm

    def layer(*args: Any, **kwargs: Any) -> Any:
        output, state = original(*args, **kwargs)
        return output, tuple(each.squeeze(0) if each.ndim == 3 else each for each in state)

    return replaced(decompositions, "one_layer_lstm", layer)


def right_margin_loss() -> AbstractContextManager[None]:
    """Torch's form counts the labels after the first -1, and adds a batch dimension."""
    op = torch.ops.aten.multilabel_margin_loss_forward.default
    return wrapped_kernels(op, lambda _, *args: _margin_loss(*args))


def _margin_loss(scores: torch.Tensor, labels: torch.Tensor, reduction: int) -> Any:
    shape = labels.shape
    scores, labels = torch.atleast_1d(scores), torch.atleast_1d(labels)
    counts = (labels < 0).cumsum(-1) == 0
    labels = labels * counts
    is_label = torch.zeros_like(labels).scatter_add(-1, labels, counts.long()) > 0
    hinges = (1 - scores.gather(-1, labels).unsqueeze(-1) + scores.unsqueeze(-2)).relu()
    pairs = counts.unsqueeze(-1) & ~is_label.unsqueeze(-2)
    losses = hinges.where(pairs & (hinges > 0), 0).sum((-2, -1)) / scores.shape[-1]
    loss = {_MEAN: losses.mean, _SUM: losses.sum}.get(reduction, lambda: losses)()
    return loss, is_label.to(scores.dtype).reshape(shape)


def keep_linalg_errors() -> None:
    """Torch 2.11 drops the check as dead code. Later releases register it as this does."""
    check = torch.ops.aten._linalg_check_errors.default
    if effects._get_effect(check) is None:
        effects._register_effectful_op(check, effects._EffectType.ORDERED)


def unwatched_first_run() -> AbstractContextManager[None]:
    """The mode that lints custom operators on a first run refuses every subclass of Tensor."""
    watcher = runtime_wrappers._FirstInvocationContext
    return replaced(watcher, "__init__", lambda self: setattr(self, "_is_first", False))
