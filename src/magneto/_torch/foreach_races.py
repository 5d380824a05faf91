"""The parts of a foreach kernel run at once, yet Inductor may let one read what another writes."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any

from magneto._torch.patching import replaced

Part = Sequence[Any]  # the scheduler's nodes that one group of GPU threads would run in order


def keeping_parts_independent() -> AbstractContextManager[None]:
    from torch._inductor.scheduler import ForeachKernelSchedulerNode

    original = ForeachKernelSchedulerNode.can_fuse

    def can_fuse(producer: Any, consumer: Any) -> bool:
        return original(producer, consumer) and _are_independent(_parts(producer, consumer))

    return replaced(ForeachKernelSchedulerNode, "can_fuse", staticmethod(can_fuse))


def _parts(producer: Any, consumer: Any) -> list[Part]:
    """Of the kernel that fusing the two would give."""
    if producer.is_foreach() and consumer.is_foreach():
        return list(zip(producer.snodes, consumer.snodes, strict=True))
    if producer.is_foreach():
        whole, single, host = producer, consumer, producer.get_producer_subnode_for(consumer)
    else:
        whole, single, host = consumer, producer, consumer.get_consumer_subnode_for(producer)
    return [(node, single) if node is host else (node,) for node in whole.snodes]


def _are_independent(parts: list[Part]) -> bool:
    writers = {name: part for part in parts for node in part for name in node.get_buffer_names()}
    return all(
        writers.get(needed.name, part) is part
        for part in parts
        for node in part
        for needed in node.unmet_dependencies
    )
