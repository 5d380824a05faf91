"""Works round faults of AOTAutograd's that Dynamo's graphs never meet."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch._decomp import decompositions
from torch._functorch._aot_autograd import runtime_wrappers
from torch._higher_order_ops import effects


@contextmanager
def differentiable_lstm(trains: bool) -> Iterator[None]:
    """Torch picks oneDNN's layer whenever the input needs no gradient, though the weights may.

    A compiled forward runs with grad off, where that layer saves nothing for its backward.
    """
    original = decompositions.select_one_layer_lstm_function
    if trains:
        decompositions.select_one_layer_lstm_function = lambda *args: decompositions.one_layer_lstm  # type: ignore[assignment]
    try:
        yield
    finally:
        decompositions.select_one_layer_lstm_function = original


@contextmanager
def right_lstm_state() -> Iterator[None]:
    """Torch 2.11 leaves an extra dimension on the final state, unless the batch has one row."""
    original: Any = decompositions.one_layer_lstm

    def layer(*args: Any, **kwargs: Any) -> Any:
        output, state = original(*args, **kwargs)
        return output, tuple(each.squeeze(0) if each.ndim == 3 else each for each in state)

    decompositions.one_layer_lstm = layer
    try:
        yield
    finally:
        decompositions.one_layer_lstm = original


def keep_linalg_errors() -> None:
    """Torch 2.11 drops the check as dead code. Later releases register it as this does."""
    check = torch.ops.aten._linalg_check_errors.default
    if effects._get_effect(check) is None:
        effects._register_effectful_op(check, effects._EffectType.ORDERED)


@contextmanager
def unwatched_first_run() -> Iterator[None]:
    """The mode that lints custom operators on a first run refuses every subclass of Tensor."""
    watcher: Any = runtime_wrappers._FirstInvocationContext
    original = watcher.__init__
    watcher.__init__ = lambda self: setattr(self, "_is_first", False)
    try:
        yield
    finally:
        watcher.__init__ = original
