"""`magneto.compile`: chooses the wrapper that suits each kind of callable."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any, TypeVar, overload

from magneto._api.callables import unwrap_callable, wrap_callable, wrap_function
from magneto._api.request import Compilation, Request, check_flag
from magneto._config import config
from magneto._marks import control

Target = TypeVar("Target", bound=Callable[..., Any])


@overload
def compile(
    model: Target,
    *,
    backend: str | Callable[..., Any] = ...,
    mode: str | None = ...,
    options: Mapping[str, Any] | None = ...,
    fullgraph: bool = ...,
    dynamic: bool | None = ...,
    background: bool = ...,
    verify: bool = ...,
    recompile_limit: int | None = ...,
    disable: bool = ...,
) -> Target: ...


@overload
def compile(
    model: None = None,
    *,
    backend: str | Callable[..., Any] = ...,
    mode: str | None = ...,
    options: Mapping[str, Any] | None = ...,
    fullgraph: bool = ...,
    dynamic: bool | None = ...,
    background: bool = ...,
    verify: bool = ...,
    recompile_limit: int | None = ...,
    disable: bool = ...,
) -> Callable[[Target], Target]: ...


@control
def compile(
    model: Any = None,
    *,
    backend: str | Callable[..., Any] = "inductor",
    mode: str | None = None,
    options: Mapping[str, Any] | None = None,
    fullgraph: bool = False,
    dynamic: bool | None = None,
    background: bool = True,
    verify: bool = False,
    recompile_limit: int | None = None,
    disable: bool = False,
) -> Any:
    """Compiles a module, function, method or other callable. Works as a call or a decorator.

    The first call runs for real and is recorded. Later calls replay the compiled recording for
    as long as what it read is unchanged, and record again otherwise.

        model = magneto.compile(model)

        @magneto.compile(fullgraph=True)
        def gelu(x):
            return x * torch.sigmoid(1.702 * x)

    A compiled module shares all its state with the original, which stays uncompiled and is its
    `_orig_mod`. A class with callable instances, such as a module class, is changed in place so
    that calls of its instances are compiled; for any other class, construction is compiled.
    Compiling something that is already compiled replaces its settings in the result.

    Args:
        model: What to compile. Without it, the result is a decorator.
        backend: A name from `list_backends()`, or a `(graph_module, example_inputs) -> callable`.
        mode: A preset of the backend, such as Inductor's "reduce-overhead" or "max-autotune".
        options: Single settings of the backend, by name.
        fullgraph: Raise `GraphBreakError` where the call would need more than one graph.
        dynamic: Whether graphs take tensors of any size: always, never, or (None) as needed.
        background: Whether calls go on while Inductor builds kernels. If False, they wait for it.
        verify: Check each compiled graph against the uncompiled one.
        recompile_limit: How many calls may record at one place, instead of the setting's number.
        disable: Check the arguments, and return the uncompiled callable.
    """
    if model is not None:
        check_callable(model)
    check_flag("disable", disable)
    request = Request(
        backend=backend,
        mode=mode,
        options=options,
        fullgraph=fullgraph,
        dynamic=dynamic,
        background=background,
        verify=verify,
        recompile_limit=recompile_limit,
    )
    decorate = Decorator(None if disable else request)
    return decorate if model is None else decorate(model)


class Decorator:
    """With no request, it gives the uncompiled callable."""

    def __init__(self, request: Request | None, caller: str = "compile") -> None:
        self._request, self._caller = request, caller

    @control
    def __call__(self, model: Target) -> Target:
        check_callable(model, self._caller)
        return _wrap(model, None if config.disable else self._request)  # type: ignore[no-any-return]


def unwrap(model: Any) -> tuple[Any, Compilation | None]:
    """What was passed to `compile`, and its compilation; for anything else, itself and None."""
    from magneto._api.modules import CompiledModule

    if issubclass(type(model), CompiledModule):
        return model._orig_mod, model._magneto_compilation
    if isinstance(model, staticmethod | classmethod):
        function, compilation = unwrap(model.__func__)
        return (type(model)(function) if compilation else model), compilation
    if isinstance(model, type):
        return model, unwrap_callable(vars(model).get("__call__"))[1]
    return unwrap_callable(model)


def check_callable(model: object, caller: str = "compile") -> None:
    if callable(model) or isinstance(model, classmethod):
        return
    hint = ""
    if caller == "optimize":
        hint = " As a decorator it needs brackets: @magneto.optimize()."
    elif isinstance(model, str) and caller == "compile":
        hint = f" To choose a backend, write backend={model!r}."
    elif isinstance(model, property):
        hint = f" Put @magneto.{caller} below @property."
    raise TypeError(
        f"magneto.{caller} takes a module, function, method or other callable, "
        f"not an object of type {type(model).__name__}.{hint}"
    )


def _wrap(model: Any, request: Request | None) -> Any:
    import torch

    from magneto._api.modules import wrap_module
    from magneto._torch.function_marks import without_disable

    model, _ = unwrap(model)
    if request is None:
        return model
    model = without_disable(model)
    if isinstance(model, staticmethod | classmethod):
        return type(model)(_wrap(model.__func__, request))
    if isinstance(model, torch.nn.Module):
        return wrap_module(model, request)
    if isinstance(model, type) and any("__call__" in vars(base) for base in model.__mro__):
        # In place, because the class body's `super(Name, self)` and pickle need the name to
        # go on meaning this very class.
        call, _ = unwrap_callable(model.__call__)
        model.__call__ = wrap_function(call, Compilation(model, request))  # type: ignore[method-assign]
        return model
    return wrap_callable(model, Compilation(model, request))
