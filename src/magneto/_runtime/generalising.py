"""On a miss, finds the numbers and sizes that changed, so that the next trace lets them vary."""

from __future__ import annotations

from typing import Any

import torch

from magneto._runtime import limits
from magneto._runtime.program import Site
from magneto._torch import ambient, tensors
from magneto._trace import steps
from magneto._trace.evaluate import evaluate
from magneto._trace.naming import describe, path_of
from magneto._trace.segment import Segment
from magneto._trace.steps import Guard

Changes = list[tuple[Guard, Any]]


def learn_from_miss(site: Site, frames: Any, result: Any) -> list[str]:
    """Gives the names of what changed since the closest trace that is otherwise the same."""
    closest: Changes | None = None
    function_modes = ambient.Ambient(*ambient.current()).function_modes
    comparable = 0  # each layer of a model may have traces of its own here, which do not count
    for replay in site.replays:
        if replay.segment.ambient.function_modes != function_modes:
            continue  # its guards read modes that are not there
        changes = _changes(replay.segment, frames, result)
        if changes is None or any(isinstance(found, torch.nn.Parameter) for _, found in changes):
            continue
        if closest is None or _distance(changes) < _distance(closest):
            closest = changes
        if (comparable := comparable + 1) == limits.COMPARED_SEGMENTS:
            break
    hints = site.hints
    for guard, found in closest or ():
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
    return [describe(guard.args[0]) for guard, _ in closest or ()]


def _changes(segment: Segment, frames: Any, result: Any) -> Changes | None:
    """The guards on numbers and tensors that fail; None if anything else differs too."""
    changes: Changes = []

    def note(guard: Guard, found: Any) -> bool:
        changes.append((guard, found))
        if guard.expression == steps.SAME_VALUE:
            return type(found) is type(guard.args[1])
        return guard.expression == steps.TENSOR_IS

    with tensors.no_overrides():
        return None if evaluate(segment, frames, result, note) is None else changes


def _distance(changes: Changes) -> tuple[int, int]:
    """First of all, how many things differ that no trace can let vary."""
    return sum(not _can_vary(guard, found) for guard, found in changes), len(changes)


def _can_vary(guard: Guard, found: Any) -> bool:
    expected = guard.args[1]
    if guard.expression == steps.SAME_VALUE:
        return type(expected) is not bool or guard.args[0].expression == steps.CALL
    with tensors.no_overrides():
        return bool(found.dtype is expected.dtype and found.ndim == len(expected.shape))
