"""Magneto's exceptions and warnings, and what happens after a fault."""

from __future__ import annotations

import warnings

from magneto._config import config


class GraphBreakError(RuntimeError):
    """Code compiled with `fullgraph=True` does something that one graph cannot hold."""

    __module__ = "magneto"


class ShapeMarkError(RuntimeError):
    """A tensor's size, or the code that uses it, contradicts what `mark_dynamic` said."""

    __module__ = "magneto"


class ExportError(RuntimeError):
    """The call cannot be exported as one graph, or not for the sizes that were declared."""

    __module__ = "magneto"


class MagnetoWarning(UserWarning):
    """Some code runs uncompiled. Its results are not affected."""

    __module__ = "magneto"


_warned: set[object] = set()


def warn_once(key: object, message: str) -> None:
    if key in _warned:
        return
    _warned.add(key)
    try:
        warnings.warn(message, MagnetoWarning, stacklevel=2)
    except MagnetoWarning as warning:
        # Raised in mid-call by an "error" filter, it would lose the rest of the call's effects.
        warnings.showwarning(warning, MagnetoWarning, __file__, 0)


def report_fault(what: str, error: Exception, consequence: str) -> None:
    """Warns once for each kind of fault; under MAGNETO_STRICT, raises it."""
    if config.strict:
        raise error
    detail = str(error).strip().partition("\n")[0][:300]
    warn_once(
        (what, type(error)),
        f"{what} ({type(error).__name__}: {detail}). {consequence} "
        "Set MAGNETO_STRICT=1 to raise the error instead.",
    )


def forget_warnings() -> None:
    _warned.clear()
