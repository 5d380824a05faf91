"""Values as Python source. Text goes in by `repr` alone, so none of it can become code."""

from __future__ import annotations

import ast
import builtins
import enum
import inspect
import keyword
import math
import operator
import os
import sys
import textwrap
from types import CodeType, FunctionType, ModuleType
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


def global_names(code: CodeType) -> set[str]:
    """And the names of attributes, which bytecode keeps in the same table."""
    inner = (global_names(each) for each in code.co_consts if type(each) is CodeType)
    return set(code.co_names).union(*inner)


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


def binding(name: str, value: Any, bound: dict[str, Any] | None = None) -> list[str]:
    """Statements that give `name` a user's object: an import, or else a function's own source."""
    bound = {} if bound is None else bound
    if name in bound:
        if bound[name] is not value:
            raise Unspellable(f"two objects named {name}")
        return []
    bound[name] = value
    if type(value) is ModuleType:
        return [*_reaching(value.__name__), f"{name} = import_module({value.__name__!r})"]
    if home := _home_of(value):
        module, path = home
        return [*_reaching(module), f"{name} = import_module({module!r}).{path}"]
    if type(value) is FunctionType:
        return _definition(name, value, bound)
    speller = Speller()
    spelt = speller.spell(value)
    return [*speller.imports, f"{name} = {spelt}"]


def _home_of(value: Any) -> tuple[str, str] | None:
    module = getattr(value, "__module__", None) if callable(value) else None
    if type(module) is not str or module == "__main__" or module not in sys.modules:
        return None
    for name, held in list(vars(sys.modules[module]).items()):
        if held is value and is_name(name):
            return module, name
    return None


def _reaching(module: str) -> list[str]:
    """The script lies elsewhere than the program, so a module of the user's needs its folder."""
    if module == "__main__":
        raise Unspellable("the program's main module")
    top = sys.modules.get(module.partition(".")[0])
    if top is None or not is_users(top):
        return []
    folder = os.path.dirname(os.path.abspath(top.__file__ or ""))
    return [f"sys.path.append({os.path.dirname(folder) if hasattr(top, '__path__') else folder!r})"]


def is_users(module: ModuleType) -> bool:
    """Whether it is neither installed nor Python's own."""
    name, file = str(vars(module).get("__name__")), vars(module).get("__file__")
    if name == "__main__":
        return True
    if type(file) is not str or name.partition(".")[0] in ("torch", "magneto"):
        return False
    is_installed = {"site-packages", "dist-packages"}.intersection(file.split(os.sep))
    return not is_installed and not file.startswith(os.path.dirname(os.__file__) + os.sep)


def _definition(name: str, function: FunctionType, bound: dict[str, Any]) -> list[str]:
    try:
        tree = ast.parse(textwrap.dedent(inspect.getsource(function.__code__))).body[0]
        cells = [cell.cell_contents for cell in function.__closure__ or ()]
    except (OSError, SyntaxError, ValueError):
        raise Unspellable(f"the function {function.__name__}") from None
    if type(tree) is not ast.FunctionDef or tree.name != function.__code__.co_name:
        raise Unspellable(f"the function {function.__name__}")
    tree.decorator_list, tree.returns, tree.name = [], None, name
    mentioned = set()
    for node in ast.walk(tree):
        if isinstance(node, ast.arg):
            node.annotation = None
    for node in ast.walk(tree):
        if isinstance(node, ast.Name):
            mentioned.add(node.id)
    defaults = ast.Module([ast.Expr(each) for each in tree.args.defaults], [])
    used = global_names(function.__code__) | {
        node.id for node in ast.walk(defaults) if isinstance(node, ast.Name)
    }
    outer = {
        each: function.__globals__[each]
        for each in sorted(used & mentioned)
        if each in function.__globals__
    }
    outer |= zip(function.__code__.co_freevars, cells, strict=True)
    lines = [line for each, value in outer.items() for line in binding(each, value, bound)]
    return [*lines, *ast.unparse(tree).split("\n")]
