"""Functions that the recorder knows by identity. Their bodies are what they do outside it."""

from collections.abc import Callable
from typing import Any


def graph_break() -> None:
    """Ends the current graph here and starts another. Does nothing in uncompiled code."""


def is_compiling() -> bool:
    """True in code that Magneto traces, on the recording call and on replays alike."""
    return False


def is_under_dynamo() -> bool:
    """As it is in a strict `torch.export`."""
    return False


# Dynamo traces these in their place, so that our wrappers step aside for it too.
is_compiling._torchdynamo_inline = lambda: True  # type: ignore[attr-defined]
is_under_dynamo._torchdynamo_inline = lambda: True  # type: ignore[attr-defined]


def call_region(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """The nodes recorded under this frame are one use of a region."""
    return function(*args, **kwargs)
