"""Backends built on PyTorch's compilers, adapted to be called as `(gm, example_inputs)` anywhere:
by Magneto, from inside a user's backend, or on a graph of the user's own.
"""

from __future__ import annotations

import hashlib
import inspect
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cache, partial
from typing import TYPE_CHECKING, Any

import torch
from torch.fx import GraphModule

from magneto._backends import inference_blocks, norm_statistics, offsets, subgraphs
from magneto._backends.adapters import adapted
from magneto._backends.aliases import Merge, can_merge, merge_aliases, overlapping_groups
from magneto._backends.attempt import Compiled, Compiler, Product, current_attempt
from magneto._backends.double_backward import with_eager_gradients
from magneto._backends.frozen_views import returns_frozen_view
from magneto._backends.inputs import (
    GraphInput,
    describe,
    labelled_position,
    placeholders,
    written_groups,
)
from magneto._backends.isolation import autocast_state
from magneto._backends.layers import add_layer
from magneto._backends.owned_results import with_owned_results
from magneto._backends.variants import SavedGraph, compile_graph
from magneto._torch import ambient, higher_order
from magneto._torch.autograd_state import (
    forward_ad_is_active,
    saved_tensor_hooks_are_active,
    sets_grad_mode,
)
from magneto._torch.compile_errors import returns_stale_view
from magneto._torch.inductor import (
    CUDA_GRAPHS,
    compile_inductor,
    inductor_settings,
    setting_in_force,
)
from magneto._torch.storages import storage_groups

if TYPE_CHECKING:
    from magneto._torch.fake_inputs import FakeScope


class TorchCompiler:
    """A backend that expects what Dynamo provides: a tracing context and marked inputs."""

    may_run_examples = True

    def __init__(self, name: str, compiler: Compiler, *, uses_aot: bool) -> None:
        self.__name__ = name
        self.compiler = compiler
        self._uses_aot = uses_aot

    def __repr__(self) -> str:
        return f"<backend {self.__name__!r}>"

    def __call__(self, gm: GraphModule, example_inputs: Sequence[Any], **kwargs: Any) -> Compiled:
        inputs = [describe(*pair) for pair in zip(placeholders(gm), example_inputs, strict=True)]
        if _must_run_uncompiled(gm, inputs):
            return gm.forward
        if self._uses_aot and inference_blocks.entries(gm):
            compiler = partial(self, example_inputs=example_inputs, **kwargs)
            return inference_blocks.compile_without_blocks(compiler, gm, inputs)

        from magneto._torch.fake_inputs import FakeScope

        attempt = current_attempt.get()
        scope = FakeScope.existing(example_inputs)
        if attempt is None and scope is None:
            return self._compile_alone(gm, inputs, kwargs)
        scope = scope or FakeScope()
        with scope.activate():
            return self._compile_in_scope(gm, inputs, scope, kwargs)

    def _compile_in_scope(
        self, gm: GraphModule, inputs: list[GraphInput], scope: FakeScope, kwargs: Any
    ) -> Compiled:
        from magneto._backends import tensor_lists

        if self._uses_aot and tensor_lists.may_restate(gm):
            gm = SavedGraph(gm).rebuild()  # The caller may still run its own.
            tensor_lists.restate(gm, inputs)
        if self._uses_aot:
            gm = subgraphs.with_floats_as_tensors(gm, inputs)
        has_floats = any(described.is_float for described in inputs)
        if current_attempt.get() and self._uses_aot and has_floats:
            return self._compile_with_floats(gm, inputs, scope, kwargs)
        return self._compile_marked(gm, inputs, scope, kwargs)

    def _compile_alone(self, gm: GraphModule, inputs: list[GraphInput], kwargs: Any) -> Compiled:
        from magneto._torch.fake_inputs import example_value_of

        nodes = placeholders(gm)
        inputs = [
            describe(n, example_value_of(i.example)) for n, i in zip(nodes, inputs, strict=True)
        ]
        for group in storage_groups([described.example for described in inputs]):
            for index in group:  # Nobody has said which aliases are written, so any may be.
                if len(group) > 1 and labelled_position(nodes[index]) is None:
                    inputs[index] = replace(inputs[index], written=True)
        compiler = partial(self, **kwargs)
        return compile_graph(compiler, gm, inputs, may_run_examples=self.may_run_examples)

    def _compile_with_floats(
        self, gm: GraphModule, inputs: list[GraphInput], scope: FakeScope, kwargs: Any
    ) -> Compiled:
        from magneto._backends.floats import rewrite_floats
        from magneto._torch.fake_inputs import example_value_of

        attempt = current_attempt.get()
        assert attempt is not None
        numbers = {
            index: example_value_of(described.example)
            for index, (node, described) in enumerate(zip(placeholders(gm), inputs, strict=True))
            if isinstance(described.example, int | torch.SymInt)
            and labelled_position(node) is not None
        }
        gm = SavedGraph(gm).rebuild()  # The caller may still run its own with the old inputs.
        rewrite = rewrite_floats(gm, inputs, numbers)
        attempt.floats_were_rewritten = True
        attempt.pinned.update(p for n in rewrite.pinned if (p := labelled_position(n)) is not None)
        inputs = [describe(*pair) for pair in zip(placeholders(gm), rewrite.examples, strict=True)]
        compiled = self._compile_marked(gm, inputs, scope, kwargs)
        return add_layer(_after_prologue, compiled, SavedGraph(rewrite.prologue))

    def _compile_with_aliases(
        self,
        gm: GraphModule,
        inputs: list[GraphInput],
        groups: list[list[int]],
        scope: FakeScope,
        kwargs: Any,
    ) -> Compiled:
        saved = SavedGraph(gm)
        gm = saved.rebuild()
        inputs, merge = merge_aliases(gm, inputs, groups)
        compiled = self._compile_marked(gm, inputs, scope, kwargs)
        return add_layer(_on_merged_aliases, compiled, merge, saved)

    def _compile_marked(
        self, gm: GraphModule, inputs: list[GraphInput], scope: FakeScope, kwargs: Any
    ) -> Compiled:
        from magneto._torch import aot, aot_draws, aot_repairs, recomputing, saved_inputs

        if self._uses_aot and (groups := overlapping_groups(inputs)):
            return self._compile_with_aliases(gm, inputs, groups, scope, kwargs)
        examples = [described.example for described in inputs]
        fakes = [scope.fake(example) for example in examples]
        static = {index for index, described in enumerate(inputs) if described.static}
        trains = self._uses_aot and any(described.requires_grad for described in inputs)
        saved = SavedGraph(gm) if trains and _may_record_history(gm) else None
        statistics = norm_statistics.positions_of_statistics(gm, inputs) if self._uses_aot else []
        aot.mark_inputs(gm, fakes, static)
        aot_repairs.keep_linalg_errors()
        with (
            aot.aot_settings(_cache_tag(inputs), _cacheable_functions()),
            aot_repairs.differentiable_lstm(saved is not None),
            aot_repairs.right_lstm_state(),
            aot_repairs.right_margin_loss(),
            aot_repairs.unwatched_first_run(),
            aot_draws.masks_in_memory_order(),
            aot_draws.dropout_edges_as_in_eager(),
            recomputing.in_inference_graphs(gm),
            saved_inputs.keeping_clones(gm, fakes),
            higher_order.contiguous_gradients(),
        ):
            try:
                compiled = self._compile(gm, examples, fakes, scope, **kwargs)
            except Exception as error:
                if saved is None or not returns_stale_view(error):
                    raise
                return saved.forward
        if attempt := current_attempt.get():
            attempt.product = Product(compiled, fakes, ambient.current())
        if statistics:
            compiled = add_layer(norm_statistics.keeping_versions, compiled, statistics)
        if any(getattr(fake, "is_cuda", False) for fake in fakes) and self._replays(**kwargs):
            compiled = with_owned_results(compiled)
        if saved is not None:
            compiled = with_eager_gradients(compiled, saved, inputs, self._draws_as_eager(**kwargs))
        return compiled

    def _compile(
        self, gm: GraphModule, examples: Any, fakes: Any, scope: FakeScope, /, **kwargs: Any
    ) -> Compiled:
        compiled: Compiled = self.compiler(gm, examples, **kwargs)
        return compiled

    def _draws_as_eager(self, **kwargs: Any) -> bool:
        return True

    def _replays(self, **kwargs: Any) -> bool:
        """Whether results may lie in a CUDA graph's memory."""
        return self.__name__ == "cudagraphs" or bool(setting_in_force(CUDA_GRAPHS, {}))


class AotEager(TorchCompiler):
    may_run_examples = False

    def __init__(self) -> None:
        super().__init__("aot_eager", self, uses_aot=True)

    def _compile(
        self, gm: GraphModule, examples: Any, fakes: Any, scope: FakeScope, /, **kwargs: Any
    ) -> Compiled:
        from magneto._torch.aot import compile_aot_eager

        return compile_aot_eager(gm, fakes)

    def _replays(self, **kwargs: Any) -> bool:
        return False


class Inductor(TorchCompiler):
    may_run_examples = False

    def __init__(self) -> None:
        super().__init__("inductor", self, uses_aot=True)

    def _compile_in_scope(
        self, gm: GraphModule, inputs: list[GraphInput], scope: FakeScope, kwargs: Any
    ) -> Compiled:
        """Kernels are given addresses, and see no more of a tensor than the memory there."""
        positions = offsets.inputs_whose_offsets_matter(gm, inputs)
        if any(inputs[index].example.storage_offset() for index in positions) or any(
            _has_lazy_sign(described.example) for described in inputs
        ):
            return gm.forward
        if not positions:
            return super()._compile_in_scope(gm, inputs, scope, kwargs)
        saved = SavedGraph(gm)
        compiled = super()._compile_in_scope(gm, inputs, scope, kwargs)
        return add_layer(offsets.only_at_offset_zero, compiled, positions, saved)

    def _compile(
        self, gm: GraphModule, examples: Any, fakes: Any, scope: FakeScope, /, **kwargs: Any
    ) -> Compiled:
        from magneto._torch import gradient_hooks
        from magneto._torch.aot import admit_to_cache

        settings = self._settings(**kwargs)
        if setting_in_force("pre_grad_fusion_options", settings):
            scope.annotate(gm, fakes)

        def compile_now(gm: GraphModule) -> Compiled:
            admit_to_cache(gm)
            return compile_inductor(gm, fakes, settings)

        compile_as_is = partial(subgraphs.compile_attention, compile_now)

        has_regions = any(node.meta.get("region") is not None for node in gm.graph.nodes)
        if has_regions and not gradient_hooks.are_in(gm.graph):  # each region has its own backward
            from magneto._backends.regions import compile_with_regions

            return compile_with_regions(compile_as_is, gm, fakes)
        return compile_as_is(gm)

    def _replays(self, **kwargs: Any) -> bool:
        return bool(setting_in_force(CUDA_GRAPHS, self._settings(**kwargs)))

    def _draws_as_eager(self, **kwargs: Any) -> bool:
        return bool(self._settings(**kwargs).get("fallback_random", True))

    @staticmethod
    def _settings(
        mode: str | None = None, options: Mapping[str, Any] | None = None
    ) -> dict[str, Any]:
        return inductor_settings(mode, options)


def _after_prologue(compiled: Compiled, graph: SavedGraph) -> Compiled:
    return adapted(compiled, graph.forward)


def _on_merged_aliases(compiled: Compiled, merge: Merge, graph: SavedGraph) -> Compiled:
    def run(*args: Any) -> Sequence[Any]:
        merged = merge.arguments(args)
        return graph.forward(*args) if merged is None else compiled(*merged)

    return run


def _must_run_uncompiled(gm: GraphModule, inputs: Sequence[GraphInput]) -> bool:
    if saved_tensor_hooks_are_active() or forward_ad_is_active():
        return True
    if any(described.written and _is_expanded(described.example) for described in inputs):
        return True
    if _may_record_history(gm) and returns_frozen_view(gm, inputs):
        return True
    # How a write reaches an alias's gradient depends on how each view was made, which neither
    # the inputs' descriptions nor the guards say.
    if _may_record_history(gm) and any(
        len(group) > 1 and any(inputs[index].requires_grad for index in group)
        for group in written_groups(inputs)
    ):
        return True
    return not all(can_merge(inputs, group) for group in overlapping_groups(inputs))


def _is_expanded(tensor: torch.Tensor) -> bool:
    """Compiled code writes a whole input back with `copy_`, which refuses such a one."""
    return tensor.layout is torch.strided and any(
        stride == 0 and size > 1 for stride, size in zip(tensor.stride(), tensor.shape, strict=True)
    )


def _has_lazy_sign(example: Any) -> bool:
    return isinstance(example, torch.Tensor) and (example.is_neg() or example.is_conj())


def _may_record_history(gm: GraphModule) -> bool:
    return torch.is_grad_enabled() or sets_grad_mode(gm.graph, True)


def _cache_tag(inputs: Sequence[GraphInput]) -> str:
    """All that the compiled code depends on and that PyTorch's cache keys leave out."""
    examples = [described.example for described in inputs]
    aliases = [
        [(index, examples[index].storage_offset()) for index in group]
        for group in storage_groups(examples)
        if len(group) > 1
    ]
    parts = (
        aliases,
        [index for index, described in enumerate(inputs) if described.static],
        autocast_state(),
        torch.is_inference_mode_enabled(),
        torch.get_default_dtype(),
        torch.get_default_device(),
        torch.get_num_threads(),
    )
    return hashlib.sha256(repr(parts).encode()).hexdigest()


@cache
def _cacheable_functions() -> dict[str, str]:
    from magneto._backends import float_ops, fused_updates
    from magneto._torch import backward, checkpoints, recomputing, traced_backward, transforms

    modules = [float_ops, fused_updates, backward, traced_backward, transforms]
    modules += [checkpoints, recomputing]
    try:
        version = hashlib.sha256("".join(map(inspect.getsource, modules)).encode()).hexdigest()
    except OSError:
        return {}
    return {
        f"{module.__name__}.{name}": version
        for module in modules
        for name, _ in inspect.getmembers(module, inspect.isfunction)
    }
