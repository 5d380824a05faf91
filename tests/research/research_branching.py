"""Models whose path through Python depends on values: several graphs, and still right."""

import random

import numpy as np
import torch
import torch.nn.functional as F
from research_cases import IMAGE, MATRIX, case, labels
from torch import nn


@case(IMAGE, branches=True)
class DataDependentInit(nn.Module):
    def __init__(self):
        super().__init__()
        self.shift = nn.Parameter(torch.zeros(1, 4, 1, 1))
        self.register_buffer("ready", torch.tensor(0, dtype=torch.uint8))

    def forward(self, x):
        if self.ready.item() == 0:
            self.shift.data.copy_(-x.mean((0, 2, 3), keepdim=True))
            self.ready.fill_(1)
        return x + self.shift


@case(MATRIX, MATRIX, branches=True)
class SinkhornUntilSettled(nn.Module):
    def forward(self, a, b):
        kernel, u = torch.exp(-torch.cdist(a, b)), torch.ones(4)
        for _ in range(10):
            previous, u = u, 1 / (kernel @ (1 / (kernel.t() @ u)))
            if (u - previous).abs().sum().item() < 1e-2:
                break
        return u


@case((6, 4), branches=True)
class Suppression(nn.Module):
    def forward(self, boxes):
        order, keep = boxes[:, 0].argsort(descending=True), []
        while order.numel() > 0:
            keep.append(order[0].item())
            order = order[1:][(boxes[order[1:]] - boxes[order[0]]).norm(dim=1) > 0.7]
        return boxes[keep]


@case(MATRIX, labels(4), branches=True)
class PresentClassesOnly(nn.Module):
    def forward(self, x, target):
        loss = x.sum() * 0
        for c in range(4):
            if (target == c).sum() == 0:
                continue
            loss = loss + x[target == c].mean(0).norm()
        return loss


@case(IMAGE, branches=True)
class StochasticDepth(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(4, 4, 1)

    def forward(self, x):
        if torch.rand(1)[0] < 0.5:
            x = x + self.conv(x)
        return x.flip(3) if random.random() < 0.5 or np.random.rand() < 0.2 else x


@case(MATRIX, branches=True)
class RoutedExperts(nn.Module):
    def __init__(self):
        super().__init__()
        self.experts = nn.ModuleList(nn.Linear(4, 4) for _ in range(4))

    def forward(self, x):
        return torch.stack([F.relu(self.experts[row.argmax()](row)) for row in x])
