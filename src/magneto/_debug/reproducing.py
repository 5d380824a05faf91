"""Turns a backend's failure into a script. Each smaller graph is tried as that very script."""

from __future__ import annotations

import io
import re
import warnings
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import fx

from magneto._backends import Backend, GraphInput
from magneto._backends.inputs import make_examples
from magneto._backends.isolation import isolated
from magneto._debug import folders
from magneto._debug.comparing import Comparison, Difference, Undecidable, draws_as_eager
from magneto._debug.excerpts import Excerpt, Subject
from magneto._debug.outcomes import GRADIENT, RESULT, sandbox
from magneto._debug.scripts import VALUES_FILE, Script, users_backend
from magneto._debug.shrinking import shrink
from magneto._debug.snapshots import Snapshot
from magneto._debug.spelling import Unspellable
from magneto._torch import ambient, tensors

_INCIDENTAL = re.compile(r"\S*[/\\]\S+|_?\d+")  # paths and numbers differ between compiles


@dataclass
class Case:
    """What a backend failed on. `failure` is what it raised, or how its results differ."""

    gm: fx.GraphModule
    inputs: Callable[[], Sequence[GraphInput]]  # it may draw random numbers
    snapshot: Snapshot | None  # of the inputs, if they have changed since
    state: ambient.Ambient
    backend: Backend
    failure: Exception | Difference
    summary: str


class _Symptom(NamedTuple):
    """Two failures are the same one if their signs are equal."""

    signs: tuple[Any, ...]
    difference: Difference | None = None


def write_script(case: Case) -> tuple[Path, int]:
    """Gives its path and its number of nodes."""
    rewind = ambient.save_generators()
    try:
        with isolated([]), sandbox(case.state), warnings.catch_warnings(action="ignore"):
            script = _Search(case).smallest()
            source, saved = script.source(), io.BytesIO()
            if script.has_values:
                torch.save(_snapshot(script).values(), saved)
    finally:
        rewind()
    folder = folders.new_folder(folders.REPRO)
    folders.write(folder / "repro.py", source)
    if script.has_values:
        folders.write(folder / VALUES_FILE, saved.getvalue())
    return folder / "repro.py", script.excerpt.size


def snapshot_of(inputs: Sequence[GraphInput]) -> Snapshot:
    written = [index for index, each in enumerate(inputs) if each.written]
    with tensors.no_overrides():
        return Snapshot(make_examples(inputs, may_be_run=False), written)


def _snapshot(script: Script) -> Snapshot:
    return Snapshot([each.example for each in script.excerpt.inputs], ())


class _Search:
    def __init__(self, case: Case) -> None:
        self._case = case
        inputs = case.inputs()
        self._subject = Subject(case.gm, inputs, case.snapshot or snapshot_of(inputs))

    def smallest(self) -> Script:
        calls = self._subject.calls
        for through_magneto in (False, True):
            symptom = self._symptom(self._script(calls, through_magneto))
            if symptom and self._is_the_failure(symptom):
                break
        else:
            script = self._script(calls, through_magneto=True)
            if isinstance(self._case.failure, Difference):
                script = self._in_place(script, self._case.failure)
            return self._described(
                script,
                "It did not show again in a new compile of this graph, so the graph is whole. It "
                "may depend on earlier calls, on a CUDA graph or on chance.",
            )

        def showing(script: Script) -> Script | None:
            found = self._symptom(script)
            is_same = found and symptom and found.signs == symptom.signs
            return replace(script, difference=found.difference) if found and is_same else None

        best = replace(self._script(calls, through_magneto), difference=symptom.difference)

        def fails(chosen: list[fx.Node]) -> bool:
            nonlocal best
            script = showing(self._script(chosen, through_magneto))
            best = script or best
            return script is not None

        chosen, is_minimal = shrink(calls, fails)
        if through_magneto:
            best = showing(self._script(chosen, through_magneto=False)) or best
        best = showing(replace(best, has_values=False)) or best
        ending = "Without any one of them it does not show." if is_minimal else "Time ran out."
        return self._described(
            best, f"Its {len(calls)} nodes were shrunk to {best.excerpt.size}. {ending}"
        )

    def _in_place(self, script: Script, difference: Difference) -> Script:
        """An excerpt has its inputs in the order of their first use."""
        if difference.part.kind != RESULT:
            names = [node.name for node in script.excerpt.graph.find_nodes(op="placeholder")]
            position = names.index(self._subject.placeholders[difference.part.position].name)
            difference = difference._replace(part=difference.part._replace(position=position))
        return replace(script, difference=difference)

    def _described(self, script: Script, remark: str) -> Script:
        needs = "Magneto too" if script.through_magneto else "no more than torch and the backend"
        last = f"This script fails while the fault is there. It needs {needs}."
        return replace(
            script, remarks=[self._case.summary, remark, last, f"torch {torch.__version__}"]
        )

    def _script(self, chosen: Collection[fx.Node], through_magneto: bool) -> Script:
        case, excerpt = self._case, Excerpt(self._subject, chosen, varying=through_magneto)
        return Script(excerpt, case.gm, case.backend, case.state, through_magneto)

    def _is_the_failure(self, symptom: _Symptom) -> bool:
        failure = self._case.failure
        if isinstance(failure, Difference) or symptom.difference:
            return isinstance(failure, Difference) and symptom.difference is not None
        # A worker's error and a refusal come as text in another error.
        causes = [failure, failure.__cause__]
        return any(symptom.signs[1] in f"{type(each).__name__} {each}" for each in causes)

    def _symptom(self, script: Script) -> _Symptom | None:
        """None also if the excerpt is no valid graph."""
        if not script.excerpt.size:
            return None
        backend, values = self._case.backend, _snapshot(script)
        written = [at for at, each in enumerate(script.excerpt.inputs) if each.written]
        try:
            code = compile(script.source(), "<repro>", "exec")
        except Unspellable:
            return None
        names: dict[str, Any] = {"__name__": "repro"}
        exec(code, names)
        names["load_values"] = values.values
        if own := users_backend(backend):
            names["load_backend"] = lambda: own
        try:
            with torch.inference_mode(False), torch.enable_grad():
                examples, inputs = (names["make_arguments"]()[1] for _ in range(2))
            snapshot = Snapshot(inputs, written)
            torch.manual_seed(0)
            comparison = Comparison(names["make_graph"](), snapshot, True, draws_as_eager(backend))
        except (Undecidable, RuntimeError, TypeError):
            return None
        stage = "compiles"
        try:
            with sandbox():
                with ambient.for_compiling(self._case.state):
                    compiled = names["build"](names["make_graph"](), examples)
                stage = "runs"
                difference = comparison.rehearse(compiled)
        except Exception as error:
            first_line = str(error).strip().partition("\n")[0]
            return _Symptom((stage, type(error).__name__, _INCIDENTAL.sub("", first_line)))
        if difference is None or not isinstance(self._case.failure, Difference):
            return None
        return _Symptom((difference.part.kind == GRADIENT, difference.aspect), difference)
