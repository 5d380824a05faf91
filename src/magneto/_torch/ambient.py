"""The per-thread state of torch that changes what an operation does."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import _C
from torch.autograd import forward_ad
from torch.utils import _python_dispatch

from magneto._torch import transforms

AUTOCAST_DEVICES = ("cpu", "cuda")

set_grad_enabled = _C._set_grad_enabled
enter_autocast = torch.amp._enter_autocast
exit_autocast = torch.amp._exit_autocast
InferenceGuard = _C._InferenceMode
ENTER_INFERENCE_GUARD = vars(InferenceGuard)["__enter__"].__func__
EXIT_INFERENCE_GUARD = vars(InferenceGuard)["__exit__"].__func__
enter_inference_mode = torch.autograd.grad_mode._enter_inference_mode
exit_inference_mode = torch.autograd.grad_mode._exit_inference_mode

mode_count = _C._len_torch_function_stack
mode_at = _C._get_function_stack_at
push_mode = _C._push_on_torch_function_stack
pop_mode = _C._pop_torch_function_stack
set_overrides_state = _C._set_torch_function_state  # type: ignore[attr-defined]
OverridesState = _C._TorchFunctionState  # type: ignore[attr-defined]
_OVERRIDES_STATES = {s: getattr(OverridesState, n) for n, s in OverridesState.__members__.items()}
_saved_tensor_hooks = _C._autograd._top_saved_tensors_default_hooks  # type: ignore[attr-defined]

Autocast = tuple[tuple[str, torch.dtype], ...]  # the devices on which it is on


class Ambient(NamedTuple):
    grad: bool
    inference: bool
    autocast: Autocast
    default_dtype: torch.dtype
    deterministic: int
    function_modes: int  # negative while they are switched off
    subclass_overrides: bool
    saved_tensor_hooks: bool
    forward_ad_level: int
    intercepted: bool  # by a dispatch mode, a `torch.func` transform or `torch.jit.trace`
    threads: int  # Inductor's kernels for the CPU overrun their arrays if they get more


def current() -> tuple[Any, ...]:
    """The fields of an Ambient, as a plain tuple since it is made on every call."""
    return (
        _C.is_grad_enabled(),
        _C.is_inference_mode_enabled(),
        autocast() if _C._is_any_autocast_enabled() else (),
        _C.get_default_dtype(),
        _C._get_deterministic_algorithms() and 2 - _C._get_deterministic_algorithms_warn_only(),
        (modes := mode_count()) and (modes if is_mode_enabled() else -modes),
        _C._is_torch_function_enabled(),
        _saved_tensor_hooks(False) is not None,
        forward_ad._current_level,
        _C._len_torch_dispatch_stack() > 0
        or _C._are_functorch_transforms_active()
        or _C._is_tracing(),
        torch.get_num_threads(),
    )


def questions_about(state: Ambient) -> tuple[tuple[Any, ...], ...]:
    """(function, answer, *arguments), which all hold only if `current()` would give `state`.

    There are none for an unusual state.
    """
    if state.autocast or state.function_modes or state.saved_tensor_hooks or state.intercepted:
        return ()
    warns_only = (_C._get_deterministic_algorithms_warn_only, state.deterministic == 1)
    return (
        (_C.is_grad_enabled, state.grad),
        (_C.is_inference_mode_enabled, state.inference),
        (_C._is_any_autocast_enabled, False),
        (_C.get_default_dtype, state.default_dtype),
        (_C._get_deterministic_algorithms, bool(state.deterministic)),
        *([warns_only] if state.deterministic else []),
        (mode_count, 0),
        (_C._is_torch_function_enabled, state.subclass_overrides),
        (_saved_tensor_hooks, None, False),
        (vars(forward_ad).get, state.forward_ad_level, "_current_level"),
        (_C._len_torch_dispatch_stack, 0),
        (_C._are_functorch_transforms_active, False),
        (_C._is_tracing, False),
        (torch.get_num_threads, state.threads),
    )


def overrides_state() -> Any:
    """One of the very objects in OverridesState, where torch itself makes a new one each time."""
    return _OVERRIDES_STATES[_C._get_torch_function_state()]  # type: ignore[attr-defined]


def autocast() -> Autocast:
    enabled = (device for device in AUTOCAST_DEVICES if torch.is_autocast_enabled(device))
    return tuple((device, torch.get_autocast_dtype(device)) for device in enabled)


def autocast_details() -> tuple[Any, ...]:
    """What an autocast block saves and restores, beyond whether it is on."""
    torch.autocast_increment_nesting()
    dtypes = map(torch.get_autocast_dtype, AUTOCAST_DEVICES)
    return torch.autocast_decrement_nesting(), torch.is_autocast_cache_enabled(), *dtypes


def set_autocast_details(details: tuple[Any, ...]) -> None:
    depth, caching, *dtypes = details
    change = depth - autocast_details()[0]
    for _ in range(abs(change)):
        (torch.autocast_increment_nesting if change > 0 else torch.autocast_decrement_nesting)()
    torch.set_autocast_cache_enabled(caching)
    for device, dtype in zip(AUTOCAST_DEVICES, dtypes, strict=True):
        torch.set_autocast_dtype(device, dtype)
    if depth == 0:
        torch.clear_autocast_cache()


def open_inference_guard(mode: bool) -> Any:
    guard = InferenceGuard(mode)
    guard.__enter__()
    return guard


def spent_inference_guard(mode: bool) -> Any:
    guard = open_inference_guard(mode)
    guard.__exit__(None, None, None)
    return guard


def restore(state: Ambient) -> None:
    """Puts back the modes that a graph or a segment can switch."""
    set_grad_enabled(state.grad)
    dtypes = dict(state.autocast)
    for device in AUTOCAST_DEVICES:
        torch.set_autocast_enabled(device, device in dtypes)
        if device in dtypes:
            torch.set_autocast_dtype(device, dtypes[device])


def leave_transforms(state: Ambient) -> None:
    """Closes the levels of `torch.func` that were opened since."""
    if not state.intercepted and transforms.are_active():
        transforms.unwind(0, state.forward_ad_level)


@contextlib.contextmanager
def for_compiling(state: Ambient) -> Iterator[None]:
    """The modes in which a graph begins, less `__torch_function__`, which it has no use for."""
    before, details, overrides = Ambient(*current()), autocast_details(), overrides_state()
    modes = [pop_mode() for _ in range(mode_count())]
    try:
        set_overrides_state(OverridesState.ENABLED)
        with torch.inference_mode(state.inference):
            restore(state)
            yield
    finally:
        restore(before)
        set_autocast_details(details)
        for mode in reversed(modes):
            push_mode(mode)
        set_overrides_state(overrides)


def is_default_generator(generator: torch.Generator) -> bool:
    return generator is torch.default_generator or (
        generator.device.type != "cpu"
        and (generator.device.type != "cuda" or generator in torch.cuda.default_generators)
    )


def save_generators() -> Callable[[], None]:
    """Gives a function that rewinds the default random generators to this moment."""
    generators = [torch.default_generator]
    if torch.cuda.is_initialized():
        generators += torch.cuda.default_generators
    states = [generator.get_state() for generator in generators]

    def rewind() -> None:
        for generator, state in zip(generators, states, strict=True):
            generator.set_state(state)

    return rewind


_ATTENTION_KERNELS = ("flash", "mem_efficient", "math", "cudnn", "overrideable")
ATTENTION_GETTERS = [getattr(_C, f"_get_{name}_sdp_enabled") for name in _ATTENTION_KERNELS]
ATTENTION_SETTERS = [getattr(_C, f"_set_sdp_use_{name}") for name in _ATTENTION_KERNELS]


def attention_choice() -> tuple[int, ...]:
    """Whether each attention kernel is allowed, then their order of preference."""
    if torch.cuda.is_initialized():
        _settle_attention_order()
    return *(getter() for getter in ATTENTION_GETTERS), *_C._get_sdp_priority_order()


@functools.cache
def _settle_attention_order() -> None:
    """On some GPUs, the first choice of a kernel changes the order for the rest of the process."""
    with DisableOverrides(), _C._DisableTorchDispatch(), contextlib.suppress(RuntimeError):
        query = torch.empty(1, 1, 8, 8, dtype=torch.float16, device="cuda")
        torch._fused_sdp_choice(query, query, query)


def set_attention_choice(choice: tuple[Any, ...]) -> None:
    for setter, allowed in zip(ATTENTION_SETTERS, choice, strict=False):
        setter(allowed)
    _C._set_sdp_priority_order(list(choice[len(ATTENTION_SETTERS) :]))


def attention_choice_within(backends: Any, set_priority: bool) -> tuple[int, ...]:
    with torch.nn.attention.sdpa_kernel(backends, set_priority):
        return attention_choice()


def attend(choice: tuple[int, ...], name: str, /, *args: Any, **kwargs: Any) -> Any:
    """Stands in a graph for an attention function that is called under a choice of kernels."""
    before = attention_choice()
    set_attention_choice(choice)
    try:
        return (getattr(torch.nn.functional, name, None) or getattr(torch, name))(*args, **kwargs)
    finally:
        set_attention_choice(before)


def _existing(owner: Any, names: str) -> list[Any]:
    return [getattr(owner, name) for name in names.split() if hasattr(owner, name)]


# Functions that only read a setting or a fact about the machine, and give an immutable answer.
SETTING_GETTERS = [
    *_existing(
        _C,
        """get_default_dtype get_num_threads is_anomaly_enabled _get_deterministic_algorithms
        _get_deterministic_algorithms_warn_only _get_cudnn_enabled _get_mkldnn_enabled
        _get_cudnn_benchmark _get_cudnn_deterministic _get_cudnn_allow_tf32 _get_cublas_allow_tf32
        _get_float32_matmul_precision _get_privateuse1_backend_name
        _is_autocast_available _get_default_device _cuda_getDevice _cuda_getDeviceCount
        _is_fwd_grad_enabled _get_fp32_precision_getter _get_qengine _is_multithreading_enabled
        _accelerator_getAccelerator _get_accelerator""",
    ),
    *_existing(
        torch.cuda,
        """is_available is_initialized device_count current_device is_bf16_supported
        get_device_capability get_device_name""",
    ),
    *_existing(torch.distributed, "is_available is_initialized"),
    *_existing(torch.backends.cudnn, "is_available version"),
    *_existing(torch.backends.mps, "is_available is_built"),
    *_existing(torch.xpu, "is_available"),
    *_existing(torch.accelerator, "is_available current_accelerator"),
]

# Torch 2.16 names the frame of each function that `no_grad()` and its like decorate.
FRAME_NAMERS = _existing(torch.utils._contextlib, "_set_stack_frame_name")

# Their answers follow from an Ambient that is not intercepted.
FIXED_ANSWERS: list[tuple[Any, Any]] = [
    (_C._get_tracing_state, None),
    (_C._is_tracing, False),
    (_C._len_torch_dispatch_stack, 0),
    (_C._log_api_usage_once, None),
    (torch.jit.is_scripting, False),
    (torch.jit.is_tracing, False),
    (torch.cuda.is_current_stream_capturing, False),
]
if hasattr(_C, "_is_fake_tensor"):
    FIXED_ANSWERS.append((_C._is_fake_tensor, False))

COMPARE_VERSION = vars(type(torch.__version__))["_cmp_wrapper"]
is_profiling = _C._autograd._profiler_enabled
dispatch_modes = _python_dispatch._get_current_dispatch_mode_stack
is_mode_enabled = _C._is_torch_function_mode_enabled
is_subclass_override_enabled = _C._is_torch_function_enabled
is_any_autocast_enabled = _C._is_any_autocast_enabled
DisableOverrides = _C.DisableTorchFunction
DisableSubclassOverrides = _C.DisableTorchFunctionSubclass
