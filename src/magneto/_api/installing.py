"""`magneto.install`: puts Magneto's functions in the place of torch's, and takes them out again."""

from __future__ import annotations

import functools
from collections.abc import Callable
from contextlib import AbstractContextManager
from types import ModuleType
from typing import Any

from magneto._api.import_hooks import ImportHook
from magneto._api.torch_compile import SERVED


class _Installation:
    def __init__(self) -> None:
        self.is_active = False
        self._replaced: list[tuple[ModuleType, str, Any, Any]] = []
        self._hook = ImportHook(SERVED, self._replace_in)

    def start(self) -> None:
        self.is_active = True
        self._hook.start()

    def stop(self) -> None:
        self.is_active = False
        self._hook.stop()
        while self._replaced:
            module, name, original, substitute = self._replaced.pop()
            if getattr(module, name, None) is substitute:
                setattr(module, name, original)

    def _replace_in(self, module: ModuleType) -> None:
        for name, serve in SERVED[module.__name__].items():
            if original := vars(module).get(name):
                substitute = self._substitute(original, serve)
                self._replaced.append((module, name, original, substitute))
                setattr(module, name, substitute)

    def _substitute(self, original: Any, serve: Callable[..., Any]) -> Callable[..., Any]:
        # It can outlive `stop`: under a library's own wrapper, or by `from torch import compile`.
        @functools.wraps(original, updated=())
        def substitute(*args: Any, **kwargs: Any) -> Any:
            if self.is_active:
                return serve(original, *args, **kwargs)
            return original(*args, **kwargs)

        return substitute


_installation = _Installation()


class _Block(AbstractContextManager[None]):
    def __init__(self, is_outermost: bool) -> None:
        self._is_outermost = is_outermost

    def __enter__(self) -> None:
        pass

    def __exit__(self, *error: object) -> None:
        if self._is_outermost:
            uninstall()


def install() -> AbstractContextManager[None]:
    """Has Magneto serve `torch.compile` and `Module.compile`, in every thread.

    It lasts until `uninstall()`, or to the end of a `with magneto.install():` block, and changes
    nothing if it is in force already. It does not import torch.
    """
    is_outermost = not _installation.is_active
    if is_outermost:
        _installation.start()
    return _Block(is_outermost)


def uninstall() -> None:
    """Undoes `install()`, if it is in force. What was compiled meanwhile stays Magneto's."""
    _installation.stop()
