"""Trains one model with DDP and then with FSDP2, compiled and in eager, and compares the losses.

    torchrun --nproc-per-node 2 examples/distributed.py [--backend aot_eager]

It uses NCCL if there is a GPU for each rank, and otherwise gloo on the CPU.
"""

import argparse
import os

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

import magneto

WIDTH, LAYERS, STEPS = 64, 4, 8


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.LayerNorm(WIDTH)
        self.up, self.down = nn.Linear(WIDTH, 4 * WIDTH), nn.Linear(4 * WIDTH, WIDTH)

    def forward(self, x):
        return x + self.down(nn.functional.gelu(self.up(self.norm(x))))


def new_model(device):
    torch.manual_seed(0)
    return nn.Sequential(*(Layer() for _ in range(LAYERS))).to(device)


def with_ddp(device):
    # Buckets this small give a toy model several, and so several pieces of graph.
    return DistributedDataParallel(new_model(device), bucket_cap_mb=0.125)


def with_fsdp(device):
    model, mesh = new_model(device), init_device_mesh(device.type, (dist.get_world_size(),))
    for layer in model:
        fully_shard(layer, mesh=mesh)
    return fully_shard(model, mesh=mesh)


def train(model, device):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.5)
    data = torch.Generator().manual_seed(dist.get_rank())
    losses = []
    for step in range(STEPS):
        # Each rank's batch size changes at a step of its own.
        rows = 16 + max(step - 2 - dist.get_rank(), 0)
        x = torch.randn(rows, WIDTH, generator=data).to(device)
        loss = nn.functional.mse_loss(model(x), x.sin())
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return losses


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--backend", default="inductor")
    backend = parser.parse_args().backend
    if "LOCAL_WORLD_SIZE" not in os.environ:
        parser.error("start it with torchrun, as in: torchrun --nproc-per-node 2 distributed.py")
    device = torch.device("cpu")
    if torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"]):
        torch.cuda.set_device(device := torch.device("cuda", int(os.environ["LOCAL_RANK"])))
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo")

    for name, distribute in (("DDP", with_ddp), ("FSDP2", with_fsdp)):
        compiled = magneto.compile(distribute(device), backend=backend)
        losses, expected = train(compiled, device), train(distribute(device), device)
        torch.testing.assert_close(losses, expected, rtol=1e-4, atol=1e-5)
        counts = magneto.stats(compiled)
        if dist.get_rank() == 0:
            print(
                f"{name}: loss {losses[0]:.4f} -> {losses[-1]:.4f}, as in eager; "
                f"{counts.recordings} of {counts.calls} calls recorded"
            )
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
