"""Values as Python source. Text goes in by `repr` alone, so none of it can become code."""

from __future__ import annotations

import builtins
import enum
import keyword
import math
import operator
import sys
from types import FunctionType
from typing import Any

import torch

from magneto._tiers import names
from magneto._torch import dispatch

_BY_REPR = (type(None), type(...), bool, int, str, bytes)
_TORCH_CONSTANTS = (torch.dtype, torch.layout, torch.memory_format)
_PUBLIC = ("torch", "torch.nn.functional", "torch.linalg", "torch.fft", "torch.special")


class Unspellable(Exception):
    """A script has no way to name the value."""


def comment(text: str) -> str:
    return "# " + (text if text.isprintable() else repr(text))


def is_name(text: object) -> bool:
    return type(text) is str and text.isidentifier() and not keyword.iskeyword(text)


class Speller:
    """Gathers the imports that its expressions need."""

    def __init__(self) -> None:
        self.imports: dict[str, None] = {}
        self.custom_operators: dict[str, None] = {}
        self.special: dict[Any, str] = {}  # functions that the script defines

    def spell(self, value: Any) -> str:
        kind = type(value)
        if kind in _BY_REPR or kind in _TORCH_CONSTANTS:
            return repr(value)
        if kind is float:
            return repr(value) if math.isfinite(value) else f"float({repr(value)!r})"
        if kind is complex:
            return f"complex({self.spell(value.real)}, {self.spell(value.imag)})"
        if kind is torch.device:
            return f"torch.device({str(value)!r})"
        if kind is slice:
            return f"slice{self.spell((value.start, value.stop, value.step))}"
        if isinstance(value, dict):
            pairs = (f"{self.spell(key)}: {self.spell(item)}" for key, item in value.items())
            return f"{{{', '.join(pairs)}}}"
        if kind is set or kind is frozenset:
            return f"{kind.__name__}([{', '.join(sorted(map(self.spell, value)))}])"
        if isinstance(value, list):
            return f"[{', '.join(map(self.spell, value))}]"
        if isinstance(value, tuple):
            items = ", ".join(map(self.spell, value)) + "," * (len(value) == 1)
            return f"{self._named(kind)}({items})" if hasattr(kind, "_fields") else f"({items})"
        if isinstance(value, enum.Enum):
            return f"{self._named(kind)}[{value.name!r}]"
        return self._named(value)

    def _named(self, value: Any) -> str:
        if dispatch.is_operator(value):
            parts = str(value).split(".")
            if not all(part.isidentifier() for part in parts):
                raise Unspellable(f"the operator {value}")
            if not dispatch.is_builtin_operator(value):
                self.custom_operators[str(value)] = None
            path = "torch.ops"
            for part in parts:
                path = f"{path}.{part}" if is_name(part) else f"getattr({path}, {part!r})"
            return path
        if not callable(value):
            raise Unspellable(f"a {type(value).__name__}")
        if type(value) is FunctionType and value in self.special:
            return self.special[value]
        name = getattr(value, "__name__", "")
        for module in _PUBLIC:
            short = name.removeprefix(module.rpartition(".")[2] + "_")
            if vars(sys.modules[module]).get(short) is value:
                return f"{module}.{short}"
        if vars(builtins).get(name) is value:
            return str(name)
        for plain in (operator, math):
            if vars(plain).get(name) is value:
                self.imports[f"import {plain.__name__}"] = None
                return f"{plain.__name__}.{name}"
        try:
            module, _, path = names.name_of(value).partition(":")
        except names.NotPortable:
            raise Unspellable(f"the {type(value).__name__} {name}") from None
        if module == "torch":
            return f"torch.{path}"
        first = path.partition(".")[0]
        alias = f"{module.rpartition('.')[2].strip('_')}__{first}"
        self.imports[f"from {module} import {first} as {alias}"] = None
        return alias + path.removeprefix(first)
