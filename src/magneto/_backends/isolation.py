"""Keeps compiles apart from each other and from the user's random numbers."""

from __future__ import annotations

import os
import random
import threading
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch

from magneto._torch import transforms

_NO_ACCELERATORS = ("cpu", "meta")
_lock = threading.RLock()


def _renew_lock() -> None:
    # The thread that held it does not exist in the child.
    global _lock
    _lock = threading.RLock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_renew_lock)


def compile_lock() -> threading.RLock:
    return _lock


class RandomState:
    """The state of Python's generator, and of torch's on each device that a graph may draw on."""

    def __init__(self, values: Sequence[Any]) -> None:
        devices = {value.device for value in values if isinstance(value, torch.Tensor)}
        if torch.cuda.is_initialized():
            devices.add(torch.device("cuda", torch.cuda.current_device()))
        self._python = random.getstate()
        self._torch = generator_states(
            {"cpu", *(str(d) for d in devices if d.type not in _NO_ACCELERATORS)}
        )

    def restore(self) -> None:
        random.setstate(self._python)
        set_generator_states(self._torch)


def generator_states(devices: Iterable[str]) -> dict[str, torch.Tensor]:
    return {
        device: torch.get_rng_state()
        if device == "cpu"
        else torch.get_device_module(device).get_rng_state(device)
        for device in devices
    }


def set_generator_states(states: dict[str, torch.Tensor]) -> None:
    for device, state in states.items():
        if device == "cpu":
            torch.set_rng_state(state)
        else:
            torch.get_device_module(device).set_rng_state(state, device)


@contextmanager
def isolated(examples: Sequence[Any]) -> Iterator[None]:
    # A graph that fails half way through a trace leaves the grad mode that it had set.
    with _lock, torch.set_grad_enabled(torch.is_grad_enabled()), _autocast_restored():
        state = RandomState(examples)
        try:
            with transforms.unwinding():
                yield
        finally:
            state.restore()


def autocast_state() -> list[tuple[str, bool, torch.dtype]]:
    accelerator = torch.accelerator.current_accelerator()
    devices = ["cpu"] if accelerator is None else ["cpu", accelerator.type]
    return [
        (device, torch.is_autocast_enabled(device), torch.get_autocast_dtype(device))
        for device in devices
    ]


@contextmanager
def _autocast_restored() -> Iterator[None]:
    state = autocast_state()
    nesting = torch.autocast_increment_nesting()
    try:
        yield
    finally:
        while (remaining := torch.autocast_decrement_nesting()) >= nesting:
            pass
        if remaining == 0:
            torch.clear_autocast_cache()
        for device, enabled, dtype in state:
            torch.set_autocast_enabled(device, enabled)
            torch.set_autocast_dtype(device, dtype)
