"""Trains a small classifier with the whole step as one graph, beside the same run in eager."""

import time

import torch
from torch import nn
from torch.nn import functional as F

import magneto

STEPS = 200
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def train(compiled: bool) -> list[float]:
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(16, 64), nn.GELU(), nn.Dropout(0.1), nn.Linear(64, 4))
    model.to(DEVICE)
    optimizer = torch.optim.AdamW(model.parameters())
    scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.01, total_steps=STEPS)

    def step(x: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        loss = F.cross_entropy(model(x), labels)
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    if compiled:
        step = magneto.compile(step, fullgraph=True)
    losses = []
    for index in range(STEPS):
        if index == 5:
            magneto.wait()  # optional: until Inductor's kernels are there
            start = time.perf_counter()
        x = torch.randn(64, 16, device=DEVICE)
        losses.append(step(x, x[:, :4].argmax(1)).item())
        scheduler.step()
    milliseconds = 1e3 * (time.perf_counter() - start) / (STEPS - 5)
    name = "compiled" if compiled else "eager"
    print(f"{name}: loss {losses[0]:.3f} to {losses[-1]:.3f}, {milliseconds:.2f} ms a step")
    return losses


if __name__ == "__main__":
    torch.testing.assert_close(train(compiled=True), train(compiled=False), rtol=1e-3, atol=1e-3)
    counts = magneto.stats()
    print(f"{counts.recordings} recordings, {counts.graph_runs} runs of a graph")
