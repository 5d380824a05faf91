"""A backend together with its settings, checked when the user names them."""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from torch.fx import GraphModule

from magneto._backends.attempt import Compiled, Compiler, current_attempt
from magneto._backends.inputs import GraphInput
from magneto._backends.registry import eager, lookup_backend
from magneto._backends.torch_compilers import AotEager, Inductor, TorchCompiler
from magneto._backends.variants import compile_graph
from magneto._torch.inductor import CUDA_GRAPHS, inductor_settings, setting_in_force


@dataclass(frozen=True)
class Backend:
    name: str = field(compare=False)
    key: Hashable
    compiler: Compiler = field(compare=False)
    kwargs: Mapping[str, Any] = field(compare=False)
    # For the built-in Inductor backend alone: the changes to Inductor's configuration.
    inductor_settings: Mapping[str, Any] | None = field(compare=False)
    background: bool = field(compare=False)

    @property
    def allows_cuda_graphs(self) -> bool:
        settings = self.inductor_settings
        is_declined = str(self.kwargs.get("mode")).endswith("no-cudagraphs")
        return settings is not None and settings.get(CUDA_GRAPHS, not is_declined)

    @property
    def replays(self) -> bool:
        """Whether what `compile` gives has CUDA graphs of Inductor's own. It imports Inductor."""
        return bool(setting_in_force(CUDA_GRAPHS, self.inductor_settings or {}))

    @property
    def fuses_backward(self) -> bool:
        """Whether it may make a graph one node of autograd's."""
        return self.compiler is not eager

    def compile(
        self, gm: GraphModule, inputs: Sequence[GraphInput], *, communicates: bool = False
    ) -> Compiled:
        """Call it under the grad, autocast and inference state in which the graph will run.

        The caller guards that state; each input's type, dtype, device, `requires_grad`, static
        sizes and strides; and how written inputs share storage. The result checks the rest.
        """
        if self.compiler is eager:
            return gm.forward
        may_run = not isinstance(self.compiler, TorchCompiler) or self.compiler.may_run_examples
        compiler = partial(self.compiler, **self.kwargs)
        if communicates:
            compiler = partial(_compile_collectives, compiler, may_run)
        return compile_graph(compiler, gm, inputs, may_run_examples=may_run)


def _compile_collectives(compiler: Compiler, may_run: bool, gm: GraphModule, examples: Any) -> Any:
    from magneto._torch.distributed import collectives

    if attempt := current_attempt.get():
        attempt.communicates = True
    with collectives.compiling(may_run):
        return compiler(gm, examples)


def resolve(
    backend: str | Compiler,
    mode: str | None = None,
    options: Mapping[str, Any] | None = None,
    background: bool = True,
) -> Backend:
    if mode is not None and not isinstance(mode, str):
        raise TypeError(f'mode must be a string such as "default", not {type(mode).__name__}.')
    if options is not None and not (
        isinstance(options, Mapping) and all(isinstance(name, str) for name in options)
    ):
        raise TypeError(f"options must be a dict from option names to values, not {options!r}.")
    if mode is not None and options is not None:
        raise ValueError(
            "Pass either mode or options, not both. "
            "torch._inductor.list_mode_options(mode) gives the options that a mode stands for."
        )
    compiler = lookup_backend(backend)
    kwargs: dict[str, Any] = {}
    if mode and mode != "default":
        kwargs["mode"] = mode
    if options:
        kwargs["options"] = dict(options)
    if kwargs and (compiler is eager or isinstance(compiler, AotEager)):
        inductor_settings(mode, options)  # they have no use for these, but a typo is still one
    settings = inductor_settings(mode, options) if isinstance(compiler, Inductor) else None
    name = backend if isinstance(backend, str) else getattr(backend, "__name__", None)
    identity = compiler.compiler if isinstance(compiler, TorchCompiler) else compiler
    key = (_hashable(identity), _hashable(kwargs if settings is None else settings), background)
    return Backend(name or type(backend).__name__, key, compiler, kwargs, settings, background)


def _hashable(value: Any) -> Any:
    if type(value) is dict:
        return dict, frozenset((key, _hashable(item)) for key, item in value.items())
    if type(value) in (list, tuple):
        return type(value), tuple(map(_hashable, value))
    if type(value) is set:
        return set, frozenset(value)
    try:
        hash(value)
    except TypeError:
        return _ByIdentity(value)
    return type(value), value


class _ByIdentity:
    def __init__(self, value: object) -> None:
        self.value = value

    def __hash__(self) -> int:
        return id(self.value)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _ByIdentity) and other.value is self.value
