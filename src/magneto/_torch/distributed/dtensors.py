"""DTensors as inputs of a graph, and the nodes that make, move and open them.

A node's arguments are plain data, so meshes go by name and placements as tuples.
"""

from __future__ import annotations

import logging
import weakref
from collections.abc import Sequence
from typing import Any

import torch
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, _api, placement_types
from torch.distributed.tensor.parallel import loss

from magneto._torch import tensors
from magneto._torch.distributed.collectives import PendingTensor
from magneto._torch.distributed.groups import members

log = logging.getLogger("magneto.distributed")

Listed = tuple[tuple[Any, ...], ...]

WRAPPERS = (DTensor, PendingTensor)
_StridedShard = placement_types._StridedShard
CONSTRUCTED_PLACEMENTS = (Shard, Replicate, Partial, _StridedShard)
_BY_NAME: dict[str, Any] = {cls.__name__: cls for cls in CONSTRUCTED_PLACEMENTS}
PLACEMENT_TYPES = [
    *CONSTRUCTED_PLACEMENTS,
    *(cls for cls in Partial.__subclasses__() if cls.__module__.startswith("torch.")),
]
_PLACEMENT_MEMBERS = "dim reduce_op split_factor is_shard is_replicate is_partial __eq__ __hash__"
PLACEMENT_QUESTIONS = [each for cls in PLACEMENT_TYPES for each in members(cls, _PLACEMENT_MEMBERS)]
INNER_FIELDS = [vars(DTensor)[name] for name in DTensor.__slots__]
INNER_FIELDS += [vars(PendingTensor)[name] for name in PendingTensor.__slots__]
# These communicate by themselves, or change how operations on DTensors work.
NATIVE_FUNCTIONS = [
    DTensor,
    *members(_api, "distribute_tensor distribute_module _dtensor_init_helper"),
    *members(loss, "_enable_custom_loss_ops _disable_custom_loss_ops"),
]

_outlines: weakref.WeakKeyDictionary[DeviceMesh, str] = weakref.WeakKeyDictionary()
_meshes: dict[str, DeviceMesh] = {}


def name_of_mesh(mesh: DeviceMesh) -> str:
    """From now on a node can name it. Guards call this, so that holds for stored graphs too."""
    if (outline := _outlines.get(mesh)) is None:
        outline = _outlines[mesh] = f"{mesh.device_type} {mesh.mesh.tolist()} {mesh.mesh_dim_names}"
    name = f"{outline} {getattr(mesh, '_dim_group_names', None)} {mesh.get_coordinate()}"
    _meshes[name] = mesh
    return name


def mesh_of(tensor: DTensor) -> DeviceMesh:
    return tensor.device_mesh


def listed(placements: Sequence[Any]) -> Listed | None:
    """None if one of them is of a kind that only DTensor's own operations make."""
    if not all(type(each) in CONSTRUCTED_PLACEMENTS for each in placements):
        return None
    names = ("dim", "reduce_op", "split_factor")
    return tuple(
        (type(each).__name__, *(getattr(each, name) for name in names if hasattr(each, name)))
        for each in placements
    )


def _placement(name: str, *fields: Any) -> Any:
    cls = _BY_NAME[name]
    return cls(fields[0], split_factor=fields[1]) if cls is _StridedShard else cls(*fields)


def _real_options(options: dict[str, Any]) -> dict[str, Any]:
    real = dict(options)
    for name, value in options.items():
        if name == "device_mesh":
            real[name] = _meshes[value]
        elif name.endswith("placements"):
            real[name] = tuple(_placement(*each) for each in value)
        elif name == "shape":
            real[name] = torch.Size(value)
    return real


def from_local(local: torch.Tensor, **options: Any) -> Any:
    return DTensor.from_local(local, **_real_options(options))


def to_local(tensor: DTensor, **options: Any) -> Any:
    return tensor.to_local(**_real_options(options))


def redistribute(tensor: DTensor, **options: Any) -> Any:
    return tensor.redistribute(**_real_options(options))


def full_tensor(tensor: DTensor, **options: Any) -> Any:
    return tensor.full_tensor(**_real_options(options))


def waited(tensor: torch.Tensor) -> Any:
    """A compiler may have waited for it already."""
    return tensor.wait() if type(tensor) is PendingTensor else tensor


def innermost(tensor: torch.Tensor) -> torch.Tensor:
    """The plain tensor that holds its elements on this rank."""
    if type(tensor) is DTensor:
        tensor = tensor._local_tensor
    return tensor.elem if type(tensor) is PendingTensor else tensor


def holds_state(tensor: torch.Tensor) -> bool:
    """A masked placement keeps a tensor of its own, which no compiler sees."""
    return type(tensor) is DTensor and any(hasattr(p, "mask_buffer") for p in tensor.placements)


def is_supported(tensor: torch.Tensor) -> bool:
    inner = innermost(tensor)
    is_plain = type(inner) in (torch.Tensor, torch.nn.Parameter) and tensors.is_ordinary(inner)
    if not is_plain or type(tensor) is not DTensor:
        return is_plain
    return not holds_state(tensor) and all(type(p) in PLACEMENT_TYPES for p in tensor.placements)


def layout_of(tensor: torch.Tensor) -> tuple[Any, ...]:
    """All that a trace may assume of a DTensor or a pending result, beyond its TensorSpec."""
    inner = innermost(tensor)
    local = isinstance(inner, tensors.TensorBase) and inner.layout is torch.strided
    described = (type(inner).__torch_dispatch__, *tensors.layout_of(inner)[:4]) if local else ()
    if type(tensor) is not DTensor:
        return described
    spec = tensor._spec
    placed = spec.placements, tuple(map(type, spec.placements)), spec.shard_order
    return name_of_mesh(spec.mesh), *placed, type(tensor._local_tensor), described


def dispatch_state() -> tuple[Any, ...]:
    """What `implicit_replication`, `loss_parallel` and their like switch."""
    dispatcher = DTensor._op_dispatcher
    return dispatcher._allow_implicit_replication, len(dispatcher._custom_op_handlers)


def gpu_draws() -> bytes:
    """It changes with each random number that the current GPU gives."""
    return bytes(torch.cuda.get_rng_state().tolist()) if torch.cuda.is_initialized() else b""


def sharing_pattern(written: tuple[int, ...], *inputs: torch.Tensor) -> list[tuple[int, int, int]]:
    return tensors.sharing_pattern(written, *map(innermost, inputs))


def settle_gradient(result: DTensor) -> None:
    """Moves its gradient to the placements that AOTAutograd compiles a backward for."""
    wanted = tuple(Replicate() if each.is_partial() else each for each in result.placements)

    def move(gradient: Any) -> Any:
        if type(gradient) is not DTensor or gradient.placements == wanted:
            return None
        log.info("The gradient of a result is moved from %s to %s.", gradient.placements, wanted)
        return gradient.redistribute(placements=wanted)

    result.register_hook(move)  # type: ignore[no-untyped-call]
