"""The arguments of one `compile` call, checked, and what they become once given a target."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import partial
from typing import TYPE_CHECKING, Any

from magneto._api import loading
from magneto._config import SETTINGS, config

if TYPE_CHECKING:
    from magneto._runtime import Dispatcher


def check_flag(name: str, value: object, *, optional: bool = False) -> None:
    if not (isinstance(value, bool) or (optional and value is None)):
        choices = "True, False or None" if optional else "True or False"
        raise TypeError(f"{name} must be {choices}, not {value!r}.")


class Request:
    """Checked settings. `arguments` keeps them as the user gave them, which is how they pickle."""

    __slots__ = ("arguments", "backend", "may_record", "watcher")

    def __init__(
        self,
        *,
        backend: str | Callable[..., Any] = "inductor",
        mode: str | None = None,
        options: Mapping[str, Any] | None = None,
        fullgraph: bool = False,
        dynamic: bool | None = None,
        background: bool = True,
        verify: bool = False,
        recompile_limit: int | None = None,
    ) -> None:
        from magneto import _backends

        check_flag("fullgraph", fullgraph)
        check_flag("dynamic", dynamic, optional=True)
        check_flag("background", background)
        check_flag("verify", verify)
        if recompile_limit is not None:
            SETTINGS["recompile_limit"].checked(recompile_limit, "recompile_limit")
        if options is not None and not isinstance(options, Mapping):
            raise TypeError(f"options must be a dict or None, not {options!r}.")
        own_options = None if options is None else dict(options)
        self.backend = _backends.resolve(backend, mode, own_options, background)
        self.arguments: dict[str, Any] = {
            "backend": backend,
            "mode": mode,
            "options": own_options,
            "fullgraph": fullgraph,
            "dynamic": dynamic,
            "background": background,
            "verify": verify,
            "recompile_limit": recompile_limit,
        }
        self.may_record = True
        self.watcher: Callable[[Any, Any], None] | None = None  # a pickle leaves it out

    def settings(self) -> Any:
        return loading.runtime().Settings(
            backend=self.backend,
            fullgraph=self.arguments["fullgraph"],
            dynamic=self.arguments["dynamic"],
            verify=self.arguments["verify"] or config.verify,
        )


class Compilation:
    """A request applied to a target, which it does not keep."""

    __slots__ = ("call", "dispatcher", "request")

    def __init__(self, target: object, request: Request) -> None:
        loading.warn_of_set_up()
        runtime = loading.runtime()
        kind = runtime.Dispatcher if request.may_record else runtime.Borrower
        self.request = request
        own = request.watcher, request.arguments["recompile_limit"]
        self.dispatcher: Dispatcher = kind(target, request.settings(), *own)
        self.call: Callable[..., Any] = self.dispatcher.call
        if context := getattr(request.backend.compiler, "backend_ctx_ctor", None):
            self.call = partial(_call_within, context, self.call)


def _call_within(context: Callable[[], Any], call: Callable[..., Any], *operands: Any) -> Any:
    with context():
        return call(*operands)
