"""torch cannot save a `cond` inside an autocast block, so the block moves into its arms."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import torch


class Blocks:
    """The autocast blocks that are open in one graph."""

    def __init__(self) -> None:
        self._is_in_arm = False
        self._open: list[tuple[Sequence[Any], torch.autocast]] = []

    def enter(self, settings: Sequence[Any]) -> None:
        self._open.append((settings, torch.autocast(*settings).__enter__()))

    def exit(self) -> None:
        self._open.pop()[1].__exit__(None, None, None)

    @contextlib.contextmanager
    def left(self) -> Iterator[list[Sequence[Any]]]:
        """Gives the settings of each, outermost first."""
        every = [settings for settings, _ in self._open]
        if every and self._is_in_arm:
            raise NotImplementedError("a branch inside another, under autocast")
        for _ in every:
            self.exit()
        yield every
        for settings in every:
            self.enter(settings)

    @contextlib.contextmanager
    def entered(self, every: Sequence[Sequence[Any]]) -> Iterator[None]:
        self._is_in_arm = True
        for settings in every:
            self.enter(settings)
        yield
        for _ in every:
            self.exit()
