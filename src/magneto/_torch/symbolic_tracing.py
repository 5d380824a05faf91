"""Whether `torch.fx` is tracing with proxies."""

from __future__ import annotations

import sys
import traceback

from torch import fx, nn

_TRACE = fx.Tracer.trace.__code__


def is_under_way() -> bool:
    """In this thread. A tracer replaces `Module.__call__` for all of them."""
    if nn.Module.__call__.__code__.co_filename != _TRACE.co_filename:
        return False
    return any(frame.f_code is _TRACE for frame, _ in traceback.walk_stack(sys._getframe()))
