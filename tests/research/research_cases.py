"""The register of models that are written the way published research code is."""

import dataclasses

import torch

IMAGE, SEQUENCE, MATRIX = (4, 4, 4, 4), (4, 4, 4), (4, 4)
CASES = {}


@dataclasses.dataclass
class Case:
    build: type
    inputs: tuple
    branches: bool
    recordings: int
    breaks: str | None

    def draw(self):
        return [each() if callable(each) else torch.rand(each) for each in self.inputs]


def case(*inputs, branches=False, recordings=1, breaks=None):
    """Registers a module. An input is a shape or a maker; the default is one image batch.

    `branches`: Python's path depends on a tensor's values, so the model cannot be one graph.
    `recordings`: more than 1 where an early call sets up what later calls find.
    `breaks`: words from the reason for a break that Magneto could in principle avoid.
    """

    def register(build):
        assert build.__name__ not in CASES
        CASES[build.__name__] = Case(build, inputs or (IMAGE,), branches, recordings, breaks)
        return build

    return register


def labels(*shape):
    return lambda: torch.randint(4, shape)
