"""A call of a module under `fully_shard`, as its hooks before and its hooks after `forward`."""

from __future__ import annotations

from typing import Any

from magneto._torch import modules


def run_hooks_before(module: Any, args: Any, kwargs: Any) -> tuple[Any, Any] | None:
    """The arguments for `forward`. None, with nothing run, if the call involves more than that."""
    if (
        module._backward_hooks
        or module._backward_pre_hooks
        or module._forward_hooks_always_called
        or module._compiled_call_impl is not None
        or getattr(module._call_impl, "__func__", None) is not modules.CALL_IMPL
        or not modules.has_no_global_hooks()
    ):
        return None
    for key, hook in list(module._forward_pre_hooks.items()):
        if key not in module._forward_pre_hooks_with_kwargs:
            if (changed := hook(module, args)) is not None:
                args = changed if isinstance(changed, tuple) else (changed,)
        elif (changed := hook(module, args, kwargs)) is not None:
            if not isinstance(changed, tuple) or len(changed) != 2:
                raise RuntimeError(
                    f"A forward pre-hook with kwargs gave {changed}. Return (args, kwargs) or None."
                )
            args, kwargs = changed
    return args, kwargs


def run_hooks_after(module: Any, args: Any, kwargs: Any, result: Any) -> Any:
    for key, hook in list(module._forward_hooks.items()):
        given = (args, kwargs) if key in module._forward_hooks_with_kwargs else (args,)
        if (changed := hook(module, *given, result)) is not None:
            result = changed
    return result


def call_as_usual(module: Any, /, *args: Any, **kwargs: Any) -> Any:
    return modules.CALL(module, *args, **kwargs)
