"""Runs a graph a second time, uncompiled, as it ran the first time and with no effect repeated."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor

from magneto._backends.inputs import GraphInput
from magneto._backends.isolation import autocast_state, generator_states, set_generator_states
from magneto._backends.variants import SavedGraph
from magneto._torch.autograd_nodes import flatten
from magneto._torch.autograd_state import versions_of

MAX_COPIED_BYTES = 16 << 20  # of the inputs that a graph writes to, on each call

_TOO_LARGE = f"it writes to inputs of more than {MAX_COPIED_BYTES >> 20} MiB"
_CHANGED = "one of its inputs has been modified by an inplace operation"
_SPENT = "this is a second time through the graph, and the first had no retain_graph=True"
_CAPTURED = "it ran in the capture of a CUDA graph"


class Rerun:
    """What is the same for all calls of a graph. `obstacle` says why it cannot run again."""

    def __init__(self, graph: SavedGraph, inputs: Sequence[GraphInput], obstacle: str) -> None:
        self.graph, self.obstacle = graph, obstacle
        self.grad_enabled = torch.is_grad_enabled()
        self.autocast = autocast_state()
        self.written = [at for at, each in enumerate(inputs) if each.written]
        self.read: list[int] = []
        self.cloned: list[int] = []
        batches: dict[Any, list[int]] = {}  # one kernel copies the statistics of every norm layer
        devices = {"cpu"}
        for at, each in enumerate(inputs):
            if not isinstance(example := each.example, Tensor):
                continue
            if example.device.type != "meta":
                devices.add(str(example.device))
            if not each.written:
                self.read.append(at)
            elif each.requires_grad or type(example) is not Tensor or not example.is_contiguous():
                self.cloned.append(at)
            else:
                batches.setdefault((example.device, example.dtype), []).append(at)
        self.batches = list(batches.values())
        self.devices = sorted(devices)


class Snapshot:
    """The inputs and the generators, as they were just before one call."""

    def __init__(self, rerun: Rerun, args: Sequence[Any]) -> None:
        self._rerun, self._obstacle = rerun, rerun.obstacle
        if sum([args[at].nbytes for at in rerun.written]) > MAX_COPIED_BYTES:
            self._obstacle = _TOO_LARGE
        elif len(rerun.devices) > 1 and _is_capturing():
            self._obstacle = _CAPTURED
        if self._obstacle:
            return
        self._args = list(args)
        self._versions = versions_of([args[at] for at in rerun.read])
        self._generators = generator_states(rerun.devices)
        self._batches = [flatten([args[at] for at in batch]) for batch in rerun.batches]
        for batch in rerun.batches:
            for at in batch:
                self._args[at] = args[at].shape
        for at in rerun.cloned:
            with torch.enable_grad():
                self._args[at] = args[at].clone()

    @property
    def tensor_positions(self) -> list[int]:
        return sorted(self._rerun.read + self._rerun.written)

    def release(self) -> None:
        self._args, self._batches, self._generators = [], [], {}
        self._obstacle = self._obstacle or _SPENT

    def obstacle(self) -> str:
        if self._obstacle:
            return self._obstacle
        versions = versions_of([self._args[at] for at in self._rerun.read])
        return "" if versions == self._versions else _CHANGED

    def inputs(self) -> list[Any]:
        """One input may be computed from another. Fresh views keep each derivative partial."""
        args = list(self._args)
        with torch.enable_grad():
            for batch, flat in zip(self._rerun.batches, self._batches, strict=True):
                parts = flat.split([args[at].numel() for at in batch])
                for at, part in zip(batch, parts, strict=True):
                    args[at] = part.view(args[at]).clone()
            for at in self._rerun.cloned:
                args[at] = args[at].clone()
            for at in self._rerun.read:
                if args[at].requires_grad:
                    args[at] = args[at].view_as(args[at])
        return args

    def run(self, args: Sequence[Any]) -> Sequence[Any]:
        with ExitStack() as stack:
            stack.callback(set_generator_states, generator_states(self._rerun.devices))
            set_generator_states(self._generators)
            stack.enter_context(torch.set_grad_enabled(self._rerun.grad_enabled))
            for device, enabled, dtype in self._rerun.autocast:
                if enabled or torch.is_autocast_enabled(device):
                    stack.enter_context(torch.autocast(device, dtype, enabled))
            return self._rerun.graph.forward(*args)


def _is_capturing() -> bool:
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()
