"""Faster ways to check the two commonest kinds of guard. Each falls back on the plain way."""

from __future__ import annotations

import ctypes
import functools
import itertools
import types
import weakref
from collections.abc import Callable
from typing import Any

from magneto._torch import tensors
from magneto._trace.checks import ABSENT, inherited

_VERSION_OFFSET = 48 * ctypes.sizeof(ctypes.c_void_p)  # of `tp_version_tag` in a type object
_LASTING = (types.MethodDescriptorType, types.WrapperDescriptorType)


def _version_of(cls: type) -> ctypes.c_uint:
    """CPython zeroes it when the class or a base changes, and never gives a number out twice."""
    return ctypes.c_uint.from_address(id(cls) + _VERSION_OFFSET)


def _ask_for_version(cls: type) -> None:
    try:  # noqa: SIM105
        type.__getattribute__(cls, " ")
    except AttributeError:
        pass


def _versions_work() -> bool:
    class Base:
        pass

    class Derived(Base):
        pass

    version = _version_of(Derived)
    _ask_for_version(Derived)
    before = version.value
    Base.changed = True  # type: ignore[attr-defined]
    zeroed = version.value == 0
    _ask_for_version(Derived)
    return zeroed and 0 < before < version.value


VERSIONS_WORK = _versions_work()


class ClassLookups:
    """Gives a getter for each of some `inherited` lookups. Call it only while the class lives."""

    def __init__(self, ref: weakref.ref[type]) -> None:
        self.names: list[str] = []
        self._ref = ref
        self._version = _version_of(ref())  # type: ignore[arg-type]
        self._known: tuple[int, tuple[Callable[[], Any], ...]] = (-1, ())

    def getters(self) -> tuple[Callable[[], Any], ...]:
        version, getters = self._known
        if version == self._version.value:
            return getters
        cls: Any = self._ref()
        _ask_for_version(cls)
        version = self._version.value
        getters = tuple(self._getter(name, inherited(cls, name)) for name in self.names)
        self._known = version or -1, getters
        return getters

    def _getter(self, name: str, found: Any) -> Callable[[], Any]:
        """It keeps nothing of the user's alive."""
        if found is ABSENT or found is None or type(found) in _LASTING:
            return itertools.repeat(found).__next__
        if type(found) is types.FunctionType:
            return weakref.ref(found)
        return functools.partial(_look_up, self._ref, name)


def _look_up(ref: Callable[[], Any], name: str) -> Any:
    return inherited(ref(), name)


class ManyTensors:
    """Checks tensors of fixed sizes in one call to torch, by the last ones that matched."""

    def __init__(self, specs: list[tensors.TensorSpec]) -> None:
        self._specs = specs
        self._like_last: Callable[..., bool] | None = None

    def match(self, *found: Any) -> bool:
        if self._like_last is not None and self._like_last(*found):
            return True
        if not all(spec.matches(tensor) for spec, tensor in zip(self._specs, found, strict=True)):
            return False
        self._like_last = tensors.checker_of_like(found)
        return True
