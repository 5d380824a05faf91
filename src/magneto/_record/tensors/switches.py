"""The entries of the registry that read and switch torch's modes and settings."""

from __future__ import annotations

import contextlib
import inspect
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from magneto._record import pure, sequences, skipping, stops
from magneto._record.polyfills import tensors as polyfills
from magneto._record.recorder import Recorder
from magneto._record.registry import handles, replaces
from magneto._record.stops import Stop, name_of
from magneto._record.tensors import inputs
from magneto._record.values import NONE, SINGLETON_TYPES, Constant, Made, Result, Value, boolean
from magneto._torch import ambient, optimizers
from magneto._torch.ambient import OverridesState
from magneto._trace import checks, steps

SINGLETON_TYPES.update((OverridesState, SDPBackend))


def _really(function: Any, details: bool, switches: bool) -> None:
    def handler(r: Recorder, /, *args: Value, **kwargs: Value) -> Value:
        plain = [pure.literal(r, arg) for arg in args]
        named = {name: pure.literal(r, value) for name, value in kwargs.items()}
        if any(type(arg) is str and arg not in ambient.AUTOCAST_DEVICES for arg in plain):
            raise Stop(stops.UNSUPPORTED, f"autocast on {plain[0]}")
        if details:
            r.modes.guard_autocast_details(r)
        r.modes.switched |= switches
        try:
            return Constant(function(*plain, **named))
        except (TypeError, RuntimeError):
            raise Stop(stops.RAISES, name_of(function)) from None

    handles(function)(handler)


@handles(torch.is_grad_enabled)
def _is_grad_enabled(r: Recorder, /) -> Value:
    if r.modes.first_passes and not _caller(r).startswith(("torch.", "magneto.")):
        raise Stop(stops.UNSUPPORTED, "asking for the grad mode in a reentrant function")
    return boolean(torch.is_grad_enabled())


def _caller(r: Recorder) -> str:
    return str(r.frames[-1].function.real.__globals__.get("__name__"))


for _function in (torch.is_inference_mode_enabled, torch.is_autocast_enabled):
    _really(_function, details=False, switches=False)
_really(ambient.is_any_autocast_enabled, details=False, switches=False)
_really(ambient.set_grad_enabled, details=False, switches=True)
for _name in [
    "get_autocast_dtype",
    "get_autocast_gpu_dtype",
    "get_autocast_cpu_dtype",
    "set_autocast_dtype",
    "is_autocast_cpu_enabled",
    "set_autocast_enabled",
    "is_autocast_cache_enabled",
    "clear_autocast_cache",
    "set_autocast_cache_enabled",
    "autocast_increment_nesting",
    "autocast_decrement_nesting",
]:
    _really(getattr(torch, _name), details=True, switches=_name.startswith("set"))


def _setting(function: Any) -> None:
    def handler(r: Recorder, /, *args: Value, **kwargs: Value) -> Value:
        plain = [pure.literal(r, arg) for arg in args]
        named = {name: pure.literal(r, value) for name, value in kwargs.items()}
        try:
            answer = function(*plain, **named)
        except Exception:
            raise Stop(stops.RAISES, name_of(function)) from None
        if named:
            if not pure.is_scalar(answer):
                raise Stop(stops.UNSUPPORTED, f"this form of {name_of(function)}")
            asked = r.read(answer, steps.CALL, function, *plain, *named.values())
            asked.step.keywords = tuple(named)
            return Constant(r.pin(asked))
        if not pure.is_scalar(answer):
            return Constant(r.ask(checks.printed, function, *plain) and answer)
        return Constant(r.ask(function, *plain))

    handles(function)(handler)


for _function in ambient.SETTING_GETTERS:
    _setting(_function)
for _function in ambient.FRAME_NAMERS:  # only a traceback would show it
    handles(_function)(lambda r, /, *args: NONE)
for _function, _answer in ambient.FIXED_ANSWERS:
    handles(_function)(lambda r, /, *args, _answer=Constant(_answer): _answer)


@handles(ambient.dispatch_modes)
def _dispatch_modes(r: Recorder, /) -> Value:
    return sequences.new_list([])


def _attention_setting(function: Any) -> None:
    def handler(r: Recorder, /, *args: Value) -> Value:
        plain = [pure.literal(r, arg) for arg in args]
        r.modes.changed_attention(r)
        try:
            return Constant(function(*plain))
        except (AssertionError, TypeError, RuntimeError):
            raise Stop(stops.RAISES, name_of(function)) from None

    handles(function)(handler)


for _function in (*ambient.ATTENTION_GETTERS, *ambient.ATTENTION_SETTERS):
    _attention_setting(_function)
_attention_setting(ambient.attention_choice)
_attention_setting(ambient.attention_choice_within)
_attention_setting(ambient.set_attention_choice)
replaces(inspect.unwrap(sdpa_kernel))(polyfills.choose_attention)


@handles(torch.cuda.empty_cache)
def _empty_cache(r: Recorder, /) -> Value:
    torch.cuda.empty_cache()
    r.effect(torch.cuda.empty_cache)
    return NONE


@handles(ambient.COMPARE_VERSION)
def _compare_version(r: Recorder, version: Value, /, *args: Value) -> Value:
    operands = [r.pin(version), *(pure.literal(r, arg) for arg in args)]
    try:
        return Constant(ambient.COMPARE_VERSION(*operands))
    except (TypeError, ValueError):
        raise Stop(stops.RAISES, "comparing versions") from None


@handles(torch.profiler.record_function)
def _label(r: Recorder, /, *args: Value, **kwargs: Value) -> Result:
    if not r.hints.fullgraph and r.ask(ambient.is_profiling):
        raise Stop(stops.UNKNOWN_CALL, "record_function, under a profiler,")
    return r.call(Constant(polyfills.IdleLabel), list(args), kwargs)


@handles(torch.compiler.is_compiling)
def _is_compiling(r: Recorder, /) -> Value:
    """Torch's own modules and optimizers ask in order to do otherwise than in eager."""
    if optimizers.is_own_code(code := r.frames[-1].routine.code):
        return boolean(code.co_name in optimizers.CAPTURE_CHECKS)
    if skipping.running(r):
        return boolean(False)
    return boolean(not _caller(r).startswith(("torch.nn.modules.", "torch._functorch.")))


@handles(ambient.InferenceGuard)
def _inference_guard(r: Recorder, mode: Value, /) -> Value:
    if r.type_of(mode) is not bool:
        raise Stop(stops.RAISES, "inference_mode")
    # The mode switches when the guard is made. One that is still open is made by an effect.
    grad = torch.is_grad_enabled()
    guard = Made(ambient.open_inference_guard(r.pin(mode)), ambient.spent_inference_guard, mode)
    r.modes.inference_guards.append((guard, grad))
    r.modes.switched = True
    return guard


@handles(ambient.ENTER_INFERENCE_GUARD)
def _enter_inference_mode(r: Recorder, guard: Value, /) -> Value:
    if type(guard) is not Made:
        raise Stop(stops.UNSUPPORTED, "an inference_mode from before a break")
    return NONE


@handles(ambient.EXIT_INFERENCE_GUARD)
def _exit_inference_mode(r: Recorder, guard: Value, /, *exception: Value) -> Value:
    if not r.modes.inference_guards or r.modes.inference_guards[-1][0] is not guard:
        raise Stop(stops.UNSUPPORTED, "an inference_mode from before a break")
    r.modes.inference_guards.pop()
    r.modes.switched = True
    guard.real.__exit__(None, None, None)
    return NONE


def _block(cls: Any, state: Any) -> None:
    def handler(r: Recorder, /) -> Result:
        return r.call(Constant(polyfills.OverridesBlock), [Constant(state)], {})

    handles(cls)(handler)


_block(ambient.DisableOverrides, OverridesState.ALL_DISABLED)
_block(ambient.DisableSubclassOverrides, OverridesState.SUBCLASSES_DISABLED)


@handles(ambient.overrides_state)
def _overrides_state(r: Recorder, /) -> Value:
    return Constant(r.modes.overrides)


@handles(ambient.set_overrides_state)
def _set_overrides_state(r: Recorder, state: Value, /) -> Value:
    r.modes.overrides = r.pin(state)
    return NONE


@handles(ambient.is_subclass_override_enabled)
def _subclasses_enabled(r: Recorder, /) -> Value:
    return boolean(r.modes.overrides == OverridesState.ENABLED)


@handles(ambient.is_mode_enabled)
def _mode_enabled(r: Recorder, /) -> Value:
    return boolean(r.modes.mode_is_active())


@handles(ambient.mode_count)
def _mode_count(r: Recorder, /) -> Value:
    return Constant(len(r.modes.stack(r)))


@handles(ambient.mode_at)
def _mode_at(r: Recorder, index: Value, /) -> Value:
    if not 0 <= pure.literal(r, index) < len(r.modes.stack(r)):
        raise Stop(stops.RAISES, "reading a mode")
    return r.modes.stack(r)[index.real]  # type: ignore[no-any-return]


@handles(ambient.push_mode)
def _push_mode(r: Recorder, mode: Value, /) -> Value:
    if not r.is_object(mode, None):
        r.modes.stack(r).append(mode)
        ambient.push_mode(mode.real)
    return NONE


@handles(ambient.pop_mode)
def _pop_mode(r: Recorder, /) -> Value:
    if not r.modes.stack(r):
        raise Stop(stops.RAISES, "leaving a mode")
    ambient.pop_mode()
    return r.modes.stack(r).pop()


@handles(torch.cuda.device_of)
def _device_of(r: Recorder, tensor: Value, /) -> Result:
    if not issubclass(r.type_of(tensor), torch.Tensor) or inputs.inspect(r, tensor).real.is_cuda:
        raise Stop(stops.UNKNOWN_CALL, "torch.cuda.device_of")
    return r.call(Constant(contextlib.nullcontext), [], {})
