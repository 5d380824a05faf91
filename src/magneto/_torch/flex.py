"""The insides of `flex_attention`. Importing this imports that."""

from __future__ import annotations

from typing import Any

from torch._higher_order_ops.flex_attention import flex_attention as operator
from torch._higher_order_ops.flex_attention import sdpa_dense as unfused
from torch.nn.attention import flex_attention as module

__all__ = ["module", "operator", "unfused"]

create_empty_block_mask = module._create_empty_block_mask
warn_once = module._warn_once
WHOLE_SEQUENCE = module._LARGE_SPARSE_BLOCK_SIZE  # as the size of a block


def mark_static() -> Any:
    from torch._dynamo import mark_static  # which the operator imports in any case

    return mark_static


def unbacked_test() -> Any:
    from torch.fx.experimental.symbolic_shapes import has_free_unbacked_symbols

    return has_free_unbacked_symbols
