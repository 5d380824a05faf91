"""Compiled functions, methods and other callables that are not modules.

Compiled code that calls one of these interprets it, so each starts by stepping aside in the
plainest Python. None keeps its state in `__dict__`, which `functools.wraps` would copy into a
user's own wrapper.
"""

from __future__ import annotations

import copy
import functools
import sys
from collections.abc import Callable
from types import FunctionType, MethodType
from typing import Any, SupportsIndex

from magneto._api.request import Compilation
from magneto._api.stored import reduce_compiled
from magneto._intrinsics import is_compiling


def wrap_callable(fn: Callable[..., Any], compilation: Compilation) -> Callable[..., Any]:
    if type(fn) is MethodType:
        return MethodType(wrap_function(fn.__func__, compilation), fn.__self__)
    if type(fn) is FunctionType:
        # Pickle finds a real function by name alone, and this name leads to the uncompiled one.
        if _is_module_attribute(fn):
            return CompiledFunction(fn, compilation)
        return wrap_function(fn, compilation)
    if isinstance(fn, type):
        return CompiledConstructor(fn, compilation)
    return CompiledCallable(fn, compilation)


def unwrap_callable(fn: Any) -> tuple[Any, Compilation | None]:
    """The uncompiled callable and its compilation; for anything not compiled, itself and None."""
    if type(fn) is MethodType:
        function, compilation = unwrap_callable(fn.__func__)
        return (MethodType(function, fn.__self__) if compilation else fn), compilation
    if type(fn) is FunctionType and fn.__code__ in wrap_function.__code__.co_consts:
        cells = dict(zip(fn.__code__.co_freevars, fn.__closure__ or (), strict=True))
        return cells["fn"].cell_contents, cells["compilation"].cell_contents
    if issubclass(type(fn), CompiledCallable):
        return fn._magneto_target, fn._magneto_compilation
    return fn, None


def wrap_function(fn: Callable[..., Any], compilation: Compilation) -> Callable[..., Any]:
    @functools.wraps(fn)
    def compiled(*args: Any, **kwargs: Any) -> Any:
        if is_compiling():
            return fn(*args, **kwargs)
        return compilation.call(fn, args, kwargs)

    return compiled


def _is_module_attribute(fn: Any) -> bool:
    module = sys.modules.get(fn.__module__)
    return getattr(module, "__dict__", {}).get(fn.__qualname__) is fn


class CompiledCallable:
    """A compiled callable object. Attribute reads and writes reach the original."""

    __slots__ = ("__dict__", "__weakref__", "_magneto_compilation", "_magneto_target")

    def __init__(self, target: Callable[..., Any], compilation: Compilation) -> None:
        object.__setattr__(self, "_magneto_target", target)
        object.__setattr__(self, "_magneto_compilation", compilation)
        names = [name for name in functools.WRAPPER_ASSIGNMENTS if hasattr(target, name)]
        vars(self).update({name: getattr(target, name) for name in names}, __wrapped__=target)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if is_compiling():
            return self._magneto_target(*args, **kwargs)
        return self._magneto_compilation.call(self._magneto_target, args, kwargs)

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        """In a class body, binds as the original would."""
        target = self._magneto_target
        if not hasattr(type(target), "__get__"):
            return self
        bound = type(target).__get__(target, instance, owner)
        if is_compiling():
            return bound
        if bound is target:
            return self
        if type(bound) is MethodType and bound.__func__ is target:
            return MethodType(self, bound.__self__)
        return wrap_callable(bound, self._magneto_compilation)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._magneto_target, name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in vars(self):
            vars(self)[name] = value
        else:
            setattr(self._magneto_target, name, value)

    def __delattr__(self, name: str) -> None:
        delattr(self._magneto_target, name)

    def __repr__(self) -> str:
        return f"<compiled {self._magneto_target!r}>"

    def __reduce_ex__(self, protocol: SupportsIndex) -> str | tuple[Any, ...]:
        if hasattr(self, "__qualname__") and _is_module_attribute(self):
            return str(self.__qualname__)
        return reduce_compiled(self._magneto_target, self._magneto_compilation.request)

    def __copy__(self) -> Any:
        return self._magneto_around(copy.copy(self._magneto_target))

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        target = copy.deepcopy(self._magneto_target, memo)
        return memo[id(self)] if id(self) in memo else self._magneto_around(target)

    def _magneto_around(self, target: Any) -> Any:
        if target is self._magneto_target:
            return self
        return type(self)(target, Compilation(target, self._magneto_compilation.request))


class CompiledFunction(CompiledCallable):
    """A compiled module-level function: a function to `inspect`, that pickles under any name."""

    __slots__ = ()

    def __init__(self, target: Callable[..., Any], compilation: Compilation) -> None:
        super().__init__(target, compilation)
        vars(self).update(vars(target), __wrapped__=target)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return FunctionType

    def __setattr__(self, name: str, value: Any) -> None:
        vars(self)[name] = value

    def __delattr__(self, name: str) -> None:
        object.__delattr__(self, name)


class CompiledConstructor(CompiledCallable):
    """A class whose construction is compiled. It serves in `isinstance` and as a base."""

    __slots__ = ()

    def __instancecheck__(self, instance: object) -> bool:
        return isinstance(instance, self._magneto_target)

    def __subclasscheck__(self, subclass: type) -> bool:
        return issubclass(subclass, self._magneto_target)

    def __mro_entries__(self, bases: tuple[Any, ...]) -> tuple[type]:
        return (self._magneto_target,)
