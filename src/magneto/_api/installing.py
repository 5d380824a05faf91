"""`magneto.install`: has Magneto serve `torch.compile`, in a program that names only that."""

from __future__ import annotations

from typing import Any

from magneto._api.compiling import compile

_replaced: dict[str, Any] = {}


class _Installed:
    def __enter__(self) -> None:
        pass

    def __exit__(self, *error: object) -> None:
        uninstall()


def install() -> _Installed:
    """Serves `torch.compile` and `Module.compile` until `uninstall()`, or for a `with` block."""
    import torch

    _replaced.setdefault("compile", torch.compile)
    torch.compile = compile  # type: ignore[assignment]
    return _Installed()


def uninstall() -> None:
    """Undoes `install()`. What was compiled meanwhile stays Magneto's."""
    import torch

    if _replaced:
        torch.compile = _replaced.pop("compile")
