"""A quick test of whether torch's modes are those that a segment was recorded in."""

from __future__ import annotations

from collections.abc import Callable
from types import MethodType

from magneto._guards import extension
from magneto._torch import ambient


def test_for(state: ambient.Ambient) -> Callable[[], bool]:
    if extension.is_usable() and (questions := ambient.questions_about(state)):
        return MethodType(extension.native.answers_are, questions)
    return lambda: ambient.current() == state
