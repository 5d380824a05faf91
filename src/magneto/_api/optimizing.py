"""`compile` under the names that Dynamo gives it, and running with no new traces."""

from __future__ import annotations

from collections.abc import Callable
from types import CodeType
from typing import Any, NamedTuple, NoReturn, TypeVar, overload

from magneto import _stances
from magneto._api.compiling import Decorator, unwrap
from magneto._api.request import Request, check_flag
from magneto._marks import control

Target = TypeVar("Target", bound=Callable[..., Any])


class GuardFail(NamedTuple):
    reason: str
    orig_code: CodeType | None


class _Optimizer(Decorator):
    def __enter__(self) -> NoReturn:
        raise RuntimeError(
            "magneto.optimize(...) cannot be used in a `with` block, since it compiles functions. "
            "Put the block in a function, and decorate that with @magneto.optimize(...)."
        )

    def __exit__(self, *error: object) -> None:
        """Never reached, but `with` asks for it first."""


@control
def optimize(
    backend: str | Callable[..., Any] = "inductor",
    *,
    nopython: bool = False,
    guard_export_fn: Callable[[list[Any]], object] | None = None,
    guard_fail_fn: Callable[[GuardFail], object] | None = None,
    disable: bool = False,
    dynamic: bool | None = None,
) -> _Optimizer:
    """A decorator that compiles, as `compile` does. `nopython` is its `fullgraph`.

    Args:
        guard_export_fn: Is given the guards of each new trace, as a list of strings.
        guard_fail_fn: Is told of each recompile: its `reason`, and the function's `orig_code`.
    """
    check_flag("nopython", nopython)
    check_flag("disable", disable)
    for name, callback in (("guard_export_fn", guard_export_fn), ("guard_fail_fn", guard_fail_fn)):
        if callback is not None and not callable(callback):
            raise TypeError(f"{name} must be a function or None, not {callback!r}.")

    def watch(record: Any, trace: Any) -> None:
        if guard_fail_fn and record.recompile:
            guard_fail_fn(GuardFail(record.recompile, trace.code))
        if guard_export_fn:
            guard_export_fn(list(trace.guards))

    request = Request(backend=backend, fullgraph=nopython, dynamic=dynamic)
    request.watcher = watch if guard_export_fn or guard_fail_fn else None
    return _Optimizer(None if disable else request, "optimize")


def optimize_assert(
    backend: str | Callable[..., Any] = "inductor", *, dynamic: bool | None = None
) -> _Optimizer:
    """`optimize` with `nopython=True`: a graph break raises `GraphBreakError`."""
    return optimize(backend, nopython=True, dynamic=dynamic)


class _RunOnly:
    def __init__(self) -> None:
        self._block = _stances.ThreadBlock(_stances.recording_nothing)

    @control
    def __call__(self, fn: Target) -> Target:
        _, compilation = unwrap(fn)
        request = Request(**compilation.request.arguments if compilation else {"backend": "eager"})
        request.may_record = False
        return Decorator(request, "run")(fn)

    @control
    def __enter__(self) -> None:
        self._block.__enter__()

    @control
    def __exit__(self, *error: object) -> None:
        self._block.__exit__()


@overload
def run(fn: None = None) -> _RunOnly: ...
@overload
def run(fn: Target) -> Target: ...
def run(fn: Any = None) -> Any:
    """Uses the traces that there are, and records none: a call that fits none runs uncompiled.

    `fn` is a result of `compile`, or a callable that was passed to it. Without it, the result is
    a decorator, or a `with` block that holds for every compiled callable in this thread.
    """
    return _RunOnly() if fn is None else _RunOnly()(fn)
