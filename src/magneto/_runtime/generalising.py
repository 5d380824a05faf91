"""On a miss, notes the numbers and sizes that changed, so that the next trace lets them vary."""

from __future__ import annotations

from typing import Any

from magneto._runtime.comparing import Mismatch
from magneto._torch import tensors
from magneto._trace import steps
from magneto._trace.hints import Hints
from magneto._trace.naming import path_of
from magneto._trace.steps import Step


def learn_from_miss(hints: Hints, mismatches: list[Mismatch]) -> None:
    """From the closest trace that is otherwise the same."""
    comparable = (each.failures for each in mismatches if each.is_comparable)
    for guard, found in min(comparable, key=_distance, default=()):
        step, expected = guard.args
        path = path_of(step)
        if guard.expression == steps.SAME_VALUE:
            hints.varying_values = hints.varying_values | {path}
        elif hints.dynamic is not False:
            with tensors.no_overrides():
                shape = tuple(found.shape) if tensors.is_ordinary(found) else ()
            if len(shape) == len(expected.shape):
                dims = {dim for dim, size in enumerate(expected.shape) if size != shape[dim]}
                hints.varying_dims[path] = hints.varying_dims.get(path, frozenset()) | dims


def _distance(failures: Any) -> tuple[int, int]:
    """First of all, how many things differ that no trace can let vary."""
    return sum(not _can_vary(guard, found) for guard, found in failures), len(failures)


def _can_vary(guard: Step, found: Any) -> bool:
    expected = guard.args[1]
    if guard.expression == steps.SAME_VALUE:
        return type(expected) is not bool or guard.args[0].expression == steps.CALL
    with tensors.no_overrides():
        return bool(found.dtype is expected.dtype and found.ndim == len(expected.shape))
