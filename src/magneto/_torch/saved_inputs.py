"""Inductor may save an input for the backward though the forward goes on to overwrite it."""

from __future__ import annotations

from typing import Any

import torch
from torch import fx
from torch._guards import TracingContext

from magneto._torch.storages import storage_id

_aten = torch.ops.aten


def copy_overwritten(forward: fx.GraphModule) -> None:
    """The backward then gets the values from before the write, which it was traced with."""
    graph, context = forward.graph, TracingContext.try_get()
    writes = graph.find_nodes(op="call_function", target=_aten.copy_.default)
    if not writes or context is None or context.fw_metadata is None:
        return
    written = {storage_id(write.args[0].meta.get("val")) for write in writes} - {None}
    output = graph.output_node()
    results: list[Any] = list(output.args[0])  # type: ignore[arg-type]
    for at in range(context.fw_metadata.num_forward, len(results)):
        saved = results[at]
        if not isinstance(saved, fx.Node) or saved in writes:
            continue
        if storage_id(value := saved.meta.get("val")) in written:
            assert value is not None
            with graph.inserting_before(max(saved.next, min(writes))):
                results[at] = graph.call_function(_aten.clone.default, (saved,))
            with value.fake_mode:
                results[at].meta["val"] = value.clone()
            output.args = (tuple(results),)
            forward.recompile()
