"""Recognises the errors with which PyTorch's compilers refuse a graph that eager can run."""

from __future__ import annotations

import re
import sys
from collections.abc import Iterator

_VALUE_ERRORS = {
    "torch._subclasses.fake_tensor": (
        "DataDependentOutputException",
        "DynamicOutputShapeException",
    ),
    "torch.fx.experimental.symbolic_shapes": (
        "GuardOnDataDependentSymNode",
        "PendingUnbackedSymbolNotFound",
    ),
}

# Some layers keep only the text of the error that they wrap, and C++ raises plain RuntimeErrors.
_VALUE_ERROR_TEXTS = (
    *(name for names in _VALUE_ERRORS.values() for name in names),
    "data-dependent",
    "unbacked",
    "to have been codegen-ed",  # Inductor has lost track of a number that comes from a tensor
)
_SYMBOL_MIXUP = re.compile(r"\bu\d+ -> u\d+")  # two symbols for what turned out to be one value
_LOST_SIZE = re.compile(r"Node sym_size\w* was invalid")  # one that only the backward computes


def asks_for_values(error: BaseException) -> bool:
    kinds = tuple(
        getattr(sys.modules[module], name)
        for module, names in _VALUE_ERRORS.items()
        if module in sys.modules
        for name in names
    )
    return any(
        isinstance(cause, kinds)
        or any(text in headline(cause) for text in _VALUE_ERROR_TEXTS)
        or any(pattern.search(headline(cause)) for pattern in (_SYMBOL_MIXUP, _LOST_SIZE))
        for cause in _causes(error)
    )


def returns_stale_view(error: BaseException) -> bool:
    """A piece from `unbind` or `split` whose base was written. Eager objects only to its use."""
    return any("returns multiple views" in headline(cause) for cause in _causes(error))


def headline(error: BaseException) -> str:
    # Later lines quote graphs and the user's source.
    return str(error).strip().partition("\n")[0]


def _causes(error: BaseException) -> Iterator[BaseException]:
    pending: list[object] = [error]
    seen = set()
    while pending:
        cause = pending.pop()
        if isinstance(cause, BaseException) and id(cause) not in seen:
            seen.add(id(cause))
            yield cause
            pending += [cause.__cause__, cause.__context__, getattr(cause, "inner_exception", None)]
