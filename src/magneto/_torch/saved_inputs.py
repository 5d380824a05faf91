"""A compiler may save an input for the backward where eager saves a copy, and the input may change.

The backward needs the values from before the write, which it was traced with.
"""

from __future__ import annotations

import operator
from collections.abc import Sequence, Set
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import fx
from torch._functorch import partitioners
from torch._guards import TracingContext

from magneto._torch.patching import replaced
from magneto._torch.storages import storage_id

_aten = torch.ops.aten
_UNCHECKED = "saved_tensor_with_no_vc_check"  # AOTAutograd counts these to find where they begin
_CLONES = ("clone", torch.clone)
_VIEW_METHODS = ("detach", "t", "transpose", "permute", "view", "reshape", "unsqueeze", "squeeze")
_VIEWS = (*_VIEW_METHODS, getattr, operator.getitem, torch.detach)


def copy_overwritten(forward: fx.GraphModule) -> None:
    """For the inputs that the forward itself writes. Only Inductor saves those."""
    context = TracingContext.try_get()
    writes = forward.graph.find_nodes(op="call_function", target=_aten.copy_.default)
    if writes and context is not None and context.fw_metadata is not None:
        written = {storage_id(write.args[0].meta.get("val")) for write in writes}
        _copy_saved(forward, context.fw_metadata.num_forward, written)


def keeping_clones(gm: fx.GraphModule, fakes: Sequence[Any]) -> AbstractContextManager[None]:
    """Code that clones an input may mean to write it before the backward."""
    inputs = zip(gm.graph.find_nodes(op="placeholder"), fakes, strict=True)
    cloned = {storage_id(fake) for node, fake in inputs if _is_cloned(node)}
    original = partitioners._extract_fwd_bwd_modules

    def extract(*args: Any, **kwargs: Any) -> Any:
        forward, backward = original(*args, **kwargs)
        _copy_saved(forward, kwargs["num_fwd_outputs"], cloned)
        return forward, backward

    return replaced(partitioners, "_extract_fwd_bwd_modules", extract if cloned else original)


def _is_cloned(node: fx.Node) -> bool:
    return any(
        user.target in _CLONES or (user.target in _VIEWS and _is_cloned(user))
        for user in node.users
    )


def _copy_saved(forward: fx.GraphModule, first_saved: int, storages: Set[int | None]) -> None:
    graph = forward.graph
    writes = graph.find_nodes(op="call_function", target=_aten.copy_.default)
    output = graph.output_node()
    results: list[Any] = list(output.args[0])  # type: ignore[arg-type]
    for at in range(first_saved, len(results)):
        saved = results[at]
        if not isinstance(saved, fx.Node) or saved in writes:
            continue
        if storage_id(value := saved.meta.get("val")) in storages - {None}:
            assert value is not None
            with graph.inserting_before(max(saved.next, min(writes, default=output))):
                results[at] = graph.call_function(_aten.clone.default, (saved,))
            with value.fake_mode:
                results[at].meta["val"] = value.clone()
            results[at].meta[_UNCHECKED] = saved.meta.get(_UNCHECKED, False)
            output.args = (tuple(results),)
            forward.recompile()
