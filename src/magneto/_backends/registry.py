"""Backends by name: ours, the user's, and those registered with PyTorch."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

from torch.fx import GraphModule

from magneto._backends.attempt import Compiled, Compiler
from magneto._backends.torch_compilers import AotEager, Inductor, TorchCompiler
from magneto._torch.backend_registry import find_registered, is_aot_compiler, registered_names


def eager(gm: GraphModule, example_inputs: Sequence[Any], **kwargs: Any) -> Compiled:
    return gm.forward


_backends: dict[str, Compiler] = {"eager": eager, "aot_eager": AotEager(), "inductor": Inductor()}


def register_backend(
    compiler_fn: Compiler | None = None, name: str | None = None, tags: Sequence[str] = ()
) -> Any:
    """Gives a `(gm, example_inputs) -> callable` a name. Use it as a call or as a decorator.

    `tags` is accepted for the sake of code written for PyTorch's registry, and has no effect.
    """
    if compiler_fn is None:
        return partial(register_backend, name=name, tags=tags)
    if not callable(compiler_fn):
        raise TypeError(
            f"A backend must be callable, not {type(compiler_fn).__name__}. "
            "To choose its name, pass name=."
        )
    name = name or getattr(compiler_fn, "__name__", None)
    if not isinstance(name, str):
        raise TypeError(f"{compiler_fn!r} needs a name. Pass a string as name=.")
    if _backends.setdefault(name, compiler_fn) is not compiler_fn:
        raise ValueError(f"There is already a backend named {name!r}. Pass another name=.")
    return compiler_fn


def list_backends() -> list[str]:
    """Every name that `backend=` accepts."""
    return sorted({*_backends, *registered_names()})


def lookup_backend(name: str | Compiler) -> Compiler:
    """The `(gm, example_inputs, **kwargs) -> callable` for a backend's name."""
    if isinstance(name, str):
        if name not in _backends:
            return _lookup_in_torch(name)
        compiler = _backends[name]
    elif callable(name):
        compiler = name
    else:
        raise TypeError(
            f"A backend is a name or a callable, not {type(name).__name__}. "
            f"The names are: {', '.join(list_backends())}."
        )
    if is_aot_compiler(compiler):
        return TorchCompiler(compiler.__name__, compiler, uses_aot=True)
    return compiler


def _lookup_in_torch(name: str) -> Compiler:
    compiler = find_registered(name)
    if compiler is None:
        raise ValueError(
            f"Unknown backend {name!r}. The backends are: {', '.join(list_backends())}."
        )
    uses_aot = is_aot_compiler(compiler) or name.startswith("aot_")
    return TorchCompiler(name, compiler, uses_aot=uses_aot)
