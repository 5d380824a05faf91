"""Inductor's modes and options, and the call to its compiler. Inductor is imported on first use."""

from __future__ import annotations

import difflib
import os
import types
import typing
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch

from magneto._torch.patching import replaced

_LONGEST_KERNEL_NAME = 100
CUDA_GRAPHS = "triton.cudagraphs"
_TUNED = {"max_autotune": True, "coordinate_descent_tuning": True}
# Asking Inductor would hold up the first call by seconds of imports.
USUAL_MODES = {
    "default": {},
    "reduce-overhead": {CUDA_GRAPHS: True},
    "max-autotune": {**_TUNED, CUDA_GRAPHS: True},
    "max-autotune-no-cudagraphs": _TUNED,
}


def inductor_settings(mode: str | None, options: Mapping[str, Any] | None) -> dict[str, Any]:
    """The changes to Inductor's configuration that a mode and options stand for."""
    settings: dict[str, Any] = {}
    if mode in USUAL_MODES:
        settings.update(USUAL_MODES[mode])
    elif mode is not None:
        from torch._inductor import list_mode_options

        modes = list_mode_options()
        if mode not in modes:
            raise ValueError(f"Unknown mode {mode!r}. The modes are: {', '.join(modes)}.")
        settings.update(modes[mode])
    if options:
        from torch._inductor import config

        known = list(config.get_config_copy())  # type: ignore[attr-defined]
        for spelling, value in options.items():
            name = spelling.replace("-", "_")
            if name not in known:
                raise ValueError(_describe_unknown_option(spelling, known))
            _check_type(name, value, config.get_type(name))  # type: ignore[attr-defined]
            settings[name] = value
    return settings


def _describe_unknown_option(name: str, known: list[str]) -> str:
    close = difflib.get_close_matches(name, known, n=5)
    close += [option for option in known if option.endswith(f".{name}") and option not in close]
    hint = f"Close matches: {', '.join(close)}. " if close else ""
    return (
        f"Unknown Inductor option {name!r}. {hint}"
        f"torch._inductor.list_options() lists all {len(known)}."
    )


def _check_type(name: str, value: Any, expected: Any) -> None:
    is_union = typing.get_origin(expected) in (typing.Union, types.UnionType)
    kinds = typing.get_args(expected) if is_union else (expected,)
    if not all(type(kind) is type for kind in kinds) or kinds == (types.NoneType,):
        return
    if not isinstance(value, kinds) and not (float in kinds and isinstance(value, int)):
        wanted = " or ".join(kind.__name__ for kind in kinds)
        raise TypeError(f"Inductor option {name!r} takes {wanted}, not {type(value).__name__}.")


def setting_in_force(name: str, settings: Mapping[str, Any]) -> Any:
    from torch._inductor import config

    return settings.get(name, getattr(config, name))


def compile_inductor(
    gm: torch.fx.GraphModule, fakes: Sequence[Any], settings: Mapping[str, Any]
) -> Callable[..., Any]:
    from torch._inductor.async_compile import maybe_warm_pool

    if any(isinstance(fake, torch.Tensor) and not fake.is_cpu for fake in fakes):
        maybe_warm_pool()  # Triton's workers start while the rest of Inductor is imported.

    from torch._inductor.compile_fx import compile_fx

    from magneto._torch.aot import without_dynamo_wrapper
    from magneto._torch.atomic_adds import an_index_for_each_lane
    from magneto._torch.distinct_results import keeping_results_apart
    from magneto._torch.eager_layouts import laid_out_as_in_eager
    from magneto._torch.foreach_races import keeping_parts_independent
    from magneto._torch.kernel_floats import floats_as_doubles
    from magneto._torch.openmp_errors import errors_leave_parallel_regions
    from magneto._torch.shuffles import leaving_shuffles_alone

    if setting_in_force(CUDA_GRAPHS, settings):
        _keep_profiler_attached()
    # Freezing folds only weights that the graph owns. Ours are inputs, so it would just
    # switch the cache off.
    patches = {**settings, "freezing": False}
    with (
        an_index_for_each_lane(),
        errors_leave_parallel_regions(),
        floats_as_doubles(),
        _short_kernel_names(),
        keeping_results_apart(),
        keeping_parts_independent(),
        laid_out_as_in_eager(patches),
        leaving_shuffles_alone(),
    ):
        compiled: Any = compile_fx(gm, list(fakes), _compile_in_draw_order, patches)
    return without_dynamo_wrapper(compiled)


def _short_kernel_names() -> AbstractContextManager[None]:
    """Triton cuts a long name short in its files. Only Triton can then launch the kernel."""
    from torch._inductor.codegen import triton

    original = vars(triton)["get_fused_kernel_name"]
    return replaced(
        triton, "get_fused_kernel_name", lambda *args: original(*args)[:_LONGEST_KERNEL_NAME]
    )


def _compile_in_draw_order(gm: torch.fx.GraphModule, *args: Any, **kwargs: Any) -> Any:
    """Older releases reorder random operations, which swaps the numbers that they draw."""
    from torch._inductor import config
    from torch._inductor.compile_fx import compile_fx_inner
    from torch._inductor.fx_passes import post_grad

    from magneto._torch.saved_inputs import copy_overwritten

    if not (kwargs.get("is_backward") or kwargs.get("is_inference")):
        copy_overwritten(gm)
    keeps_order = hasattr(post_grad, "_chain_random_ops_for_ordering")
    # No release knows that the call of a subgraph draws.
    subgraphs = [each for each in list(gm.modules())[1:] if isinstance(each, torch.fx.GraphModule)]
    hides_draws = any(_draws(node) for each in subgraphs for node in each.graph.nodes)
    is_safe = not hides_draws and (keeps_order or sum(map(_draws, gm.graph.nodes)) < 2)
    if is_safe or not config.fallback_random:
        return compile_fx_inner(gm, *args, **kwargs)
    with config.patch(reorder_for_locality=False, reorder_for_peak_memory=False):
        return compile_fx_inner(gm, *args, **kwargs)


def _draws(node: torch.fx.Node) -> bool:
    operation: Any = node.target
    if torch.Tag.nondeterministic_seeded not in getattr(operation, "tags", ()):
        return False
    # Attention carries the tag even when it drops nothing.
    names = [argument.name for argument in operation._schema.arguments]
    arguments = {**dict(zip(names, node.args, strict=False)), **node.kwargs}
    return "dropout_p" not in names or bool(arguments.get("dropout_p"))


def _keep_profiler_attached() -> None:
    """Before CUDA 12.6, CUPTI crashes if it is torn down and restarted beside CUDA graphs."""
    version = torch.version.cuda
    if version and tuple(map(int, version.split(".")[:2])) < (12, 6):
        os.environ.update(DISABLE_CUPTI_LAZY_REINIT="1", TEARDOWN_CUPTI="0")
