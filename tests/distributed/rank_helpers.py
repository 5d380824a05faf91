"""Models and comparisons for the scenarios."""

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.tensor import DTensor

from support import assert_same

WIDTH = 16
BLOCK_MB = 2 * (WIDTH + 1) * WIDTH * 4 / 2**20  # the weights of one Block


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH)

    def forward(self, x):
        return x + self.down(self.up(x).tanh())


class Stack(nn.Module):
    def __init__(self, depth=4):
        super().__init__()
        self.blocks = nn.ModuleList(Block() for _ in range(depth))

    def forward(self, x):
        for block in self.blocks:
            x = block(x)
        return x


def twins(make):
    """Two models with the same weights, on every rank."""
    models = []
    for _ in range(2):
        torch.manual_seed(0)
        models.append(make())
    return models


def batch(step, *shape, shared=False):
    """Each rank has its own, unless it is `shared`."""
    generator = torch.Generator().manual_seed(2 * step + (0 if shared else dist.get_rank()))
    return torch.randn(*(shape or (5, WIDTH)), generator=generator)


def opened(value):
    """With each DTensor as its placements and this rank's part, and nothing left to wait for."""
    if isinstance(value, (list, tuple)):
        return [opened(each) for each in value]
    if isinstance(value, dict):
        return {name: opened(each) for name, each in value.items()}
    if isinstance(value, DTensor):
        return repr(value.placements), tuple(value.shape), opened(value.to_local())
    return value.clone() if isinstance(value, torch.Tensor) else value


def assert_alike(got, want):
    assert_same(opened(got), opened(want), loose=True)


def train(model, batches, loss_of=lambda output: output.square().mean()):
    """Gives the loss and the gradients of each step, and the final state."""
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)
    seen = []
    for x in batches:
        optimizer.zero_grad()
        loss = loss_of(model(x))
        loss.backward()
        seen.append(opened([loss.detach(), *(each.grad for each in model.parameters())]))
        optimizer.step()
    return seen, list(model.state_dict().values())


class Nudge:
    """Makes one rank record again on its own: traced code calls `read`."""

    def __init__(self):
        self.state = None

    def read(self, *ignored):
        assert self.state is None or self.state

    def at(self, step):
        if step == 2 + 2 * dist.get_rank():
            self.state = True
