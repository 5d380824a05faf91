"""DDP, FSDP2, collectives and DTensors on one rank with Inductor, on NCCL if there is a GPU."""

import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as funcol
from rank_helpers import BLOCK_MB, Stack, assert_alike, batch, train, twins
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Partial
from torch.nn.parallel import DistributedDataParallel as DDP

import magneto

device = "cuda" if torch.cuda.is_available() else "cpu"
dist.init_process_group("nccl" if device == "cuda" else "gloo")
mesh = init_device_mesh(device, (1,))
batches = [batch(step).to(device) for step in range(12)]  # enough for CUDA graphs to be captured


def replicated(model):
    return DDP(
        model.to(device), device_ids=[0] if device == "cuda" else None, bucket_cap_mb=BLOCK_MB
    )


def sharded(model):
    for block in model.to(device).blocks:
        fully_shard(block, mesh=mesh)
    return fully_shard(model, mesh=mesh)


def exchange(x):
    total = funcol.all_reduce(x.sin(), "sum", mesh)
    return DTensor.from_local(total * 2, mesh, [Partial()]).full_tensor()


for distribute in (replicated, sharded):
    plain, model = map(distribute, twins(lambda: Stack(3)))
    compiled = magneto.compile(model)
    assert_alike(train(compiled, batches), train(plain, batches))
    with torch.no_grad():
        for x in batches:
            assert_alike(compiled(x), plain(x))
    counts = magneto.stats(compiled)
    assert counts.recordings == 2 and counts.graph_runs >= 2 * (len(batches) - 1), counts

compiled = magneto.compile(exchange, fullgraph=True)
for x in batches:
    assert_alike(compiled(x), exchange(x))
assert magneto.stats(compiled).graph_runs == len(batches) - 1
dist.destroy_process_group()
