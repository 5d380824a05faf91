"""Inductor rewrites indexing by a `randperm`, to spare a check of the bounds.

Up to torch 2.13 the rewrite crashes on `x[torch.randperm(len(x))]`.
"""

from __future__ import annotations

from contextlib import AbstractContextManager
from typing import Any

import torch

from magneto._torch.patching import replaced


def leaving_shuffles_alone() -> AbstractContextManager[None]:
    from torch._inductor.pattern_matcher import FailedMatch, MultiOutputPattern, is_match

    original, shuffle = MultiOutputPattern.match, torch.ops.aten.randperm.default

    def match(pattern: Any, node: torch.fx.Node) -> Any:
        found = original(pattern, node)
        if is_match(found) and any(each.target is shuffle for each in found.nodes):
            return FailedMatch("it has a randperm")
        return found

    return replaced(MultiOutputPattern, "match", match)
