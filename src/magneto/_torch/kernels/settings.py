"""The settings of a process that decide what code Inductor builds. Reading them imports nothing."""

from __future__ import annotations

import contextlib
import importlib
import os
import sys
from collections.abc import Iterator
from contextvars import ContextVar
from typing import Any, NamedTuple

import torch
from torch import _C

from magneto._torch import ambient

_CONFIGS = (
    "torch._inductor.config",
    "torch._functorch.config",
    "torch.compiler.config",
    "torch.fx.experimental._config",
)
# Inductor sets it itself.
_NOT_THE_USERS = frozenset({"compile_threads"})
_CACHE_SWITCHES = ("TORCHINDUCTOR_FORCE_DISABLE_CACHES", "TORCH_COMPILE_FORCE_DISABLE_CACHES")
_VARIABLE_PREFIXES = ("TORCHINDUCTOR_", "TRITON_", "INDUCTOR_", "ATEN_CPU_")
_VARIABLES = frozenset({"CXX", "TORCH_ALLOW_TF32_CUBLAS_OVERRIDE", "TORCH_COMPILE_DEBUG"})
_ONLY_FOR_THE_BUILD = ("_DIR", "_PATH", "_THREADS", "_WORKER_START")

# In the order in which they are set: the older switches overwrite the finer ones below.
_SWITCHES = """float32_matmul_precision cudnn_allow_tf32 cudnn_enabled cudnn_benchmark
    cudnn_deterministic mkldnn_enabled mkldnn_deterministic cublas_allow_fp16_accumulation
    cublas_allow_fp16_reduced_precision_reduction cublas_allow_bf16_reduced_precision_reduction
    math_sdp_allow_fp16_bf16_reduction deterministic_fill_uninitialized_memory""".split()  # noqa: SIM905
_PRECISIONS = [
    ("generic", "all"),
    *((backend, op) for backend in ("cuda", "mkldnn") for op in ("all", "matmul", "conv", "rnn")),
]
_get_precision = _C._get_fp32_precision_getter
_set_precision = _C._set_fp32_precision_setter


class ProcessSettings(NamedTuple):
    configs: dict[str, dict[str, Any]]  # by module, the entries that the user has changed
    switches: dict[str, Any]
    precisions: list[str]
    attention: tuple[int, ...]


def current() -> ProcessSettings:
    changes = {name: _changes(sys.modules[name]) for name in _CONFIGS if name in sys.modules}
    switches = {}
    for name in _SWITCHES:
        with contextlib.suppress(RuntimeError):  # an older one has no answer once finer ones differ
            switches[name] = getattr(_C, f"_get_{name}")()
    return ProcessSettings(
        {name: changed for name, changed in changes.items() if changed},
        switches,
        [_get_precision(*place) for place in _PRECISIONS],
        ambient.attention_choice(),
    )


def _changes(config: Any) -> dict[str, Any]:
    from torch.utils._config_module import _UNSET_SENTINEL as unset

    changes = {}
    for name, entry in config._config.items():
        value = entry.user_override
        if isinstance(value, ContextVar):
            value = value.get()
        if value is unset or name in _NOT_THE_USERS:
            continue
        default = entry.default if entry.env_value_default is unset else entry.env_value_default
        if value != default:
            changes[name] = value
    return changes


@contextlib.contextmanager
def adopted(settings: ProcessSettings, state: ambient.Ambient) -> Iterator[None]:
    """For a worker, where every request sets all of them anew."""
    torch.set_num_threads(state.threads)
    torch.set_default_dtype(state.default_dtype)
    torch.use_deterministic_algorithms(
        bool(state.deterministic), warn_only=state.deterministic == 1
    )
    if ambient.attention_choice() != settings.attention:
        ambient.set_attention_choice(settings.attention)
    for name, value in settings.switches.items():
        getattr(_C, f"_set_{name}")(*(value if isinstance(value, tuple) else [value]))
    for place, precision in zip(_PRECISIONS, settings.precisions, strict=True):
        _set_precision(*place, precision)
    with contextlib.ExitStack() as stack:
        for name, changes in settings.configs.items():
            stack.enter_context(importlib.import_module(name).patch(changes))
        stack.enter_context(ambient.for_compiling(state))
        yield


def caches_are_disabled(settings: ProcessSettings) -> bool:
    return any(os.environ.get(name) == "1" for name in _CACHE_SWITCHES) or any(
        changes.get("force_disable_caches") for changes in settings.configs.values()
    )


def default_tensor_type_is_cpu() -> bool:
    return _C._get_default_device() == "cpu"


def variables() -> dict[str, str]:
    """The environment variables that the compilers read."""
    found = {
        name: value
        for name, value in sorted(os.environ.items())
        if name.startswith(_VARIABLE_PREFIXES) or name in _VARIABLES
    }
    # Importing Inductor writes its default folders there.
    return {name: value for name, value in found.items() if "/torchinductor_" not in value}


def variables_that_shape_code() -> dict[str, str]:
    return {
        name: value for name, value in variables().items() if not name.endswith(_ONLY_FOR_THE_BUILD)
    }


def wants_logs() -> bool:
    return any(os.environ.get(name) for name in ("TORCH_LOGS", "TORCH_COMPILE_DEBUG"))
