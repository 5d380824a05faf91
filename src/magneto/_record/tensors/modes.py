"""Grad mode, inference mode, autocast and `__torch_function__` modes, as a segment switches them.

They are guarded as the segment begins and really switched as it runs, so reading them needs no
further guard. A replay applies only the net change.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from magneto._record.values import Constant, Made, Value
from magneto._torch import ambient
from magneto._torch.ambient import Ambient, OverridesState
from magneto._trace import steps

if TYPE_CHECKING:
    from magneto._record.recorder import Recorder


class Modes:
    def __init__(self) -> None:
        self.entry = Ambient(*ambient.current())
        self.switched = False  # grad mode, inference mode or autocast, since the last operation
        self.first_passes = 0  # reentrant checkpoints whose function is running with gradients off
        self.inference_guards: list[tuple[Made, bool]] = []  # each with the grad mode it found
        # Overrides are really off while recording. This is what the program has asked for.
        self.overrides = self._entry_overrides = ambient.overrides_state()
        self.has_overrides = self.entry.function_modes != 0
        self._stack: list[Value] | None = None
        self._entry_stack: list[Value] = []
        self._entry_details: tuple[Any, ...] | None = None
        self._entry_attention: tuple[int, ...] | None = None

    def stack(self, r: Recorder) -> list[Value]:
        """Whoever changes it must change the real one too."""
        if self._stack is None:
            self._entry_stack = [
                r.read(ambient.mode_at(index), steps.CALL, ambient.mode_at, index)
                for index in range(abs(self.entry.function_modes))
            ]
            self._stack = list(self._entry_stack)
        return self._stack

    def mode_is_active(self) -> bool:
        count = self.entry.function_modes if self._stack is None else len(self._stack)
        return count != 0 and self.overrides != OverridesState.ALL_DISABLED

    def guard_autocast_details(self, r: Recorder) -> None:
        if self._entry_details is None:
            self._entry_details = ambient.autocast_details()
            r.guard_answer(self._entry_details, ambient.autocast_details)

    def changed_attention(self, r: Recorder) -> tuple[int, ...] | None:
        """Guards which attention kernels are allowed, and gives the choice if it is a new one."""
        choice = ambient.attention_choice()
        if self._entry_attention is None:
            self._entry_attention = choice
            r.guard_answer(choice, ambient.attention_choice)
        return None if choice == self._entry_attention else choice

    @contextlib.contextmanager
    def as_the_program_has_them(self) -> Iterator[None]:
        self.update_real_state()
        try:
            yield
        finally:
            ambient.set_overrides_state(OverridesState.ALL_DISABLED)

    def update_real_state(self) -> None:
        ambient.set_overrides_state(self.overrides)

    def log_changes(self, r: Recorder) -> None:
        for guard, grad in self.inference_guards:
            r.effect(ambient.set_grad_enabled, Constant(grad))
            r.effect(ambient.open_inference_guard, *guard.args, result=guard)
        now = Ambient(*ambient.current())
        if self.inference_guards or now[:3] != self.entry[:3]:
            r.effect(ambient.restore, Constant(now))
        if self._entry_details not in (None, details := ambient.autocast_details()):
            r.effect(ambient.set_autocast_details, Constant(details))
        if self._entry_attention and (choice := self.changed_attention(r)):
            r.effect(ambient.set_attention_choice, Constant(choice))
        if self._stack is not None and self._stack != self._entry_stack:
            for _ in self._entry_stack:
                r.effect(ambient.pop_mode)
            for mode in self._stack:
                r.effect(ambient.push_mode, mode)
        if self.overrides != self._entry_overrides:
            r.effect(ambient.set_overrides_state, Constant(self.overrides))
