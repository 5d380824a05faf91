"""Paths by which another process can find the same object, without running the user's code."""

from __future__ import annotations

import enum
import importlib
import os
import re
import sys
import types
import typing
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch

from magneto._bytecode.instructions import Marker
from magneto._interp.standins import is_hidden
from magneto._store import fingerprints
from magneto._store.fingerprints import is_class, is_immutable, is_known_package, module_name, title
from magneto._torch import dispatch, higher_order, tensors
from magneto._trace.checks import mro_of, namespace_of

Move = tuple[str, Any]  # a key of MOVES, and its argument


class Path(NamedTuple):
    start: Any  # the name of a module, or another object
    moves: tuple[Move, ...]


def _names_in(owner: Any) -> Any:
    if is_class(owner):
        return namespace_of(owner)
    if issubclass(type(owner), types.ModuleType):
        return object.__getattribute__(owner, "__dict__")
    return {}


def _field(obj: Any, name: str) -> Any:
    if not is_known_package(module_name(type(obj))):
        raise LookupError(name)
    return getattr(obj, name)


def _subclass_in_c(base: type, name: str) -> type:
    subclasses: list[type] = type.__subclasses__(base)
    named = zip(subclasses, map(type.__dict__["__name__"].__get__, subclasses), strict=True)
    alike = [cls for cls, own in named if name.endswith(own)]
    [found] = [cls for cls in alike if is_immutable(cls) and title(cls) == name]
    return found


MOVES: dict[str, Callable[[Any, Any], Any]] = {
    "name": lambda owner, name: _names_in(owner)[name],
    "names": lambda owner, _: _names_in(owner),
    "field": _field,
    "member": lambda cls, name: namespace_of(cls)["_member_map_"][name],
    "constant": lambda code, index: code.co_consts[index],
    "argument": lambda alias, index: alias.__args__[index],
    "script source": lambda function, _: tensors.script_source(function),
    "base": lambda cls, index: mro_of(cls)[index],
    "subclass": _subclass_in_c,
    "type": lambda obj, _: type(obj),
    "pattern": lambda _, source: re.compile(*source),
}


def module_named(name: str) -> Any:
    """Only those that Magneto brings in are imported: any other is the program's to import."""
    if name.startswith("magneto._record.") and ".polyfills." not in name:
        importlib.import_module("magneto._record.session")  # they import each other in this order
    is_ours = name.startswith(("magneto.", higher_order.PACKAGE))
    return importlib.import_module(name) if is_ours else sys.modules[name]


def follow(start: Any, moves: tuple[Move, ...]) -> Any:
    for move, argument in moves:
        start = MOVES[move](start, argument)
    return start


def path_to(obj: Any) -> Path | None:
    for path in _guesses(obj):
        try:
            start = sys.modules[path.start] if type(path.start) is str else path.start
            if follow(start, path.moves) is obj:
                return path
        except (LookupError, AttributeError, ValueError):
            continue
    return None


def _dotted(module: Any, qualname: str, *rest: Move) -> Iterator[Path]:
    if type(module) is str:
        moves = tuple(("name", part) for part in qualname.split("."))
        yield Path(module, (*moves, *rest))
        yield Path(module, (*moves, ("field", "__func__"), *rest))


def _guesses(obj: Any) -> Iterator[Path]:
    kind, home = type(obj), module_name(type(obj))
    if kind is types.CodeType:
        if is_hidden(obj):
            yield from _to_own_code(obj)
        return
    if is_class(obj):
        home = module_name(obj)
        yield from _dotted(home, fingerprints.class_field(obj, "__qualname__"))
        if is_immutable(obj) and is_known_package(home):  # such as the class of a dict's keys
            yield from _holders(obj, Path("types", ()), types)
            yield Path(fingerprints.class_field(obj, "__base__"), (("subclass", title(obj)),))
    elif issubclass(kind, enum.Enum):
        yield Path(kind, (("member", vars(obj).get("_name_")),))
        return
    elif issubclass(kind, types.ModuleType):
        yield Path(str(_names_in(obj).get("__name__")), ())
        return
    elif kind is types.FunctionType:
        # What any other function does is not the trace's to know, unless it was inlined.
        if is_known_package(home := obj.__globals__.get("__name__")):
            for module in (obj.__module__, home):
                yield from _dotted(module, obj.__qualname__)
                yield from _dotted(module, obj.__name__)
                yield from _dotted(module, obj.__qualname__, ("field", "__wrapped__"))
                yield from _dotted(module, obj.__qualname__, ("field", "fget"))
    elif kind is fingerprints.CachedFunction:
        if is_known_package(home := obj.__module__):
            yield from _dotted(home, obj.__qualname__)
    elif fingerprints.is_alias(obj) or kind is typing.TypeVar:
        yield from _holders(obj, Path("typing", ()), typing)
        return
    elif kind in fingerprints.DESCRIPTOR_TYPES:
        yield Path(obj.__objclass__, (("name", obj.__name__),))
        # From Python 3.15, all classes share one descriptor for `__dict__`, which `object` lacks.
        yield Path(Marker, (("name", obj.__name__),))
        return
    elif kind is types.BuiltinFunctionType:
        if is_class(obj.__self__):
            yield Path(obj.__self__, (("name", obj.__name__),))
        yield from _dotted(obj.__module__, obj.__name__)
        home = obj.__module__ or home
    elif fingerprints.is_cython_function(obj):
        if is_known_package(home := obj.__globals__.get("__name__")):
            yield from _dotted(home, obj.__qualname__)
        return
    elif kind is re.Pattern:
        yield Path("re", (("pattern", (obj.pattern, obj.flags)),))
        return
    elif dispatch.is_operator(obj):
        # A custom operator's results may change with an edit that no fingerprint sees.
        if dispatch.is_builtin_operator(obj):
            yield Path("torch", (("name", "ops"), *(("field", p) for p in str(obj).split("."))))
        return
    elif higher_order.is_operator(obj):
        yield from (Path(module, (("name", name),)) for module, name in higher_order.holders(obj))
        return
    elif kind is dict:
        yield Path("sys", (("name", "modules"),))
        yield Path(str(obj.get("__name__")), (("names", None),))
        return
    elif issubclass(kind, (list, set, torch.Tensor, torch.nn.Module, torch.jit.ScriptFunction)):
        return
    if is_known_package(home) or home.startswith("pybind11"):
        yield from _search(obj, home)


def _to_own_code(code: types.CodeType) -> Iterator[Path]:
    """Polyfills are inlined with no guard, and so are the functions nested in them."""
    parts = code.co_filename.removesuffix(".py").split(os.sep)
    module = ".".join(parts[len(parts) - 1 - parts[::-1].index("magneto") :])
    outermost = code.co_qualname.partition(".<locals>")[0]
    for path in _dotted(module, outermost, ("field", "__code__")):
        try:
            pending = [(follow(sys.modules[module], path.moves), path.moves)]
        except (LookupError, AttributeError):
            continue
        while pending:
            found, moves = pending.pop()
            yield Path(module, moves)
            for index, inner in enumerate(found.co_consts):
                if type(inner) is types.CodeType:
                    pending.append((inner, (*moves, ("constant", index))))


def _search(obj: Any, home: str) -> Iterator[Path]:
    """The modules that the other process is most likely to have come first."""
    usual = ["builtins", "types", "torch", home, home.partition(".")[0], "torch.nn.functional"]
    for module in [home] if home.startswith("magneto.") else dict.fromkeys(usual):
        yield from _holders(obj, Path(module, ()), sys.modules.get(module))
    loaded = list(sys.modules)
    own = sorted((n for n in loaded if n[:8] == "magneto."), key=lambda n: "._record" in n)
    for module in own:
        yield from _holders(obj, Path(module, ()), sys.modules.get(module))
    for module in (*usual, "torch._C", *own):
        for name, cls in list(_names_in(sys.modules.get(module)).items()):
            if is_class(cls):
                yield from _holders(obj, Path(module, (("name", name),)), cls)
    for module in filter(is_known_package, loaded):
        yield from _holders(obj, Path(module, ()), sys.modules.get(module))


def _holders(obj: Any, to_owner: Path, owner: Any) -> Iterator[Path]:
    for name in [name for name, value in _names_in(owner).copy().items() if value is obj]:
        yield Path(to_owner.start, (*to_owner.moves, ("name", name)))
