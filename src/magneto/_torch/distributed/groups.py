"""Functions that only read facts about process groups and device meshes."""

from __future__ import annotations

from typing import Any

import torch.distributed as dist
from torch.distributed import _functional_collectives as functional
from torch.distributed import distributed_c10d as c10d
from torch.distributed.device_mesh import DeviceMesh


def members(owner: Any, names: str) -> list[Any]:
    """The functions that a call of a method, or a read of a property, comes down to."""
    found: list[Any] = [getattr(owner, name) for name in names.split() if hasattr(owner, name)]
    found = [each.fget if isinstance(each, property) else each for each in found]
    return found + [each.__func__ for each in found if hasattr(each, "__func__")]  # pybind11's


QUESTIONS = [
    *members(
        c10d,
        """get_rank get_world_size get_backend get_group_rank get_global_rank _get_default_group
        _get_group_size_by_name _get_group_size _rank_not_in_group""",
    ),
    *members(type(dist.group), "WORLD"),
    *members(dist.ProcessGroup, "rank size name group_name"),
    *members(
        DeviceMesh,
        """size ndim shape device_type mesh_dim_names get_group get_rank get_local_rank
        __getitem__ __eq__""",
    ),
    *members(functional, "_resolve_group _resolve_group_name _group_or_group_name"),
]


def name_for_collective(group: Any) -> str | None:
    """None if a collective on it would not simply run: this rank is outside, or calls are held."""
    if group is None:
        group = dist.group.WORLD
    if not isinstance(group, dist.ProcessGroup) or group in c10d._world.pg_coalesce_state:
        return None
    return str(group.group_name)
