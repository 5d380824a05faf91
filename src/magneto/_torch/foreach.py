"""torch's operations on lists of tensors."""

from __future__ import annotations

from typing import Any

import torch

_ELEMENTWISE = """add sub mul div addcmul addcdiv lerp pow sqrt rsqrt neg abs sign reciprocal
clamp_min clamp_max"""

# The method that does to one tensor what each function does to all.
METHODS: dict[Any, str] = {
    getattr(torch, f"_foreach_{name}{suffix}"): name + suffix
    for name in _ELEMENTWISE.split()
    for suffix in ("", "_")
}

FUSED_ADAM = torch._fused_adam_
FUSED_ADAMW = torch._fused_adamw_
FUSED_SGD = torch._fused_sgd_
FUSED_ADAGRAD = torch._fused_adagrad_
UNSCALE = torch._amp_foreach_non_finite_check_and_unscale_
UPDATE_SCALE = torch._amp_update_scale_
