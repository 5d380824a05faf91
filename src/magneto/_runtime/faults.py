"""Reports a failure together with what reproduces it. `_debug` is loaded only then."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator, Sequence
from types import FrameType
from typing import TYPE_CHECKING, Any, NamedTuple

import torch

from magneto import _errors
from magneto._backends import Backend, GraphInput
from magneto._backends.torch_compilers import TorchCompiler
from magneto._config import config
from magneto._errors import MagnetoWarning, report_fault
from magneto._interp.frames import Frame
from magneto._interp.standins import is_hidden
from magneto._torch import ambient

if TYPE_CHECKING:
    from magneto._debug.comparing import Difference
    from magneto._debug.evidence import FailedCall
    from magneto._debug.snapshots import Snapshot

UNCOMPILED = "The graph runs uncompiled."
_HOW_TO_GET_A_SCRIPT = "Set MAGNETO_REPRO=1 to get a small script that reproduces this."


class Blame(NamedTuple):
    """A graph that a backend was given, for the reports of what goes wrong with it."""

    to_fx: Callable[[], torch.fx.GraphModule]
    state: ambient.Ambient
    backend: Backend

    def failed(
        self,
        what: str,
        error: Exception,
        consequence: str,
        inputs: Callable[[], Sequence[GraphInput]],
        snapshot: Snapshot | None = None,
    ) -> None:
        """`snapshot` holds the inputs' values, if those have changed since."""
        summary = f"{what} ({_errors.in_a_line(error)})."
        report_fault(
            what, error, consequence, lambda: self._script(summary, error, inputs, snapshot)
        )

    def disagrees(
        self,
        difference: Difference,
        words: str,
        inputs: Callable[[], Sequence[GraphInput]],
        snapshot: Snapshot,
    ) -> None:
        summary = f"Code from the backend {self.backend.name} is wrong: {words}."
        key = self.backend.name, words.rpartition(" comes from ")[2], difference.part
        if not config.strict and _errors.has_warned(key):
            return
        script = _errors.harmlessly(lambda: self._script(summary, difference, inputs, snapshot))
        if config.strict:
            raise MagnetoWarning(f"{summary} {script}")
        _errors.warn_once(
            key, f"{summary} The program gets the right result. {UNCOMPILED} {script}"
        )

    def _script(
        self,
        summary: str,
        failure: Exception | Difference,
        inputs: Callable[[], Sequence[GraphInput]],
        snapshot: Snapshot | None,
    ) -> str:
        if not config.repro:
            return _HOW_TO_GET_A_SCRIPT
        from magneto._debug.reproducing import Case, write_script

        case = Case(self.to_fx(), inputs, snapshot, self.state, self.backend, failure, summary)
        path, size = write_script(case)
        return f"A script of {size} node{'s' * (size != 1)} reproduces this: {path}"


def _debug_folder(what: str, error: Exception) -> str:
    from magneto._debug.evidence import write_folder

    folder = write_folder(what, error, _call_under_way())
    return f"What it takes to reproduce this is in {folder}"


def _own_frames() -> Iterator[dict[str, Any]]:
    frame: FrameType | None = sys._getframe(1)
    while frame:
        if is_hidden(frame.f_code):
            yield dict(frame.f_locals)
        frame = frame.f_back


def _call_under_way() -> FailedCall | None:
    """Found on the stack, so that no call has to pay for being found."""
    from magneto._debug.evidence import FailedCall
    from magneto._runtime.dispatcher import Dispatcher
    from magneto._runtime.progress import Progress

    places: list[Any] = []
    for names in _own_frames():
        frames, owner = names.get("frames"), names.get("self")
        if not places and type(frames) is list and all(type(each) is Frame for each in frames):
            places = frames  # of a recording that was abandoned
        elif not places and issubclass(type(owner), Progress):
            places = list(names["self"].positions)
        elif issubclass(type(owner), Dispatcher) and "kwargs" in names:
            settings = vars(names["self"].program.settings)
            backend = settings["backend"]
            is_named = isinstance(backend.compiler, TorchCompiler)
            arguments = {name: settings[name] for name in ("fullgraph", "dynamic", "verify")}
            arguments |= {"backend": backend.name if is_named else backend.compiler}
            arguments |= {"background": backend.background, **backend.kwargs}
            where = [(each.routine, each.pc) for each in places]
            return FailedCall(names["fn"], names["args"], names["kwargs"], arguments, where)
    return None


_errors.keep_evidence_with(_debug_folder)
