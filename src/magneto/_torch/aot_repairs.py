"""Works round faults of AOTAutograd's that Dynamo's graphs never meet."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch._decomp import decompositions
from torch._functorch._aot_autograd import runtime_wrappers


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
def unwatched_first_run() -> Iterator[None]:
    """The mode that lints custom operators on a first run refuses every subclass of Tensor."""
    watcher: Any = runtime_wrappers._FirstInvocationContext
    original = watcher.__init__
    watcher.__init__ = lambda self: setattr(self, "_is_first", False)
    try:
        yield
    finally:
        watcher.__init__ = original
