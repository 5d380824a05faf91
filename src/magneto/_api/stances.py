"""`magneto.set_stance`."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar, cast

from magneto import _stances
from magneto._api.request import check_flag
from magneto._blocks import Replaced, calling_within
from magneto._config import suggestion
from magneto._marks import control

Target = TypeVar("Target", bound=Callable[..., Any])


class _StanceChange:
    """It has taken effect already, so a decorator first takes it back."""

    def __init__(self, stance: _stances.Stance) -> None:
        self._stance = stance
        self._before: _stances.Stance | None = _stances.set_for_process(stance)  # until first used
        self._open: list[Replaced] = []

    @control
    def __enter__(self) -> None:
        before, self._before = self._before, None
        self._open.append(_stances.begin_for_process(self._stance, before))

    @control
    def __exit__(self, *error: object) -> None:
        _stances.end_for_process(self._open.pop())

    @control
    def __call__(self, fn: Target) -> Target:
        if self._before:
            _stances.set_for_process(self._before)
            self._before = None
        return cast(Target, calling_within(self, fn, "set_stance"))


@control
def set_stance(
    stance: str = "default",
    *,
    skip_guard_eval_unsafe: bool = False,
    force_backend: str | Callable[..., Any] | None = None,
) -> _StanceChange:
    """Sets what all compiled callables do: from now on, in a `with` block or as a decorator.

    Args:
        stance: "default"; "force_eager", which runs them uncompiled; "eager_on_recompile" or
            "fail_on_recompile", for a call that no trace fits; or "eager_then_compile" (also
            "aot_eager_then_compile"), which compiles the second call, once it shows what varies.
        skip_guard_eval_unsafe: Has no effect. Guards always run.
        force_backend: Serves in place of each callable's own backend.
    """
    if stance not in _stances.NAMES:
        remedy = suggestion(str(stance), _stances.NAMES)
        raise ValueError(
            f"There is no stance {stance!r}."
            + (remedy or f" The stances are: {', '.join(_stances.NAMES)}.")
        )
    check_flag("skip_guard_eval_unsafe", skip_guard_eval_unsafe)
    if force_backend is None:
        return _StanceChange(_stances.Stance(stance))
    from magneto._backends import resolve

    return _StanceChange(_stances.Stance(stance, resolve(force_backend)))
