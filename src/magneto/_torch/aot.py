"""Calls AOTAutograd, and the compilers built on it, with the marks and settings that they need."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any, cast

import torch
from torch._dispatch.python import enable_python_dispatcher
from torch._dynamo.backends.registry import lookup_backend
from torch._dynamo.source import LocalSource
from torch._functorch import config as functorch_config
from torch._functorch._aot_autograd import graph_compile
from torch._guards import TracingContext
from torch._inductor import config as inductor_config

from magneto._torch.fake_inputs import FakeScope
from magneto._torch.patching import replaced

# Raise it when a change in this package alters the code that the compilers generate.
_CACHE_REVISION = 16

_AOT_SETTINGS = {
    # A lazy backward adds guards after we have read them, and delays the cache entry.
    "force_non_lazy_backward_lowering": True,
    # See `_nothing_donated`.
    "donated_buffer": True,
    # `backward()` is called outside the autocast region, as PyTorch recommends.
    "backward_pass_autocast": "off",
}

_CACHEABLE_TORCH_FUNCTIONS = {
    "torch.amp.autocast_mode._enter_autocast": "1",
    "torch.amp.autocast_mode._exit_autocast": "1",
}


def mark_inputs(gm: torch.fx.GraphModule, fakes: Sequence[Any], static: Collection[int]) -> None:
    """Says which inputs keep their address, so that a CUDA graph reads them in place."""
    gm.meta.setdefault("dynamo_compile_id", None)
    gm.__dict__.setdefault("_param_name_to_source", {})
    for index, node in enumerate(gm.graph.find_nodes(op="placeholder")):
        node.meta["example_value"] = fakes[index]
        if not hasattr(node, "_dynamo_source"):
            node._dynamo_source = LocalSource(f"input{index}")
        if index in static:
            node.meta["tensor_dict"] = {"_dynamo_static_input_type": "unguarded"}


def admit_to_cache(gm: torch.fx.GraphModule) -> None:
    """The cache refuses a method call whose receiver has no `example_value`, and takes None."""
    for module in gm.modules():
        if isinstance(module, torch.fx.GraphModule):
            for node in module.graph.nodes:
                if node.op == "call_method" and isinstance(node.args[0], torch.fx.Node):
                    node.args[0].meta.setdefault("example_value", None)


@contextmanager
def aot_settings(cache_tag: str, cacheable: Mapping[str, str]) -> Iterator[None]:
    """`cacheable` gives a version for each function of ours that a graph may call."""
    functions = {
        **inductor_config.unsafe_marked_cacheable_functions,
        **_CACHEABLE_TORCH_FUNCTIONS,
        **cacheable,
    }
    tag = f"{torch.compiler.config.cache_key_tag}|magneto{_CACHE_REVISION}|{cache_tag}"
    with (
        functorch_config.patch(_AOT_SETTINGS),
        _nothing_donated(),
        # AOTAutograd reads `fallback_random` too, to decide whether an unused draw is dead code.
        inductor_config.patch(fallback_random=True, unsafe_marked_cacheable_functions=functions),
        torch.compiler.config.patch(cache_key_tag=tag),  # type: ignore[attr-defined]
    ):
        yield


def _nothing_donated() -> AbstractContextManager[None]:
    """An early backward cannot know whether `retain_graph` will need the saved tensors again.

    Switching `donated_buffer` off is not enough: the backward reads that setting anew when it
    runs, and then refuses `retain_graph` unless the list of donations was made and is empty.
    """
    return replaced(graph_compile, "collect_bw_donated_buffer_idxs", lambda *args, **kwargs: [])


@contextmanager
def faked(examples: Sequence[Any]) -> Iterator[list[Any]]:
    """Fakes with no history, for a run of a graph that leaves no trace in the compile under way."""
    context = TracingContext.get()
    scope, mode = FakeScope(context), cast(Any, context.fake_mode)
    fakes = [scope.fake(example) for example in examples]
    with (
        mode,
        enable_python_dispatcher(),
        mode.shape_env.suppress_guards(),
        mode.shape_env.ignore_fresh_unbacked_symbols(),
    ):
        yield [fake.detach() if isinstance(fake, torch.Tensor) else fake for fake in fakes]


def compile_aot_eager(gm: torch.fx.GraphModule, fakes: Sequence[Any]) -> Callable[..., Any]:
    return without_dynamo_wrapper(lookup_backend("aot_eager")(gm, list(fakes)))


def without_dynamo_wrapper(compiled: Callable[..., Any]) -> Callable[..., Any]:
    """Drops the wrapper that switches Dynamo's frame hook off: we never switch it on."""
    if getattr(compiled, "_torchdynamo_disable", False):
        return getattr(compiled, "_torchdynamo_orig_callable", compiled)
    return compiled
