"""`magneto.explain`."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from magneto._api import loading
from magneto._api.compiling import check_callable, unwrap
from magneto._api.request import Request
from magneto._marks import control

if TYPE_CHECKING:
    from magneto._api.explanation import Explanation


@control
def explain(fn: Callable[..., Any]) -> Callable[..., Explanation]:
    """`explain(fn)(*args)` makes that call once, and tells how it would be compiled.

    The call has its usual effects. It uses no backend, and neither reads nor changes the traces,
    counts and disk cache of anything compiled. Print the result, or show it in a notebook.
    """
    check_callable(fn, "explain")

    @control
    def explained(*args: Any, **kwargs: Any) -> Explanation:
        from magneto._api.explanation import Explanation
        from magneto._torch.function_marks import without_disable

        if not loading.is_supported():
            raise RuntimeError(loading.why_unsupported())
        target, compilation = unwrap(fn)
        settings = (compilation.request if compilation else Request()).settings()
        rehearsal = loading.runtime().Rehearsal()
        name = rehearsal.run(without_disable(target), args, kwargs, settings)
        return Explanation(name, rehearsal.made)

    return explained
