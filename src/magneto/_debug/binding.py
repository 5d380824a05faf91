"""Statements that bring a user's backend into a script: an import, or else its own source."""

from __future__ import annotations

import ast
import functools
import inspect
import os
import sys
import textwrap
from importlib import import_module
from pathlib import Path
from types import FunctionType, ModuleType
from typing import Any

import torch

from magneto._debug.origins import global_names, is_users
from magneto._debug.spelling import Speller, Unspellable, is_name
from magneto._torch.backend_registry import is_aot_compiler

# A script has these at its top. To bind one in a function would hide it from the lines before.
_IMPORTED = {"sys": sys, "import_module": import_module, "Path": Path, "torch": torch}


def binding(name: str, value: Any) -> list[str]:
    """For the body of a function. Raises Unspellable."""
    binder = _Binder()
    binder.bind(name, value)
    return [*binder.imports, *binder.lines]


class _Binder(Speller):
    def __init__(self) -> None:
        super().__init__()
        self.lines: list[str] = []
        self._bound: dict[str, Any] = dict(_IMPORTED)

    def bind(self, name: str, value: Any) -> None:
        if name in self._bound:
            if self._bound[name] is not value:
                raise Unspellable(f"two objects named {name}")
            return
        self._bound[name] = value
        if type(value) is FunctionType and not _home_of(value):
            self._define(name, value)
        else:
            self.lines.append(f"{name} = {self.spell(value)}")

    def _named(self, value: Any) -> str:
        if type(value) is ModuleType:
            return self._module(value.__name__)
        if isinstance(value, ModuleType) and value.__name__.startswith("torch.ops."):
            return f"getattr(torch.ops, {value.__name__.removeprefix('torch.ops.')!r})"
        if home := _home_of(value):
            return f"{self._module(home[0])}.{home[1]}"
        if type(value) is FunctionType:
            return self._name_for(value)
        if type(value) is functools.partial:
            function, args, keywords = map(self.spell, (value.func, value.args, value.keywords))
            return f"{self._module('functools')}.partial({function}, *{args}, **{keywords})"
        if is_aot_compiler(value):
            return f"{self.spell(type(value))}(**{self.spell(value.kwargs)})"
        return super()._named(value)

    def _name_for(self, function: FunctionType) -> str:
        for name, held in self._bound.items():
            if held is function:
                return name
        self.bind(name := f"function_{len(self._bound)}", function)
        return name

    def _module(self, name: str) -> str:
        """The script is not beside the program, so a module of the user's needs its folder."""
        if name == "__main__":
            raise Unspellable("the program's main module")
        top = sys.modules.get(name.partition(".")[0])
        if top is not None and is_users(top):
            folder = os.path.dirname(os.path.abspath(top.__file__ or ""))
            folder = os.path.dirname(folder) if hasattr(top, "__path__") else folder
            self.imports[f"sys.path.append({folder!r})"] = None
        return f"import_module({name!r})"

    def _define(self, name: str, function: FunctionType) -> None:
        tree = _syntax_of(function)
        mentioned = {node.id for node in ast.walk(tree) if isinstance(node, ast.Name)}
        used = global_names(function.__code__) & mentioned & function.__globals__.keys()
        outer = {each: function.__globals__[each] for each in sorted(used)}
        try:
            cells = [cell.cell_contents for cell in function.__closure__ or ()]
        except ValueError:
            raise Unspellable(f"the function {function.__name__}") from None
        outer |= zip(function.__code__.co_freevars, cells, strict=True)
        for each, value in outer.items():
            self.bind(each, value)
        # The values that the defaults had count, and their names may be gone or mean others.
        tree.name, by_keyword = name, function.__kwdefaults__ or {}
        tree.args.defaults = [*map(self._expression, function.__defaults__ or ())]
        tree.args.kw_defaults = [
            self._expression(by_keyword[each.arg]) if each.arg in by_keyword else None
            for each in tree.args.kwonlyargs
        ]
        self.lines += ast.unparse(_Enclosing().visit(tree)).split("\n")

    def _expression(self, value: Any) -> ast.expr:
        return ast.parse(self.spell(value), mode="eval").body


class _Enclosing(ast.NodeTransformer):
    """What was global is now in the function around the copy."""

    def visit_Global(self, node: ast.Global) -> ast.Nonlocal:
        return ast.Nonlocal(node.names)


def _syntax_of(function: FunctionType) -> ast.FunctionDef:
    """Without decorators and annotations."""
    try:
        tree = ast.parse(textwrap.dedent(inspect.getsource(function.__code__))).body[0]
    except (OSError, SyntaxError, ValueError):
        raise Unspellable(f"the function {function.__name__}") from None
    if type(tree) is not ast.FunctionDef or tree.name != function.__code__.co_name:
        raise Unspellable(f"the function {function.__name__}")
    tree.decorator_list = []
    for node in ast.walk(tree):
        if isinstance(node, ast.arg):
            node.annotation = None
        elif isinstance(node, ast.FunctionDef):
            node.returns = None
        elif isinstance(node, ast.Global) and not function.__globals__.keys() >= {*node.names}:
            raise Unspellable(f"the function {function.__name__}")
    return tree


def _home_of(value: Any) -> tuple[str, str] | None:
    module = getattr(value, "__module__", None) if callable(value) else None
    if type(module) is not str or module == "__main__" or module not in sys.modules:
        return None
    for name, held in list(vars(sys.modules[module]).items()):
        if held is value and is_name(name):
            return module, name
    return None
