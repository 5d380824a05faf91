"""Marks that say how compiled code treats a call. In uncompiled code they change nothing."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from types import BuiltinFunctionType, FunctionType, MethodType
from typing import TYPE_CHECKING, Any, TypeVar, overload

from magneto import _marks, _stances
from magneto._api.callables import unwrap_callable
from magneto._api.request import check_flag
from magneto._blocks import named_after

if TYPE_CHECKING:
    import inspect

Target = TypeVar("Target", bound=Callable[..., Any])
Targets = TypeVar("Targets", bound=Callable[..., Any] | list[Any] | tuple[Any, ...])


class _Disabling:
    """A decorator, or a `with` block."""

    def __init__(self, recursive: bool, reason: str | None) -> None:
        self._recursive, self._reason = recursive, reason
        self._block = _stances.ThreadBlock(_stances.compiling_nothing)

    def __call__(self, fn: Target) -> Target:
        return _disabled(fn, self._recursive, self._reason)  # type: ignore[no-any-return]

    def __enter__(self) -> None:
        if not self._recursive:
            raise ValueError(
                "`with magneto.disable()` covers all that the block calls. "
                "For recursive=False, move the block into a function and decorate that."
            )
        _marks.switch_block(self._block.__enter__, self._reason)

    def __exit__(self, *error: object) -> None:
        _marks.switch_block(self._block.__exit__, self._reason)


@overload
def disable(fn: Target, recursive: bool = ..., *, reason: str | None = ...) -> Target: ...
@overload
def disable(fn: None = None, recursive: bool = ..., *, reason: str | None = ...) -> _Disabling: ...
def disable(fn: Any = None, recursive: bool = True, *, reason: str | None = None) -> Any:
    """Keeps a callable, or a `with` block, from being compiled.

    A function gets a wrapper. A class or a module is marked in place, and returned.

    Args:
        fn: What to disable. Without it, the result is a decorator and a context manager.
        recursive: If False, the functions and modules that `fn` calls are still traced.
        reason: Shown wherever the break is reported.
    """
    check_flag("recursive", recursive)
    if reason is not None and not isinstance(reason, str):
        raise TypeError(f"reason must be a string or None, not {reason!r}.")
    return _Disabling(recursive, reason) if fn is None else _disabled(fn, recursive, reason)


def _disabled(fn: Any, recursive: bool, reason: str | None) -> Any:
    if isinstance(fn, (staticmethod, classmethod)):
        return type(fn)(_disabled(fn.__func__, recursive, reason))
    _check_callable("disable", fn)
    if isinstance(fn, type):
        return _disabled_class(fn, recursive, reason)
    if _is_module(fn):
        from magneto._api.compiling import unwrap

        module = unwrap(fn)[0]
        vars(module)[_marks.DISABLED_MODULE] = recursive, reason
        return module
    fn = unwrap_callable(fn)[0]
    return named_after(fn, _marks.disabling(fn, reason) if recursive else _marks.skipping(fn))


def _disabled_class(cls: type, recursive: bool, reason: str | None) -> type:
    names = [
        name
        for name in ("__init__", "__call__")
        if any(name in vars(base) for base in cls.__mro__[:-1])
    ]
    try:
        for name in names:
            method = vars(cls).get(name) or _inherited(cls, name)
            setattr(cls, name, _disabled(method, recursive, reason))
    except TypeError as error:
        raise TypeError(
            f"magneto.disable cannot change the class {cls.__name__}. "
            "Disable a function that uses it instead."
        ) from error
    return cls


def _inherited(cls: Any, name: str) -> Callable[..., Any]:
    """In a subclass, the next method may be another base's."""

    @functools.wraps(getattr(cls, name))
    def method(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        return getattr(super(cls, self), name)(*args, **kwargs)

    method.__qualname__ = f"{cls.__qualname__}.{name}"  # which a break is reported under
    return method


@overload
def skip(fn: Target) -> Target: ...
@overload
def skip(fn: None = None) -> Callable[[Target], Target]: ...
def skip(fn: Any = None) -> Any:
    """Keeps the function's own tensor operations out of graphs. What it calls is still traced.

    Unlike `disable(fn, recursive=False)`, it marks `fn` itself and returns it.
    """
    if fn is None:
        return skip
    fn = unwrap_callable(fn)[0]
    _marks.mark(_markable("skip", fn), _marks.SKIPPED)
    return fn


def assume_constant_result(fn: Target) -> Target:
    """Has a recording call the function once, and keep its result for the replays.

    It is called again for other numbers, strings or objects among its arguments, and never for
    other values in a tensor.
    """
    _marks.mark(_markable("assume_constant_result", fn), _marks.CONSTANT)
    return fn


def allow_in_graph(fn: Targets) -> Targets:
    """Makes each call of the function one node of the graph, for the backend to trace.

    What it does must follow from its arguments alone: nothing that it reads is guarded.
    It takes a list or tuple of functions too, and then returns a list.
    """
    return _mark_each("allow_in_graph", fn, _marks.ALLOWED)  # type: ignore[no-any-return]


def disallow_in_graph(fn: Targets) -> Targets:
    """Makes each call of the function or torch operator a graph break.

    It takes a list or tuple of them too, and then returns a list.
    """
    return _mark_each("disallow_in_graph", fn, _marks.DISALLOWED)  # type: ignore[no-any-return]


def _mark_each(mark: str, given: Any, kind: str) -> Any:
    is_many = isinstance(given, (list, tuple))
    for target in [_markable(mark, each) for each in (given if is_many else [given])]:
        _marks.mark(target, kind)
    return list(given) if is_many else given


def substitute_in_graph(
    original_fn: Target,
    *,
    can_constant_fold_through: bool = False,
    skip_signature_check: bool = False,
) -> Callable[[Callable[..., Any]], Target]:
    """A decorator for a Python function that is traced in place of `original_fn`.

    What the decorator returns calls the original in uncompiled code.

    Args:
        original_fn: Usually a C function, whose call would be a graph break.
        can_constant_fold_through: For constant arguments, a recording calls the original instead,
            and keeps its result.
        skip_signature_check: Accept a substitute whose parameters differ from the original's.
    """
    original = _markable("substitute_in_graph", original_fn)
    check_flag("can_constant_fold_through", can_constant_fold_through)
    check_flag("skip_signature_check", skip_signature_check)

    def register(substitute: Callable[..., Any]) -> Any:
        if type(substitute) is not FunctionType or substitute is original:
            raise TypeError(
                f"The substitute for {_name(original)} must be another Python function, "
                f"not {substitute!r}."
            )
        if not skip_signature_check:
            _check_signatures(original, substitute)
        if (known := _marks.table.get(id(original))) and known.substitute:
            raise ValueError(
                f"{_name(original)} already has a substitute, {_name(known.substitute)}. "
                "Register only one."
            )

        @functools.wraps(substitute)
        def substituted(*args: Any, **kwargs: Any) -> Any:
            return original(*args, **kwargs)

        kind = _marks.FOLDED if can_constant_fold_through else _marks.SUBSTITUTED
        _marks.mark(original, kind, substitute)
        return substituted

    return register


def _check_signatures(original: Any, substitute: FunctionType) -> None:
    import inspect

    try:
        signatures = inspect.signature(original), inspect.signature(substitute)
    except (TypeError, ValueError):  # many C functions have none
        return
    wanted, given = map(_named_parameters, signatures)
    if wanted is not None and given is not None and wanted != given:
        raise TypeError(
            f"Signature mismatch: {_name(original)} takes {signatures[0]}, and its substitute "
            f"takes {signatures[1]}. Give it the same names and defaults, "
            "or pass skip_signature_check=True."
        )


def _named_parameters(signature: inspect.Signature) -> Any:
    """None for `(*args, **kwargs)`, which fits any other."""
    every = signature.parameters.values()
    named = [each for each in every if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)]
    if every and not named:
        return None
    positional = [each.name for each in named if each.kind is not each.KEYWORD_ONLY]
    # As text, since `==` is no help with a default that is a tensor or nan.
    return positional, {each.name: repr(each.default) for each in named}


def _markable(mark: str, fn: Any) -> Any:
    """The object that compiled code will call."""
    if isinstance(fn, (staticmethod, classmethod)):
        fn = fn.__func__
    _check_callable(mark, fn)
    if _is_module(fn):
        raise TypeError(
            f"magneto.{mark} takes a function, not a module. "
            "Mark the forward of its class, or use magneto.disable."
        )
    if _is_bound(fn):
        raise TypeError(
            f"magneto.{mark} cannot mark the bound method {_name(fn)}, which is made anew on each "
            "use. Mark the function in its class."
        )
    if getattr(getattr(fn, "__objclass__", None), "__module__", None) == "builtins":
        raise TypeError(
            f"magneto.{mark} cannot mark {_name(fn)}, a method of a built-in type. "
            "Mark a function that calls it."
        )
    return fn


def _is_bound(fn: Any) -> bool:
    if type(fn) is BuiltinFunctionType:
        again = getattr(fn.__self__, fn.__name__, None)
        return again is not fn and again == fn
    return type(fn) is MethodType


def _check_callable(mark: str, fn: object) -> None:
    if not callable(fn):
        hint = f" Put @magneto.{mark} below @property." if isinstance(fn, property) else ""
        raise TypeError(
            f"magneto.{mark} takes a callable, not an object of type {type(fn).__name__}.{hint}"
        )


def _is_module(fn: object) -> bool:
    return "torch.nn" in sys.modules and isinstance(fn, sys.modules["torch.nn"].Module)


def _name(fn: Any) -> str:
    return str(getattr(fn, "__qualname__", fn))
