"""torch's operations on lists of tensors."""

from __future__ import annotations

from typing import Any

import torch

# For `tensor + scalar * combine(left, right)`: that function, and whether `tensor` is written.
SCALED_UPDATES: dict[Any, tuple[Any, bool]] = {
    torch._foreach_addcdiv: (torch.div, False),
    torch._foreach_addcdiv_: (torch.div, True),
    torch._foreach_addcmul: (torch.mul, False),
    torch._foreach_addcmul_: (torch.mul, True),
}
