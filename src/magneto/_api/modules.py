"""The compiled module: a second face of the original, with the very same `__dict__`.

Its type is a subclass of the original's, so inherited methods such as `generate` run with the
compiled module as `self` and reach the compiled `__call__` and `forward`. Those two hand the
*original* to the runtime, so hooks run once and traces never mention this type. The original
holds no reference back, and dropping both frees the weights at once.
"""

from __future__ import annotations

import abc
import contextlib
import copy
import functools
import weakref
from collections.abc import Callable
from types import MemberDescriptorType, MethodType
from typing import Any, SupportsIndex

import torch
from torch.nn import Module

from magneto._api.callables import unwrap_callable, wrap_function
from magneto._api.entry_points import entry_points_of
from magneto._api.request import Compilation, Request
from magneto._api.stored import reduce_compiled
from magneto._intrinsics import is_compiling, is_under_dynamo
from magneto._torch import symbolic_tracing

_USUAL_CALL = Module.__call__
_OWN_SLOTS = ("_orig_mod", "_magneto_compilation", "_magneto_forward")

# Methods that would leave a mark of `self` or of `type(self)` in the shared state.
_RUN_ON_ORIGINAL = (
    (Module, "register_load_state_dict_pre_hook"),
    (Module, "compile"),
    (torch.fx.GraphModule, "recompile"),
)

# Weak in the values, since a class can own weights (parametrize makes one for each module).
# A value keeps its base alive, so an id is not reused while its entry lasts.
_compiled_types: weakref.WeakValueDictionary[int, type] = weakref.WeakValueDictionary()

_set_type = vars(object)["__class__"].__set__


def wrap_module(original: Module, request: Request) -> Any:
    compiled: Any = object.__new__(_compiled_type(type(original)))
    object.__setattr__(compiled, "__dict__", original.__dict__)
    object.__setattr__(compiled, "_orig_mod", original)
    object.__setattr__(compiled, "_magneto_compilation", Compilation(original, request))
    object.__setattr__(compiled, "_magneto_forward", (None, None))
    return compiled


class _Forward:
    """`forward`, compiled. A data descriptor, so that an override in `__dict__` cannot hide it."""

    def __get__(self, module: Any, owner: Any = None) -> Any:
        if module is None:
            return owner._magneto_base.forward
        forward = module._orig_mod.forward
        if is_compiling():
            if is_under_dynamo() and "forward" not in module.__dict__:
                return functools.partial(module._magneto_base.forward, module)
            return forward
        # Bound to today's forward, so that `m.forward = wrap(m.forward)` does not recurse.
        function = forward.__func__ if type(forward) is MethodType else forward
        known, compiled = module._magneto_forward
        if known is not function:
            compiled = wrap_function(unwrap_callable(function)[0], module._magneto_compilation)
            object.__setattr__(module, "_magneto_forward", (function, compiled))
        return MethodType(compiled, forward.__self__) if type(forward) is MethodType else compiled

    def __set__(self, module: Any, forward: Any) -> None:
        module._orig_mod.forward = forward


class CompiledModule:
    """The first base of every compiled module's type; the second is the original's type."""

    # No `__slots__`: with `__weakref__` laid out here, the compiled types are interchangeable.
    _orig_mod: Module
    _magneto_compilation: Compilation
    _magneto_base: type

    forward = _Forward()

    def __init_subclass__(cls) -> None:
        """Ends the chain, so that registries of a user's subclasses never hear of ours."""

    def __new__(cls, /, *args: Any, **kwargs: Any) -> Any:
        """`type(compiled)(...)` and classmethods build plain modules."""
        return cls._magneto_base(*args, **kwargs)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        # Other tracers name a module by the path to it, which must not lead through `_orig_mod`.
        if is_compiling():
            if is_under_dynamo():
                return self._magneto_base.__call__(self, *args, **kwargs)
            return self._orig_mod(*args, **kwargs)
        if Module.__call__ is not _USUAL_CALL and symbolic_tracing.is_under_way():
            return self._magneto_base.__call__(self, *args, **kwargs)
        original = self._orig_mod
        result = self._magneto_compilation.call(original, args, kwargs)
        if type(original) is not self._magneto_base:
            _follow_original(self)
        return result

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """The original's, because code that edits or swaps `m.__class__` means that one."""
        if not is_compiling():
            _follow_original(self)
        return type(self._orig_mod)

    def __getattr__(self, name: str) -> Any:
        if is_compiling():
            if is_under_dynamo():
                for table in (self._parameters, self._buffers, self._modules):
                    if name in table:
                        return table[name]
            return getattr(self._orig_mod, name)
        if type(self._orig_mod) is not self._magneto_base:
            _follow_original(self)
        return getattr(self._orig_mod, name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in _OWN_SLOTS:
            raise AttributeError(
                f"{name} of a compiled module is read-only. Compile the other module instead."
            )
        if name == "forward":
            # Putting a saved `compiled.forward` back must leave the original uncompiled.
            plain, compilation = unwrap_callable(value)
            if compilation is self._magneto_compilation:
                value = plain
        setattr(self._orig_mod, name, value)
        if name in ("__class__", "__dict__"):
            _follow_original(self)

    def __delattr__(self, name: str) -> None:
        delattr(self._orig_mod, name)

    def __reduce_ex__(self, protocol: SupportsIndex) -> tuple[Any, ...]:
        return self.__reduce__()

    def __reduce__(self) -> tuple[Any, ...]:
        return reduce_compiled(self._orig_mod, self._magneto_compilation.request)

    def __copy__(self) -> Any:
        return wrap_module(copy.copy(self._orig_mod), self._magneto_compilation.request)

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        original = copy.deepcopy(self._orig_mod, memo)
        if id(self) in memo:  # the module's state refers to the compiled module
            _follow_original(memo[id(self)])
            return memo[id(self)]
        return wrap_module(original, self._magneto_compilation.request)

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, /, *rest: Any) -> Any:
        """Also takes the keys of torch's compiled module. `state` is torch's copy of the user's."""
        theirs = f"{prefix}_orig_mod."
        if "_orig_mod" not in self._modules:
            for key in [key for key in state if key.startswith(theirs)]:
                if (own := prefix + key.removeprefix(theirs)) not in state:
                    state[own] = state.pop(key)
        return self._orig_mod._load_from_state_dict(state, prefix, *rest)

    def _replicate_for_data_parallel(self) -> Any:
        replica = self._orig_mod._replicate_for_data_parallel()
        return wrap_module(replica, self._magneto_compilation.request)


def _follow_original(compiled: CompiledModule) -> None:
    """Catches up with an original whose class has changed, as lazy and parametrized ones do."""
    original = compiled._orig_mod
    if type(original) is not compiled._magneto_base:
        # Python refuses if the classes have slots of their own; `__getattr__` covers for that.
        with contextlib.suppress(TypeError):
            _set_type(compiled, _compiled_type(type(original)))
    if compiled.__dict__ is not original.__dict__:
        object.__setattr__(compiled, "__dict__", original.__dict__)


def _compiled_type(base: type) -> type:
    known = _compiled_types.get(id(base))
    if known is not None:
        return known
    namespace: dict[str, Any] = {
        "__slots__": _OWN_SLOTS,
        "__module__": getattr(base, "__module__", None),  # a class made by `exec` may have none
        "__qualname__": base.__qualname__,
        "__doc__": base.__doc__,
        "_magneto_base": base,
        **entry_points_of(base),
    }
    for owner in base.__mro__[:-1]:
        for name, member in vars(owner).items():
            if isinstance(member, MemberDescriptorType):  # a slot, so not in the shared dict
                namespace[name] = _read_from_original(name)
    for owner, name in _RUN_ON_ORIGINAL:
        if issubclass(base, owner):
            namespace[name] = _read_from_original(name)
    if hasattr(base, "__del__"):
        namespace["__del__"] = _leave_cleanup_to_original
    # Not `metaclass(...)`: a user's metaclass may register or rewrite the classes that it makes.
    metaclass = type(base)
    create: Callable[..., type] = (
        abc.ABCMeta.__new__ if issubclass(metaclass, abc.ABCMeta) else type.__new__
    )
    created = create(metaclass, base.__name__, (CompiledModule, base), namespace)
    return _compiled_types.setdefault(id(base), created)


def _read_from_original(name: str) -> property:
    return property(lambda compiled: getattr(compiled._orig_mod, name))


def _leave_cleanup_to_original(compiled: CompiledModule) -> None:
    pass
