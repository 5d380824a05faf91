"""Acting on a module as soon as the program has imported it, without importing it first."""

from __future__ import annotations

import sys
from collections.abc import Callable, Collection
from types import ModuleType
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from importlib.machinery import ModuleSpec

Action = Callable[[ModuleType], None]


class ImportHook:
    """Calls `action` with each of the named modules: at once if it is loaded, else when it is."""

    def __init__(self, names: Collection[str], action: Action) -> None:
        self._names, self._action = names, action

    def start(self) -> None:
        sys.meta_path.insert(0, self)
        for name in self._names:
            if module := sys.modules.get(name):
                self._action(module)

    def stop(self) -> None:
        if self in sys.meta_path:
            sys.meta_path.remove(self)

    def find_spec(self, name: str, path: Any, target: Any = None) -> ModuleSpec | None:
        if name not in self._names or self not in sys.meta_path:
            return None
        for finder in sys.meta_path[sys.meta_path.index(self) + 1 :]:
            if hasattr(finder, "find_spec") and (spec := finder.find_spec(name, path, target)):
                if hasattr(spec.loader, "exec_module"):
                    spec.loader = _Loader(spec.loader, self._on_import)  # type: ignore[assignment]
                return spec
        return None

    def _on_import(self, module: ModuleType) -> None:
        if self in sys.meta_path:
            self._action(module)


class _Loader:
    def __init__(self, loader: Any, action: Action) -> None:
        self._loader, self._action = loader, action

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_loader"), name)

    def exec_module(self, module: ModuleType) -> None:
        spec: Any = module.__spec__
        if spec.loader is self:  # leave no trace in the module
            spec.loader = module.__loader__ = self._loader
        self._loader.exec_module(module)
        self._action(module)
