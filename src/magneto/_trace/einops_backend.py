"""What traced einops code gets as its backend for tensors."""

from __future__ import annotations

from typing import Any

import torch
from einops import _backends

# Its constructor imports a module that, in some releases, imports Dynamo.
TORCH_BACKEND: Any = object.__new__(_backends.TorchBackend)
TORCH_BACKEND.torch = torch
