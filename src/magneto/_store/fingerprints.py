"""All that a trace takes for granted about an object that it knows only by identity.

Two objects with one fingerprint are recorded alike. Nothing here runs the user's code.
"""

from __future__ import annotations

import enum
import functools
import hashlib
import marshal
import os
import re
import sys
import types
from typing import Any

import torch

from magneto._torch import tensors
from magneto._trace.checks import mro_of, namespace_of

# The recorder knows objects of these by identity, and only theirs are looked up by name.
_KNOWN_PACKAGES = sys.stdlib_module_names | {"torch", "magneto", "numpy", "einops"}
_OWN_VERSIONS = ("numpy", "einops")  # the others' are part of the environment
_IMMUTABLE, _HEAP_TYPE = 1 << 8, 1 << 9
_CLASS_FIELDS = ("__name__", "__basicsize__", "__itemsize__", "__dictoffset__", "__weakrefoffset__")
_ATOMS = frozenset({type(None), bool, int, float, complex, str, bytes})
_TYPING_ALIASES = ("_GenericAlias", "_UnionGenericAlias", "_CallableGenericAlias")
_METHOD_TYPES = (classmethod, staticmethod, types.MethodType)
CachedFunction: Any = type(functools.cache(len))
_ADDRESS = re.compile(r"0x[0-9a-fA-F]+")

DESCRIPTOR_TYPES = (
    types.MethodDescriptorType,
    types.WrapperDescriptorType,
    types.ClassMethodDescriptorType,
    types.GetSetDescriptorType,
    types.MemberDescriptorType,
)
C_FUNCTION_TYPES = (types.BuiltinFunctionType, types.MethodWrapperType)


class Unsavable(Exception):
    """Another process could not tell whether the trace holds for it."""


def is_class(obj: Any) -> bool:
    return issubclass(type(obj), type)


def class_field(cls: type, name: str) -> Any:
    return type.__dict__[name].__get__(cls)


def is_immutable(cls: type) -> bool:
    return bool(class_field(cls, "__flags__") & _IMMUTABLE)


def is_alias(obj: Any) -> bool:
    """Such as `list[int]`, `int | None` or `Optional[int]`."""
    kind = type(obj)
    if kind is types.GenericAlias or kind is types.UnionType:
        return True
    return module_name(kind) == "typing" and kind.__name__ in _TYPING_ALIASES


def is_cython_function(obj: Any) -> bool:
    return bool(class_field(type(obj), "__name__") == "cython_function_or_method")


def module_name(cls: type) -> str:
    try:
        name = class_field(cls, "__module__")
    except AttributeError:
        return ""
    return name if type(name) is str else ""


def is_known_package(module: object) -> bool:
    return type(module) is str and module.partition(".")[0] in _KNOWN_PACKAGES


def title(obj: Any) -> str:
    """What it is called, which an edit leaves as it was."""
    kind = type(obj)
    if kind is types.CodeType:
        return f"{os.path.basename(obj.co_filename)}:{obj.co_qualname}"
    if is_class(obj):
        return f"{module_name(obj)}.{class_field(obj, '__qualname__')}"
    if kind is types.FunctionType:
        return f"{obj.__globals__.get('__name__')}.{obj.__qualname__}"
    if issubclass(kind, enum.Enum):
        return f"{title(kind)}.{vars(obj).get('_name_')}"
    return f"a {title(kind)}"


def fingerprint(obj: Any) -> bytes:
    # This version of the format has no back references, so equal data gives equal bytes.
    return hashlib.sha256(marshal.dumps((title(obj), _facts(obj)), 2)).digest()[:16]


def _facts(obj: Any) -> Any:
    kind = type(obj)
    if kind is types.CodeType:
        return _code_facts(obj)
    if is_class(obj):
        return _class_facts(obj)
    if issubclass(kind, enum.Enum):
        return _member_facts(obj)
    if kind is types.FunctionType:
        defaults = (*(obj.__defaults__ or ()), *(obj.__kwdefaults__ or {}).values())
        version = _version(obj.__globals__.get("__name__"))
        return obj.__name__, fingerprint(obj.__code__), tuple(map(_sketch, defaults)), version
    if kind in DESCRIPTOR_TYPES:
        return obj.__name__, title(obj.__objclass__)
    if kind in C_FUNCTION_TYPES:
        module = getattr(obj, "__module__", None)
        return obj.__name__, _sketch(module), title(obj.__self__), _version(module)
    if kind is torch.jit.ScriptFunction:  # what is traced is its source, which is linked to it
        return str(obj.schema), tensors.script_source(obj) is None
    if is_alias(obj):  # its parts are linked to it
        return len(obj.__args__), _sketch(getattr(obj, "_name", None))
    if is_cython_function(obj):
        return obj.__qualname__, _version(obj.__globals__.get("__name__"))
    if kind is types.ModuleType:
        return _sketch(vars(obj).get("__name__"))
    if kind is re.Pattern:
        return obj.pattern, obj.flags
    if kind is CachedFunction:
        return fingerprint(obj.__wrapped__)
    if kind in _METHOD_TYPES or title(kind) == "builtins.instancemethod":
        return fingerprint(obj.__func__)
    if kind in _ATOMS or kind in (tuple, frozenset):
        return _constant(obj)
    return _instance_facts(obj)


def _code_facts(code: types.CodeType) -> Any:
    return (
        (code.co_code, code.co_exceptiontable, code.co_flags, code.co_name),
        (code.co_argcount, code.co_posonlyargcount, code.co_kwonlyargcount),
        (code.co_names, code.co_varnames, code.co_cellvars, code.co_freevars),
        (code.co_firstlineno, code.co_linetable, _constant(code.co_consts)),
    )


def _constant(value: Any) -> Any:
    kind = type(value)
    if kind in _ATOMS or value is ...:
        return value
    if kind is tuple:
        return tuple(map(_constant, value))
    if kind is frozenset:
        return ["set", *sorted(marshal.dumps(_constant(item), 2) for item in value)]
    if kind is slice:
        return ["slice", _constant((value.start, value.stop, value.step))]
    if kind is types.CodeType:
        return ["code", fingerprint(value)]
    raise Unsavable(f"a constant holds {title(value)}")


def _sketch(value: Any) -> Any:
    """Its value if it is a literal, and else its name."""
    try:
        return _constant(value)
    except Unsavable:
        return [title(value)]


def _class_facts(cls: type) -> Any:
    """Its attributes are left out where the guards look them up."""
    flags = class_field(cls, "__flags__") & (_IMMUTABLE | _HEAP_TYPE)
    facts = [flags, title(type(cls)), [*map(title, mro_of(cls))], _version(module_name(cls))]
    facts += [class_field(cls, name) for name in _CLASS_FIELDS]
    if flags & _IMMUTABLE and not is_known_package(module_name(cls)):
        facts.append([(name, _sketch(value)) for name, value in namespace_of(cls).items()])
    if issubclass(type(cls), enum.EnumType):
        facts.append(_enum_facts(cls))
    return facts


def _enum_facts(cls: type) -> Any:
    """The special methods of a number or string are run without being traced."""
    members = namespace_of(cls).get("_member_map_", {})
    methods = [
        (name, fingerprint(method.__code__))
        for base in mro_of(cls)
        if not is_known_package(module_name(base))
        for name, method in namespace_of(base).items()
        if type(method) is types.FunctionType
    ]
    return [(name, _member_facts(member)) for name, member in members.items()], methods


def _member_facts(member: Any) -> Any:
    contents = [
        base.__repr__(member) for base in (int, float, str) if issubclass(type(member), base)
    ]
    return _sketch(vars(member).get("_value_")), contents


def _instance_facts(obj: Any) -> Any:
    module = module_name(type(obj))
    if not is_known_package(module) and not module.startswith("pybind11"):
        raise Unsavable(f"it holds {title(obj)}")
    prints_itself = module.startswith(("torch", "numpy", "typing"))
    return _ADDRESS.sub("", repr(obj)) if prints_itself else None, _version(module)


def _version(module: object) -> Any:
    package = module.partition(".")[0] if type(module) is str else ""
    if package in _OWN_VERSIONS and package in sys.modules:
        return _sketch(vars(sys.modules[package]).get("__version__"))
    return None
