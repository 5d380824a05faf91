"""The parts of `flex_attention` that are simpler than torch writes them."""

from __future__ import annotations

from typing import Any

import torch


def mask_of_one_block(module: Any, size: int, query: torch.Tensor) -> Any:
    """Torch works out the queries' side by transposing, with `vmap` and a sort."""
    sides = {}
    for side in ("kv", "q"):
        sides[f"{side}_num_blocks"] = torch.ones((1, 1, 1), dtype=torch.int32, device=query.device)
        sides[f"{side}_indices"] = torch.zeros((1, 1, 1, 1), dtype=torch.int32, device=query.device)
    return module.BlockMask(
        seq_lengths=(1, 1),
        full_kv_num_blocks=None,
        full_kv_indices=None,
        full_q_num_blocks=None,
        full_q_indices=None,
        BLOCK_SIZE=(size, size),
        mask_mod=module.noop_mask,
        **sides,
    )
