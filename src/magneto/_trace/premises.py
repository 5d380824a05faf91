"""What a recording relied on without a guard. Another process has to check it for itself."""

from __future__ import annotations

import enum
from dataclasses import dataclass, field
from typing import Any

import torch

from magneto._torch.marks import Mark
from magneto._trace.checks import inherited
from magneto._trace.steps import Step

_SEEDED = (str.__hash__, bytes.__hash__, enum.Enum.__hash__)
_STEADY = (int.__hash__, float.__hash__, complex.__hash__, torch.device.__hash__)


@dataclass
class Premises:
    hash_seed: bool = False  # the hash of some text shows, if only in the order of a set
    addresses: bool = False  # as does the hash of an object that hashes by where it lies
    assumed_results: bool = False  # a function was called once, and what it gave was kept
    marks: dict[Step, dict[int, Mark]] = field(default_factory=dict)  # of tensors from outside

    def note_hash(self, obj: Any) -> None:
        kind = type(obj)
        method = inherited(kind, "__hash__")
        if any(method is each for each in _SEEDED):
            self.hash_seed = True
        elif issubclass(kind, (tuple, frozenset)):
            self.note_order(obj)
        elif not any(method is each for each in _STEADY) or _is_nan(obj):
            self.addresses = True

    def note_order(self, members: Any) -> None:
        base: Any = next(b for b in (set, frozenset, tuple) if issubclass(type(members), b))
        for member in base.__iter__(members):
            self.note_hash(member)


def _is_nan(obj: Any) -> bool:
    return any(issubclass(type(obj), kind) and kind.__ne__(obj, obj) for kind in (float, complex))
