"""In a worker: finds what a compile made, and puts it in a form that another process can load."""

from __future__ import annotations

import contextlib
import hashlib
import marshal
import pickle
import random
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from types import BuiltinFunctionType, ModuleType
from typing import Any

import torch
from torch._functorch import config as functorch_config
from torch._functorch._aot_autograd import autograd_cache
from torch._inductor.codecache import PyCodeCache
from torch._inductor.runtime.runtime_utils import cache_dir, triton_cache_dir
from torch._inductor.runtime.triton_heuristics import CachingAutotuner
from torch._inductor.select_algorithm import extern_kernels
from torch._inductor.utils import should_assume_input_aligned

from magneto._torch.ambient import Ambient
from magneto._torch.kernels.bundled import BundledKernels
from magneto._torch.kernels.lean import CppKernel, LeanKernels, TritonKernel
from magneto._torch.kernels.rewriting import Duties, NotLean, rewrite

_OWN_RESULTS = frozenset({"non_alias", "unsafe_view_alias"})


@contextlib.contextmanager
def watching(bundle: bool) -> Iterator[list[ModuleType]]:
    """The list is filled with the generated modules that were loaded in the block."""
    loaded: list[ModuleType] = []
    PyCodeCache.modules.clear()
    # A graph that has no key gets a random one, and Python's generator is rewound after a compile.
    vars(autograd_cache)["random"] = random.SystemRandom()
    changes = {"bundled_autograd_cache": True, "bypass_autograd_cache_key": True}
    with functorch_config.patch({**changes, "enable_autograd_cache": True} if bundle else {}):
        yield loaded
    loaded += [module for module in PyCodeCache.modules if hasattr(module, "call")]


class Export:
    """What `compile_fx` returned, for these fakes and modes, and the modules that it loaded."""

    def __init__(
        self, compiled: Any, fakes: Sequence[Any], modes: tuple[Any, ...], modules: list[ModuleType]
    ) -> None:
        self._entry = compiled.serialize()
        if self._entry is None:
            raise ValueError("AOTAutograd cannot save the graph")
        self._modes = Ambient(*modes)
        self._fakes = fakes
        self._modules = modules

    def bundled(self) -> BundledKernels:
        root, binaries = Path(cache_dir()), {}
        for module in self._modules:
            for path in filter(None, map(_binary_of, vars(module).values())):
                if path.is_relative_to(root):
                    binaries[str(path.relative_to(root))] = path.read_bytes()
        return BundledKernels(pickle.dumps(self._entry), binaries)

    def check_is_inference(self) -> None:
        if self._entry.compiled_bw is not None:
            raise NotLean("it is no inference graph")

    def lean(self, operators: Collection[str]) -> LeanKernels:
        """Call it once Triton's kernels have run."""
        self.check_is_inference()
        graph = self._entry.compiled_fw.result
        found = [module for module in self._modules if module.key == graph.cache_key]
        if not found:
            raise NotLean("its module was not loaded")
        members = {
            name: value
            for name, value in vars(found[-1]).items()
            if isinstance(value, torch.Tensor | CachingAutotuner) or _binary_of(value)
        }
        duties = self._duties()
        source, needed = rewrite(
            graph.source_code, duties, members, vars(extern_kernels), operators
        )
        filename = f"<magneto kernels {hashlib.sha256(source.encode()).hexdigest()[:12]}>"
        code = marshal.dumps(compile(source, filename, "exec", dont_inherit=True))
        lean = LeanKernels(filename, source, code, {}, {}, {})
        for name in needed:
            if isinstance(value := members[name], torch.Tensor):
                lean.constants[name] = value
            else:
                lean.kernels[name], binary = _export_kernel(name, value)
                lean.files[lean.kernels[name].file] = binary
        return lean

    def _duties(self) -> Duties:
        entry: Any = self._entry
        facts, fakes = entry.runtime_metadata, self._fakes
        if (
            entry.maybe_subclass_meta is not None
            or any(getattr(each, "needs_post_compile", True) for each in entry.dispatch_wrappers)
            or len(facts.input_info) != len(fakes)
            or facts.num_mutated_inp_runtime_indices
            or facts.num_intermediate_bases
            or facts.tokens
            or facts.is_rng_op_functionalized
            or facts.grad_enabled_mutation is not None
        ):
            raise NotLean("AOTAutograd does part of the work")
        returned, views = {}, {}
        for position, result in enumerate(facts.output_info):
            kind = result.output_type.name
            if kind == "is_input":
                returned[position] = result.base_idx
            elif kind == "alias_of_input" and not fakes[result.base_idx].requires_grad:
                views[position] = result.base_idx
            elif kind not in _OWN_RESULTS or result.requires_grad:
                raise NotLean(f"a result is {kind}")
        tensors = {at: fake for at, fake in enumerate(fakes) if isinstance(fake, torch.Tensor)}
        return Duties(
            inputs=len(fakes),
            results=len(facts.output_info),
            written=[at for at, each in enumerate(facts.input_info) if each.mutates_data],
            versioned=list(facts.mutated_graph_handled_indices_seen_by_autograd),
            aligned=[at for at, fake in tensors.items() if should_assume_input_aligned(fake)],
            returned_inputs=returned,
            views_of_inputs=views,
            disables_grad=self._modes.grad and any(t.requires_grad for t in tensors.values()),
            disables_autocast=bool(self._modes.autocast),
        )


def _binary_of(value: Any) -> Path | None:
    """The file of a C++ kernel."""
    if isinstance(value, BuiltinFunctionType) and hasattr(value.__self__, "key"):
        return Path(value.__self__.__file__)  # type: ignore[attr-defined]
    return None


def _export_kernel(name: str, value: Any) -> tuple[CppKernel | TritonKernel, bytes]:
    if path := _binary_of(value):
        return CppKernel(f"{name}.so", value.__self__.__name__, value.__name__), path.read_bytes()
    if len(value.launchers) != 1 or not getattr(value.launchers[0], "_is_static", False):
        raise NotLean(f"{name} is not tuned, or needs Triton to launch it")
    [launcher], device = value.launchers, value.triton_meta.get("device")
    kernel, index = launcher.__globals__["runner"].__self__, getattr(device, "index", device)
    if torch.version.hip or launcher.__defaults__ or launcher.__closure__:
        raise NotLean(f"{name} has an unknown kind of launcher")
    exported = TritonKernel(
        file=f"{name}.cubin",
        name=kernel.name,
        device=index,
        warps=kernel.num_warps,
        shared_bytes=kernel.shared,
        argument_types=kernel.arg_tys,
        scratch_arguments=kernel.has_global_scratch + kernel.has_profile_scratch,
        launcher=marshal.dumps(launcher.__code__),
    )
    folder = Path(triton_cache_dir(index), launcher.cache_hash)
    return exported, (folder / f"{kernel.name}.cubin").read_bytes()
