"""Both ranks share a cache, and each must get its own code. The argument is the recordings due."""

import sys

import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as funcol
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Replicate, Shard

import magneto

dist.init_process_group("gloo")
mesh, rank = init_device_mesh("cpu", (2,)), dist.get_rank()


def exchange(x):
    total = funcol.all_reduce(x * (dist.get_rank() + 1), "sum", dist.group.WORLD)
    whole = DTensor.from_local(total, mesh, [Replicate()])
    return whole.redistribute(placements=[Shard(0)]).to_local() * dist.get_world_size(
        mesh.get_group()
    )


compiled = magneto.compile(exchange, backend="aot_eager", fullgraph=True)
for _ in range(4):
    before = dist.group.WORLD._get_sequence_number_for_group()
    assert compiled(torch.arange(4.0)).tolist() == [[0, 6], [12, 18]][rank]
    assert dist.group.WORLD._get_sequence_number_for_group() == before + 1
counts = magneto.stats(compiled)
assert counts.recordings == int(sys.argv[1]) == 4 - counts.graph_runs, counts
dist.destroy_process_group()
