"""Torch's operators that take graphs as arguments."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch._higher_order_ops.cond import cond_op as cond
from torch._higher_order_ops.while_loop import while_loop_op as while_loop
from torch.utils._pytree import tree_flatten, tree_unflatten

from magneto._torch.patching import replaced

__all__ = ["cond", "tree_flatten", "tree_unflatten", "while_loop"]

PACKAGE = "torch._higher_order_ops."
with torch._C.DisableTorchFunction():
    _ANY_TENSOR = torch.empty(0, device="cpu")


def is_operator(obj: Any) -> bool:
    return issubclass(type(obj), torch._ops.HigherOrderOperator)


def holders(operator: Any) -> Iterator[tuple[str, str]]:
    """A module and a name in it. `torch.ops` has the operator only once that is imported."""
    module = type(operator).__module__
    if module.startswith(PACKAGE):
        names = vars(sys.modules[module]).copy()
        yield from ((module, name) for name, value in names.items() if value is operator)


def only_sets_device(modes: list[Any]) -> bool:
    """Whether these `__torch_function__` modes do no more than choose the default device."""
    from torch.utils._device import DeviceContext

    return all(type(mode) is DeviceContext for mode in modes)


def name_of(target: Any) -> str | None:
    return str(target.name()) if is_operator(target) else None


def number_in(operand: torch.Tensor) -> Any:
    """For a subgraph. An operand's fake remembers its item from one trace of it to the next."""
    return operand.clone().item()


def float_in(carrier: torch.Tensor) -> Any:
    """Marks a float that had to enter a subgraph as a tensor."""
    return number_in(carrier)


def contiguous_gradients() -> AbstractContextManager[None]:
    """A compiler wants one layout from both arms of a backward `cond`, and torch gives it any."""
    module: Any = sys.modules[type(cond).__module__]
    original = module.create_bw_fn

    def create(*args: Any, **kwargs: Any) -> Any:
        backward = original(*args, **kwargs)
        return lambda *operands: [_laid_out(each) for each in backward(*operands)]

    return replaced(module, "create_bw_fn", create)


def _laid_out(gradient: Any) -> Any:
    is_tensor = isinstance(gradient, torch.Tensor)
    return gradient.clone(memory_format=torch.contiguous_format) if is_tensor else gradient


def as_subgraph(gm: torch.fx.GraphModule) -> torch.fx.GraphModule:
    """Torch 2.11 learns that a loop's results are tensors from examples that Dynamo leaves."""
    if not hasattr(sys.modules[type(while_loop).__module__], "get_graph_output_example_values"):
        for node in gm.graph.output_node().all_input_nodes:
            node.meta.setdefault("example_value", _ANY_TENSOR)
    return gm
