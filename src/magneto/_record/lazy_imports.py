"""Python 3.15's lazy imports, which take effect when their name is first read.

They are settled before the read is recorded, so the guards are about what was imported.
"""

from __future__ import annotations

import sys
import types
from typing import TYPE_CHECKING

from magneto._bytecode import primitives
from magneto._record import settling, tables
from magneto._record.values import Constant, Value

if TYPE_CHECKING:
    from magneto._record.recorder import Recorder


def settle_global(r: Recorder, function: Value, scope: Value, name: Value) -> None:
    if type(dict.get(scope.real, name.real)) is primitives.LAZY_IMPORT:
        settling.run_now(r, primitives.load_global, [function, name], {})
        _guard_settled(r, scope, name.real)


def settle_attribute(r: Recorder, module: Value, name: str) -> None:
    if primitives.LAZY_IMPORT is not None and _is_pending(module.real, name):
        settling.run_now(r, types.ModuleType.__getattribute__, [module, Constant(name)], {})
        _guard_settled(r, tables.attributes(r, module), name)


def _guard_settled(r: Recorder, scope: Value, name: str) -> None:
    """A module that is imported afresh has the placeholder again."""
    if found := tables.find_name(r, tables.model(r, scope), name):
        r.type_of(found)


def _is_pending(module: types.ModuleType, name: str) -> bool:
    scope = object.__getattribute__(module, "__dict__")
    if name in scope:
        return type(scope[name]) is primitives.LAZY_IMPORT
    # After `lazy import a.b.c`, nothing in `a` stands for `b`.
    if "__path__" not in scope or type(package := scope.get("__name__")) is not str:
        return False
    submodule = f"{package}.{name}."
    return any(f"{pending}.".startswith(submodule) for pending in list(vars(sys)["lazy_modules"]))
