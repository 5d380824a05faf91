"""Methods besides `forward` by which a framework runs a module, and which are compiled with it."""

from __future__ import annotations

from types import FunctionType, MethodType
from typing import Any

from magneto._api.callables import unwrap_callable, wrap_function
from magneto._intrinsics import is_compiling

# A step often calls the children itself, and never `forward`.
_STEPS = ("training_step", "validation_step", "test_step", "predict_step")
_BY_BASE = {
    "lightning.pytorch.core.module.LightningModule": _STEPS,
    "pytorch_lightning.core.module.LightningModule": _STEPS,
}


def entry_points_of(cls: type) -> dict[str, EntryPoint]:
    """Those that the class overrides. The framework tells by that which loops to run."""
    return {
        name: EntryPoint(name)
        for base in cls.__mro__
        for name in _BY_BASE.get(f"{getattr(base, '__module__', '')}.{base.__qualname__}", ())
        if getattr(cls, name) is not getattr(base, name)
    }


class EntryPoint:
    def __init__(self, name: str) -> None:
        self._name = name

    def __get__(self, module: Any, owner: Any = None) -> Any:
        if module is None:
            return getattr(owner._magneto_base, self._name)
        method = getattr(module._orig_mod, self._name)
        if is_compiling() or type(method) is not MethodType:
            return method
        if type(function := unwrap_callable(method.__func__)[0]) is not FunctionType:
            return method
        return MethodType(wrap_function(function, module._magneto_compilation), method.__self__)
