"""The operator that calls a subgraph, and running a graph on fakes before it is compiled."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch
from torch._dispatch.python import enable_python_dispatcher
from torch._guards import HopDispatchSetCache, TracingContext
from torch._higher_order_ops.invoke_subgraph import invoke_subgraph
from torch._subclasses.fake_tensor import FakeTensor
from torch.fx.experimental.symbolic_shapes import free_symbols

from magneto._torch.patching import replaced

__all__ = ["invoke_subgraph"]


@contextmanager
def on_fakes() -> Iterator[None]:
    """Operations work out their results' metadata as they will when the graph is traced."""
    mode: Any = TracingContext.get().fake_mode
    with mode, mode.shape_env.ignore_fresh_unbacked_symbols(), enable_python_dispatcher():
        yield


def compiling_subgraphs() -> AbstractContextManager[None]:
    """Works round faults in how Inductor lowers a call, each of which gives wrong results."""
    from torch._inductor import ir
    from torch._inductor.virtualized import V

    # The operator keeps its traces by name, and one context may see several graphs.
    TracingContext.get().hop_dispatch_set_cache = HopDispatchSetCache()
    original = vars(ir.InvokeSubgraph)["create"]

    def create(cls: type, *args: Any, **kwargs: Any) -> Any:
        results = original.__func__(cls, *args, **kwargs)
        for result in results:
            if not isinstance(result, ir.MultiOutput):
                continue
            layout: Any = result.layout
            if layout.offset != 0:  # It is part of the tensor's address, and would count twice.
                layout.offset = layout.offset * 0
                V.graph.unaligned_buffers.add(result.get_name())
            # What a forward saves for its backward may be an operand or another result.
            call: Any = result.inputs[0]
            buffers = [each for each in (result, *call.inputs) if each.has_tensor_output()]
            V.graph.never_reuse_buffers.update(each.get_name() for each in buffers)
        return results

    return replaced(ir.InvokeSubgraph, "create", classmethod(create))


def is_plain_fake(value: Any) -> bool:
    return (
        type(value) is FakeTensor
        and value.layout is torch.strided
        and not (value.is_nested or value.is_conj() or value.is_neg())
    )


def symbols_in(values: Iterable[Any]) -> set[Hashable]:
    """What the sizes, strides and offsets of tensors, and the values of ints, are made of."""
    return set(free_symbols(list(values)))


def expression_of(number: int | torch.SymInt) -> Hashable:
    """Compares without adding a guard."""
    return number.node.expr if isinstance(number, torch.SymInt) else number  # type: ignore[no-any-return]
