"""The operators behind functional collectives, and how to compile a graph that holds them."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed import _functional_collectives as functional
from torch.fx.experimental import symbolic_shapes
from torch.utils import _pytree
from torch.utils._python_dispatch import TorchDispatchMode, is_traceable_wrapper_subclass

from magneto._torch.distributed import COLLECTIVE_NAMES, NAMESPACES, WAIT_NAMES

operators = torch.ops._c10d_functional
ASKS_IF_TRACED = functional._are_we_tracing  # if so, a collective waits and gives a plain tensor
ASKS_FOR_SYMBOLS = symbolic_shapes.has_free_unbacked_symbols  # which no real tensor has
PendingTensor = functional.AsyncCollectiveTensor


def _forms(namespace: Any, names: list[str]) -> list[Any]:
    packets = [getattr(namespace, name) for name in names if hasattr(namespace, name)]
    return [*packets, *(packet.default for packet in packets)]


COLLECTIVES = _forms(operators, COLLECTIVE_NAMES)
COLLECTIVES += _forms(torch.ops._c10d_functional_autograd, COLLECTIVE_NAMES)
WAITS = _forms(operators, WAIT_NAMES)
REDUCTIONS = {
    getattr(dist.ReduceOp, name.upper()): name
    for name in ("sum", "avg", "product", "min", "max", "band", "bor", "bxor")
}


@contextmanager
def compiling(may_run_examples: bool) -> Iterator[None]:
    """Other ranks may be running the graph uncompiled, so no collective may be merged or added."""
    from torch._functorch import config

    # The code has this rank's place in each mesh built in, and ranks may share a cache.
    tag = f"{torch.compiler.config.cache_key_tag}|rank {dist.get_rank()} of {dist.get_world_size()}"
    with (
        config.patch(cse=False),
        torch.compiler.config.patch(cache_key_tag=tag),  # type: ignore[attr-defined]
        _Alone() if may_run_examples else nullcontext(),  # type: ignore[no-untyped-call]
    ):
        yield


class _Alone(TorchDispatchMode):
    """Answers collectives with zeros: no other rank takes part in a backend's trial run."""

    supports_higher_order_operators = True

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        given = [each for each in _pytree.tree_leaves(args) if isinstance(each, torch.Tensor)]
        is_operator = isinstance(op, torch._ops.OpOverload)
        if is_operator and any(map(is_traceable_wrapper_subclass, given)):
            return NotImplemented  # the subclass goes first, and its collectives come back here
        is_real = not types and bool(given) and not given[0].is_meta
        if not (is_operator and is_real and op.namespace in NAMESPACES):
            return op(*args, **kwargs)
        if op in WAITS or op._opname == "_wrap_tensor_autograd":
            return op(*args, **kwargs)
        shapes = op(*_pytree.tree_map_only(torch.Tensor, lambda t: t.to("meta"), args), **kwargs)
        device = given[0].device
        return _pytree.tree_map_only(
            torch.Tensor, lambda each: torch.zeros_like(each, device=device), shapes
        )
