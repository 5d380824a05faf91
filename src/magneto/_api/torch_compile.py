"""What torch's functions do once Magneto is installed. Each is given the one that it replaces."""

from __future__ import annotations

import sys
from collections.abc import Callable, Mapping
from typing import Any

from magneto._api.compiling import compile
from magneto._api.control import reset
from magneto._api.stances import set_stance
from magneto._intrinsics import is_compiling
from magneto._torch import dynamo_settings

_DYNAMO_OPTIONS = ("guard_filter_fn", "use_aoti")  # no backend hears of these


def _compile(original: Callable[..., Any], model: Any = None, **arguments: Any) -> Any:
    import torch

    if dynamo_settings.is_for_eager_operator(model, arguments):
        return original(model, **arguments)
    if is_compiling() or torch.compiler.is_dynamo_compiling():  # the caller's trace takes it in
        return _unchanged if model is None else model
    _check_names(original, arguments)
    return compile(model, **_translated(arguments))


def _unchanged(model: Any) -> Any:
    return model


def _check_names(original: Callable[..., Any], arguments: Mapping[str, Any]) -> None:
    """Each release of torch has its own set."""
    import inspect

    try:
        inspect.signature(original).bind_partial(**arguments)
    except TypeError as error:
        raise TypeError(f"torch.compile() {error}") from None


def _translated(arguments: Mapping[str, Any]) -> dict[str, Any]:
    """The arguments that are left out only steer Dynamo, and change no result."""
    backend, mode, options, dynamic = map(arguments.get, ("backend", "mode", "options", "dynamic"))
    if backend is None:
        backend = dynamo_settings.default_backend()
    if backend in ("eager", "aot_eager"):  # in torch, they take any mode and any options
        mode = options = None
    elif isinstance(options, Mapping):
        options = {name: value for name, value in options.items() if name not in _DYNAMO_OPTIONS}
    return {
        "backend": backend,
        "mode": mode,
        "options": options,
        "fullgraph": bool(arguments.get("fullgraph")),
        "dynamic": None if dynamic is None else bool(dynamic),
        "recompile_limit": arguments.get("recompile_limit"),
        "disable": bool(arguments.get("disable")) or dynamo_settings.is_disabled(),
    }


def _reset(original: Callable[[], None]) -> None:
    """With Dynamo loaded, the original calls `torch._dynamo.reset`, which is served too."""
    if "torch._dynamo" in sys.modules:
        original()
    else:
        reset()


def _reset_dynamo(original: Callable[[], None]) -> None:
    original()
    reset()


def _set_stance(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Dynamo keeps its own, since the eager form of `cond` needs it to compile."""
    return set_stance(*args, **kwargs)


# By module and name. `Module.compile` and `torch.compiler.compile` call `torch.compile`.
SERVED: dict[str, dict[str, Callable[..., Any]]] = {
    "torch": {"compile": _compile},
    "torch.compiler": {"reset": _reset, "set_stance": _set_stance},
    "torch._dynamo": {"reset": _reset_dynamo, "set_stance": _set_stance},
}
