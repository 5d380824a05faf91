"""All that is reachable from some roots, as a flat list that two worlds can be compared by."""

import collections.abc
import contextvars
import functools
import logging
import math
import types

import torch

_ATOMS = (type(None), type(...), bool, int, str, bytes, range, torch.dtype, torch.Size)
_NAMED = (types.ModuleType, logging.Logger)
_ITERATORS = (type(iter([])), type(reversed([])), type(iter(())), type(iter(range(0))), enumerate)
_MODULE_STATE = ("training", "steps", "_parameters", "_buffers", "_modules")


def flatten(roots):
    """Pairs of a path and what is there. An object met again is given as its first path."""
    found, first_paths, storages, alive = [], {}, {}, []
    pending = collections.deque(roots.items())
    while pending:
        path, obj = pending.popleft()
        if isinstance(obj, (*_ATOMS, float)):
            found.append((path, obj if type(obj) is float else repr(obj)))
        elif id(obj) in first_paths:
            found.append((path, f"the same as {first_paths[id(obj)]}"))
        else:
            if not isinstance(obj, (tuple, frozenset, slice)):
                first_paths[id(obj)] = path
                alive.append(obj)
            is_lazy = _is_lazy(obj)
            found.append((path, "lazy iterator" if is_lazy else type(obj).__name__))
            if isinstance(obj, torch.Tensor):
                shared = obj.numel() and storages.setdefault(obj.untyped_storage().data_ptr(), path)
                found.append((path, f"{obj.dtype} {obj.shape} {_autograd(obj)} in {shared}"))
                found.append((path, obj.detach().clone()))
                if _autograd(obj)[1] is True and obj.grad is not None:
                    pending.append((f"{path}.grad", obj.grad))
                if hasattr(obj, "tag"):  # not all of `vars`: AOTAutograd leaves notes there
                    pending.append((f"{path}.tag", obj.tag))
            else:
                pending.extend((f"{path}.{name}", part) for name, part in _parts(obj))
    return found


def _autograd(tensor):
    try:
        return tensor.requires_grad, tensor.is_leaf, tensor.is_inference()
    except RuntimeError:  # a piece from `unbind` whose base was written since
        return "stale", "view"


def _is_lazy(obj):
    """A traced iterator of `itertools` has another class, so it is compared only by its items."""
    return type(obj).__module__.endswith("itertools") or type(obj) is types.GeneratorType


def _parts(obj):
    if isinstance(obj, _NAMED) or _is_lazy(obj):
        return []
    if isinstance(obj, type):
        names = [name for name in ("level", "extra", "row", "shared") if name in vars(obj)]
        return [("name", obj.__name__), *((name, vars(obj)[name]) for name in names)]
    if isinstance(obj, dict):
        return enumerate(obj.items())
    if isinstance(obj, collections.abc.ValuesView):
        return enumerate(obj)
    if isinstance(obj, (set, frozenset)):
        return enumerate(sorted(obj, key=repr))
    if isinstance(obj, (list, tuple, collections.deque)):
        return [*enumerate(obj), ("maxlen", getattr(obj, "maxlen", None))]
    if isinstance(obj, types.FunctionType):
        cells = obj.__closure__ if obj.__module__ == "world" else None
        return [("name", obj.__name__), ("defaults", obj.__defaults__), ("closure", cells)]
    if isinstance(obj, types.CellType):
        return [("contents", obj.cell_contents)] if obj != types.CellType() else []
    if isinstance(obj, (types.MethodType, types.BuiltinMethodType)):
        return [("name", obj.__name__), ("self", obj.__self__)]
    if isinstance(obj, BaseException):
        return [(name, getattr(obj, name)) for name in ("args", "__cause__", "__context__")]
    if isinstance(obj, (*_ITERATORS, slice, functools.partial)):
        return enumerate(obj.__reduce__()[1:])
    if isinstance(obj, contextvars.ContextVar):
        return [("value", obj.get())]
    if isinstance(obj, torch.nn.Module):
        return [(name, vars(obj).get(name)) for name in _MODULE_STATE]
    slots = getattr(type(obj), "__slots__", ())
    return [
        *((name, getattr(obj, name, "unset")) for name in slots),
        ("vars", getattr(obj, "__dict__", None)),
    ]


def difference(got, want):
    """The first place at which two flattened states differ, or None."""
    for (path, mine), (wanted_path, theirs) in zip(got, want):
        if path != wanted_path or type(mine) is not type(theirs) or not _equal(mine, theirs):
            return f"{path} is {mine!r}, but eagerly {wanted_path} is {theirs!r}"
    return None if len(got) == len(want) else f"{len(got)} parts, but eagerly {len(want)}"


def _equal(mine, theirs):
    if isinstance(mine, torch.Tensor):
        return torch.equal(mine, theirs) or torch.allclose(mine, theirs, 1e-5, 1e-6, True)
    if isinstance(mine, float):
        return repr(mine) == repr(theirs) or (
            mine != 0 and math.isclose(mine, theirs, rel_tol=1e-5)
        )
    return mine == theirs
