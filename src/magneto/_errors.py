"""Magneto's exceptions and warnings, and what happens after a fault."""

from __future__ import annotations

import contextlib
import sys
import warnings
from collections.abc import Callable
from contextvars import ContextVar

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
_is_keeping_evidence = ContextVar("is_keeping_evidence", default=False)


def warn_once(key: object, message: str) -> None:
    if key in _warned:
        return
    _warned.add(key)
    try:
        warnings.warn(message, MagnetoWarning, stacklevel=2)
    except MagnetoWarning as warning:
        # Raised in mid-call by an "error" filter, it would lose the rest of the call's effects.
        warnings.showwarning(warning, MagnetoWarning, __file__, 0)


def has_warned(key: object) -> bool:
    return key in _warned


def in_a_line(error: BaseException) -> str:
    return f"{type(error).__name__}: " + str(error).strip().partition("\n")[0][:300]


def report_fault(
    what: str, error: Exception, consequence: str, evidence: Callable[[], str] | None = None
) -> None:
    """Warns once for each kind of fault; under MAGNETO_STRICT, raises it.

    `evidence` writes what reproduces the fault, and says where. By default that is a debug folder.
    """
    key = what, type(error)
    if key in _warned and not config.strict:
        return
    evidence = evidence or (lambda: _write_debug_folder(what, error))
    if config.strict:
        if config.repro and not any(
            type(each) is _Note for each in getattr(error, "__notes__", ())
        ):
            error.add_note(_Note(harmlessly(evidence)))
        raise error
    remedy = "Set MAGNETO_STRICT=1 to raise the error instead."
    message = f"{what} ({in_a_line(error)}). {consequence} {remedy} {harmlessly(evidence)}"
    warn_once(key, message.rstrip())


class _Note(str):
    """An error that is reported again on its way out has its evidence already."""


def harmlessly(evidence: Callable[[], str]) -> str:
    """A failure to keep evidence costs the program nothing, and leads to no more evidence."""
    if _is_keeping_evidence.get():
        return ""
    token = _is_keeping_evidence.set(True)
    try:
        return evidence()
    except OSError as error:
        return f"Nothing could be written ({error}). Set MAGNETO_DEBUG_DIR to another folder."
    except Exception as error:
        return f"Nothing could be written to reproduce this ({in_a_line(error)})."
    finally:
        _is_keeping_evidence.reset(token)


def _write_debug_folder(what: str, error: Exception) -> str:
    return ""


def keep_evidence_with(write: Callable[[str, Exception], str]) -> None:
    """For the runtime, which knows the call that is under way."""
    global _write_debug_folder
    _write_debug_folder = write  # type: ignore[assignment]


def forget_warnings() -> None:
    _warned.clear()


def keep_status_of_interrupt() -> None:
    """For `atexit`. CPython ends by SIGINT only if the last source that it ran was interrupted.

    Saving traces or a report runs some, as every new named tuple does, after the program's end.
    """
    if getattr(sys, "last_type", None) is KeyboardInterrupt and not hasattr(sys, "ps1"):
        with contextlib.suppress(KeyboardInterrupt):
            exec("raise KeyboardInterrupt")
