"""Keeps what NumPy reads before the graph runs apart from what the graph writes.

Backends also take tensors with different storages to be apart, which two over one array are not.
"""

from __future__ import annotations

from typing import Any

import torch

from magneto._record import stops
from magneto._record.libraries.arrays.values import HostArray, Sharing
from magneto._record.recorder import Recorder
from magneto._record.stops import Stop
from magneto._record.tensors.inputs import DrawnTensor, TensorInput
from magneto._torch import tensors
from magneto._trace import arrays as replay
from magneto._trace import steps

_Source = TensorInput | DrawnTensor
_CAUSE = "the graph writes to memory that a NumPy array shares"


def note_use(r: Recorder, array: HostArray, name: str) -> None:
    sharing = array.memory.sharing
    if sharing.outside is None and not sharing.tensors:
        return
    if r.graph.writes:
        written = [source for source in _inputs(r) if _is_written(r, source)]
        if any(source in written for source in _own(sharing)) or (
            sharing.outside and not _are_apart(sharing, written)
        ):
            raise Stop(stops.TENSOR_VALUE, f"an array that the graph writes to, in {name}")
        sharing.written_earlier = written
    if Sharing not in r.memo:
        r.memo[Sharing] = {}
        r.graph.last_checks.append(_guard_apart)
    r.memo[Sharing][sharing] = None


def _inputs(r: Recorder) -> list[_Source]:
    sources = r.graph.sources.values()
    return [each for each in sources if isinstance(each, _Source) and _example(each).is_cpu]


def _own(sharing: Sharing) -> list[_Source]:
    return [t if isinstance(t, DrawnTensor) else t.content for t in sharing.tensors.values()]


def _example(source: _Source) -> torch.Tensor:
    return source.real if isinstance(source, DrawnTensor) else source.example  # type: ignore[no-any-return]


def _is_written(r: Recorder, source: _Source) -> bool:
    return tensors.storage_id(_example(source)) in r.graph.writes


def _are_apart(sharing: Sharing, sources: list[_Source]) -> bool:
    assert sharing.outside is not None
    return replay.are_apart(sharing.outside.real, *map(_example, sources))


def _guard_apart(r: Recorder) -> None:
    every: list[Sharing] = list(r.memo[Sharing]) if r.graph.writes else []
    inputs = _inputs(r)
    for sharing in every:
        own = _own(sharing)
        writes = any(_is_written(r, source) for source in own)
        clashes = writes and len(own) > 1
        if sharing.outside is not None:
            others = sharing.written_earlier
            if own:
                others = [s for s in inputs if s not in own and (writes or _is_written(r, s))]
            arrays = [s.outside for s in every if writes and s.outside and s is not sharing]
            clashes |= not _are_apart(sharing, others)
            clashes |= not replay.are_apart(sharing.outside.real, *(a.real for a in arrays))
            operands: list[Any] = [source.step for source in others if type(source) is TensorInput]
            if operands := operands + [array.step for array in arrays]:
                r.guard(steps.CALL, replay.are_apart, sharing.outside.step, *operands)
        if clashes:
            # The write came too late for a stop. The next recording breaks at these places.
            r.hints.lessons.native_operations.update(dict.fromkeys(sharing.places, _CAUSE))
            r.guard(steps.TRUE, False)
